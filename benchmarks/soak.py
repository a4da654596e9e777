"""Mixed requests and faults against `tsllm serve` on loopback. Exits with 1 if any reply is wrong or anything leaks."""

import argparse
import asyncio
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from servers import build, tsllm_serve

from tsllm import LLM, SamplingParams
from tsllm.archive.reader import Archive
from tsllm.native.abi import KV_BLOCK
from tsllm.quality import PROSE

BLOCKS = 40  # of 16 tokens, for all the clients
CASES = 200
KINDS = {"whole": 40, "stream": 30, "slow reader": 5, "disconnect": 10, "bad": 15}
BAD_BODIES = (b"{", b"[]", b'{"prompt": ""}', b'{"prompt": "a", "top_p": 7}', b'{"prompt": [-1]}', b"[" * 5000, b"\xff")
PATIENCE_SECONDS = 60  # for any one reply
GROWTH_ALLOWED = 1.1  # times a process's memory at half time, plus 10 MB


class Soak:
    """A row's logits do not depend on its batch, so every reply has exactly one right text."""

    def __init__(self, url: str, pid: int, cases: list[tuple[dict[str, Any], str]], requests: int, kills: int) -> None:
        self.url, self.gateway, self.cases, self.requests = url, psutil.Process(pid), cases, requests
        self.numbers = iter(range(requests))
        # In the first half, so that the second shows whether memory is flat.
        self.kill_at = {requests * 2 * (kill + 1) // (5 * kills) for kill in range(kills)}
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.memory: list[dict[str, int]] = []
        self.last_kill = -float("inf")
        self.slowest_error = 0.0

    async def run(self, clients: int) -> None:
        timeout = aiohttp.ClientTimeout(PATIENCE_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0)) as self.session:
            await asyncio.gather(*(self.client() for _ in range(clients)))
            self.measure_memory()
            await self.check_blocks()
        for name, half in self.memory[0].items():
            if (end := self.memory[-1][name]) > half * GROWTH_ALLOWED + 10e6:
                self.faults.append(f"the {name} grew from {half} to {end} bytes")

    async def client(self) -> None:
        for number in self.numbers:
            if number in self.kill_at:
                self.last_kill = time.monotonic()
                self.family()["worker"].kill()
            if number == self.requests * 3 // 5:
                self.measure_memory()
            chance = random.Random(number)
            kind, started = chance.choices(list(KINDS), list(KINDS.values()))[0], time.monotonic()
            try:
                outcome = await self.request(kind, chance)
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
                outcome = f"FAULT {error!r}"
            if outcome.startswith("failed"):
                self.slowest_error = max(self.slowest_error, time.monotonic() - max(started, self.last_kill))
                if time.monotonic() - self.last_kill > PATIENCE_SECONDS:
                    outcome = f"FAULT {outcome} with no worker killed"
                await self.until_ready()
            if outcome.startswith("FAULT"):
                self.faults.append(f"request {number}, {kind}: {outcome}")
            self.outcomes[outcome] += 1

    async def request(self, kind: str, chance: random.Random) -> str:
        body, expected = chance.choice(self.cases)
        streams = kind in ("stream", "slow reader") or (kind == "disconnect" and chance.random() < 0.5)
        data = chance.choice(BAD_BODIES) if kind == "bad" else json.dumps(body | {"stream": streams}).encode()
        if kind == "disconnect":
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.post(data, 0), chance.uniform(0, 1))
            return "hung up"
        status, reply = await self.post(data, 0.02 * (kind == "slow reader"))
        events = (
            [json.loads(part[6:]) for part in reply.split(b"\n\n")[:-2]]
            if reply.startswith(b"data:")
            else [json.loads(reply)]
        )
        if status >= 500 or (status == 200 and "error" in events[-1]):
            return "failed with a killed worker"
        if kind == "bad":
            return "refused" if status == 400 and events[0]["error"]["message"] else f"FAULT status {status}"
        text = "".join(event["choices"][0]["text"] for event in events)
        whole = not streams or reply.count(b"data: [DONE]") == 1
        return "right" if text == expected and whole else f"FAULT {text!r} for {expected!r}"

    async def post(self, data: bytes, pause: float) -> tuple[int, bytes]:
        async with self.session.post(f"{self.url}/v1/completions", data=data) as response:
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
        """A request that needs every block can finish only if none has leaked.

        First, two choices that outgrow the cache together make sure of a preemption, whatever the timing was.
        """
        await self.post(json.dumps({"prompt": [5], "n": 2, "max_tokens": 12 * BLOCKS, "ignore_eos": True}).encode(), 0)
        status, _ = await self.post(json.dumps({"prompt": [5] * (16 * BLOCKS - 1), "max_tokens": 1}).encode(), 0)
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
        self.memory.append({name: process.memory_info().rss for name, process in self.family().items()})


def make_cases(archive: Archive) -> list[tuple[dict[str, Any], str]]:
    chance, words = random.Random(0), PROSE.read_text().split()
    prompts = [" ".join(words[(at := chance.randrange(20) * 20) : at + chance.randint(1, 30)]) for _ in range(CASES)]
    options = [{"max_tokens": chance.randint(1, 16), "seed": seed, "temperature": seed % 2} for seed in range(CASES)]
    with LLM(archive.path, kv_cache_memory_bytes=None) as llm:
        outputs = llm.generate(prompts, [SamplingParams(**each) for each in options])  # type: ignore[arg-type]
    return [({"prompt": p, **each}, output.text) for p, each, output in zip(prompts, options, outputs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder, for the native runner")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kills", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        roomy = build(args.model, Path(store), quantization="int8", device="cpu")
        cases, cache = make_cases(roomy), roomy.manifest.footprint.cache_bytes(BLOCKS * KV_BLOCK)
        archive = build(
            args.model, Path(store), quantization="int8", device="cpu", kv_cache_memory_bytes=cache, max_num_seqs=48
        )
        with tsllm_serve(archive) as (target, pid):
            soak, started = (
                Soak(target.url.removesuffix("/v1"), pid, cases, args.requests, args.kills),
                time.monotonic(),
            )
            asyncio.run(soak.run(args.clients))
    print(f"{args.requests} requests in {time.monotonic() - started:.0f} s: {dict(soak.outcomes)}")
    print(f"The slowest error came {soak.slowest_error:.1f} s after its cause.")
    for name in soak.memory[0]:
        print(f"{name}: {soak.memory[0][name] / 1e6:.0f} MB at 60%, {soak.memory[-1][name] / 1e6:.0f} MB at the end")
    sys.exit("\n".join(soak.faults[:20]) or None)


if __name__ == "__main__":
    main()
