"""Mixed requests and faults against `tsllm serve` on loopback. Exits with 1 if any reply is wrong or anything leaks."""

import argparse
import asyncio
import contextlib
import io
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

import aiohttp
import psutil
from servers import build, tsllm_serve
from soak_cases import BAD_BODIES, COMPLETIONS, COSTLY_BODIES, Case, essence, events_of, make_cases, save_tiny_hybrid
from soak_fleet import soak_fleet
from yarl import URL

LONGEST, CACHED_REQUESTS = 640, 8  # the cache holds so many requests of so many tokens, for all the clients
KINDS = {"whole": 500, "stream": 350, "slow reader": 5, "disconnect": 50, "bad": 90, "costly": 0.2, "unfinished": 5}
IDLE_CONNECTIONS = 300  # that are open at once, with half a request or none
PATIENCE_SECONDS = 60  # for any one reply
PROGRESS_EVERY = 50_000  # requests
GROWTH_ALLOWED = 1.1  # times a process's memory at half time, plus 10 MB


class Soak:
    """`accidents` are what happens to the server's processes: ("kill" or "suspend", "worker" or "JVM")."""

    def __init__(self, url: str, pid: int, cases: list[Case], requests: int, accidents: list[tuple[str, str]]) -> None:
        self.url, self.gateway, self.cases, self.requests = url, psutil.Process(pid), cases, requests
        self.numbers = iter(range(requests))
        # Early, so that the rest shows whether memory is flat.
        self.accidents = {requests * (i + 1) // (5 * len(accidents)): each for i, each in enumerate(accidents)}
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: list[dict[str, int]] = []
        self.idle: deque[asyncio.StreamWriter] = deque()
        self.last_accident = -float("inf")
        self.slowest_error = 0.0

    async def run(self, clients: int) -> None:
        timeout = aiohttp.ClientTimeout(PATIENCE_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as self.session:
            await asyncio.gather(*(self.client() for _ in range(clients)))
            self.measure_memory()
            await self.check_blocks()
        for writer in self.idle:
            writer.close()
        for name, half in self.memory[0].items():
            if (end := self.memory[-1][name]) > half * GROWTH_ALLOWED + 10e6:
                self.faults.append(f"the {name} grew from {half} to {end} bytes")

    async def client(self) -> None:
        for number in self.numbers:
            if number in self.accidents:
                await self.until_ready()
                self.last_accident, (action, victim) = time.monotonic(), self.accidents[number]
                getattr(self.family()[victim], action)()
            if number == self.requests // 2:
                self.measure_memory()
            if number and number % PROGRESS_EVERY == 0:
                with contextlib.suppress(IndexError, ValueError, psutil.Error):  # a process is being replaced
                    print(f"{number} requests, {len(self.faults)} faults, bytes: {self.sizes()}", flush=True)
            chance = random.Random(number)
            kind, started = chance.choices(list(KINDS), list(KINDS.values()))[0], time.monotonic()
            try:
                outcome = await self.request(kind, chance)
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
                outcome = f"FAULT {error!r}"
            if outcome.startswith("failed"):
                self.slowest_error = max(self.slowest_error, time.monotonic() - max(started, self.last_accident))
                if time.monotonic() - self.last_accident > PATIENCE_SECONDS:
                    outcome = f"FAULT {outcome} though no process was ended"
                await self.until_ready()
            if outcome.startswith("FAULT"):
                self.faults.append(f"request {number}, {kind}: {outcome}")
            self.outcomes[outcome] += 1

    async def request(self, kind: str, chance: random.Random) -> str:
        if kind == "unfinished":
            return await self.leave_unfinished(chance)
        route, body, expected = chance.choice(self.cases)
        streams = kind in ("stream", "slow reader") or (kind == "disconnect" and chance.random() < 0.5)
        data = json.dumps(body | {"stream": streams}).encode()
        if is_bad := kind in ("bad", "costly"):
            route, data = COMPLETIONS, chance.choice(BAD_BODIES if kind == "bad" else COSTLY_BODIES)
        if kind == "disconnect":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.post(data, route), chance.uniform(0, 0.2))
            return "hung up"
        status, reply = await self.post(data, route, 0.02 * (kind == "slow reader"))
        events = events_of(reply)
        if status >= 500 or (status == 200 and "error" in events[-1]):
            return "failed with an ended process"
        if is_bad:
            return "refused" if status in (400, 413) and events[0]["error"]["message"] else f"FAULT status {status}"
        whole = not streams or reply.count(b"\n\ndata: [DONE]") == 1
        return "right" if essence(events) == expected and whole else f"FAULT {essence(events)} for {expected}"

    async def leave_unfinished(self, chance: random.Random) -> str:
        _, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
        start = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
        writer.write(start[: chance.choice((0, 20, len(start)))])
        self.idle.append(writer)
        if len(self.idle) > IDLE_CONNECTIONS:
            self.idle.popleft().close()
        return "left unfinished"

    async def post(self, data: bytes, route: str = COMPLETIONS, pause: float = 0) -> tuple[int, bytes]:
        body = io.BytesIO(data) if len(data) > 1 << 20 else data  # as aiohttp asks
        headers = {"Content-Type": "application/json"}
        async with self.session.post(f"{self.url}/{route}", data=body, headers=headers) as response:
            reply = b""
            while chunk := await response.content.read(100 if pause else 1 << 16):
                reply += chunk
                await asyncio.sleep(pause)
            return response.status, reply

    async def until_ready(self) -> None:
        async with asyncio.timeout(2 * PATIENCE_SECONDS):
            while True:
                await asyncio.sleep(0.5)
                async with self.session.get(f"{self.url}/ready") as response:
                    if response.ok:
                        return

    async def check_blocks(self) -> None:
        """Choices that outgrow the cache together make sure of a preemption. Then none of it may be in use."""
        body = {"prompt": [5], "n": 2 * CACHED_REQUESTS, "max_tokens": LONGEST - 1, "ignore_eos": True}
        status, _ = await self.post(json.dumps(body).encode())
        await asyncio.sleep(1)
        async with self.session.get(f"{self.url}/metrics") as response:
            values = dict(re.findall(r"(?m)^tsllm_(\w+)\{.*\} (\S+)$", await response.text()))
        self.outcomes["(preemptions)"] = int(float(values["num_preemptions_total"]))
        if status != 200 or float(values["kv_cache_usage_perc"]):
            self.faults.append(f"blocks have leaked: status {status}, usage {values['kv_cache_usage_perc']}")

    def family(self) -> dict[str, psutil.Process]:
        (jvm,) = self.gateway.children()
        return {"gateway": self.gateway, "JVM": jvm, "worker": jvm.children()[0]}

    def measure_memory(self) -> None:
        self.memory.append(self.sizes())

    def sizes(self) -> dict[str, int]:
        return {name: process.memory_info().rss for name, process in self.family().items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub id or a folder, for the native runner; else a tiny hybrid")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=96)
    parser.add_argument("--kills", type=int, default=3, help="of the worker")
    parser.add_argument("--freezes", type=int, default=2, help="of the worker and of the JVM, in turn")
    parser.add_argument(
        "--fleet", type=float, metavar="SECONDS", help="instead, let models, versions and adapters come and go"
    )
    args = parser.parse_args()
    if args.fleet is not None:
        if args.model:
            parser.error("--fleet makes its own models")
        sys.exit("\n".join(soak_fleet(args.fleet, args.clients)[:20]) or None)
    accidents = [("kill", "worker")] * args.kills + [("suspend", ("worker", "JVM")[i % 2]) for i in range(args.freezes)]
    with tempfile.TemporaryDirectory() as store:
        if not (model := args.model):
            save_tiny_hybrid(Path(model := f"{store}/tiny"))
        roomy = build(model, Path(store), quantization="int8", device="cpu")
        cases, cache = make_cases(roomy.path), roomy.manifest.footprint.cache_bytes(LONGEST) * CACHED_REQUESTS
        settings = f"kv_cache_memory_bytes={cache}", f"max_model_len={LONGEST}", "max_num_seqs=48"
        with tsllm_serve(roomy, *(f"--set={setting}" for setting in settings)) as (target, pid):
            soak, started = Soak(target.url.removesuffix("/v1"), pid, cases, args.requests, accidents), time.monotonic()
            asyncio.run(soak.run(args.clients))
    print(f"{args.requests} requests in {time.monotonic() - started:.0f} s: {dict(soak.outcomes)}")
    print(f"The slowest error came {soak.slowest_error:.1f} s after its cause.")
    for name in soak.memory[0]:
        print(
            f"{name}: {soak.memory[0][name] / 1e6:.0f} MB at half time, {soak.memory[-1][name] / 1e6:.0f} MB at the end"
        )
    sys.exit("\n".join(soak.faults[:20]) or None)


if __name__ == "__main__":
    main()
