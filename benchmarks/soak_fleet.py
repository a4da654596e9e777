"""`soak.py --fleet`: models, versions and adapters come and go under traffic, while a worker is killed.

A round makes every kind of change at once, and ends with the same models that it began with. So what the server holds
after the last round can be compared with what it held at half time.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import random
import secrets
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from servers import tsllm_serve
from soak_cases import Case, essence, events_of, make_cases, save_adapter, save_tiny_hybrid

from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.settings import Settings

CASES = 60  # for each model and adapter
STAY_SECONDS = 1.5  # of traffic between two changes
PATIENCE_SECONDS = 300  # for any one reply, a load included
DIGEST_HANDLER = """
import hashlib

def handle(data, context):
    return data and [hashlib.sha256(row["body"]).hexdigest() for row in data]
"""
# What may be added to a figure of half time, by the end of its name: a share of it, and an amount.
GROWTH_ALLOWED = {"bytes": (0.1, 10e6), "descriptors": (0, 8), "threads": (0, 8), "series": (0, 10), "disk": (0, 1e5)}


@dataclass(eq=False)
class Target:
    """A name that clients ask for."""

    name: str
    weights: list[str]  # that have answered to the name, the newest last; none for the ordinary archive
    settled: int = 0  # the index of the oldest weights that may answer a request that is sent now
    is_leaving: bool = False  # from when its removal is asked for, after which a 404 is right
    is_down: bool = False  # from when its worker is killed until a new one is ready
    kills: int = 0
    num_open: int = 0


class FleetSoak:
    def __init__(self, url: str, pid: int, key: str, folders: list[Path], cases: dict[str, list[Case]]) -> None:
        self.url, self.gateway, self.folders, self.cases = url, psutil.Process(pid), folders, cases
        self.admin_headers = {"Authorization": f"Bearer {key}"}
        self.rolling, self.victim = Target("rolling", ["1.0"]), Target("victim", ["1.0"])
        self.targets = [Target("steady", ["1.0"]), Target("digest", []), self.rolling, self.victim]
        self.outcomes: Counter[str] = Counter()
        self.faults: list[str] = []
        self.figures: list[dict[str, int]] = []  # after each round
        self.series: list[set[str]] = []  # likewise
        self.chance, self.is_busy = random.Random(0), False

    async def run(self, seconds: float, clients: int) -> None:
        async with self.connected():
            for url, name in (("1.0.mar", "rolling"), ("1.0.mar", "victim"), ("digest.mar", "digest")):
                await self.admin("POST", "/models", url=url, model_name=name)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline or len(self.figures) < 3:
            await self.round(len(self.figures), clients)
            self.figures.append(await self.measure())
            done = f"round {len(self.figures)}, {self.outcomes.total()} requests, {len(self.faults)} faults"
            print(f"{done}: {self.figures[-1]}", flush=True)
        middle = (len(self.figures) - 1) // 2
        print(f"Metric series that are new since half time: {sorted(self.series[-1] - self.series[middle])[:20]}")
        for name, half in self.figures[middle].items():
            share, amount = GROWTH_ALLOWED.get(name.split()[-1], (0, 0))
            if (end := self.figures[-1][name]) > half * (1 + share) + amount:
                self.faults.append(f"{name} grew from {half} to {end}")

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        timeout, connector = aiohttp.ClientTimeout(PATIENCE_SECONDS), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.url, timeout=timeout, connector=connector) as self.session:
            yield

    async def round(self, number: int, clients: int) -> None:
        async with self.connected(), asyncio.TaskGroup() as traffic:
            self.is_busy = True
            for _ in range(clients):
                traffic.create_task(self.client())
            await asyncio.gather(self.roll(), self.visit(number), self.swap_adapters(number), self.kill(number))
            self.is_busy = False

    async def roll(self) -> None:
        """The other version takes the default's place, gets a second worker, and loses it again."""
        old = self.rolling.weights[-1]
        new = "2.0" if old == "1.0" else "1.0"
        await self.admin("POST", "/models", url=f"{new}.mar", model_name="rolling")
        self.rolling.weights.append(new)
        await self.admin("PUT", f"/models/rolling/{new}/set-default")
        self.rolling.settled += 1
        await self.admin("DELETE", f"/models/rolling/{old}")
        for workers in (2, 1):
            await self.admin("PUT", "/models/rolling", min_worker=workers, synchronous="true")
            await asyncio.sleep(STAY_SECONDS)

    async def visit(self, number: int) -> None:
        """Each visitor has a new name, so that whatever is kept by name shows as growth."""
        await self.admin("POST", "/models", 400, url="damaged.mar")
        url, weights = (("2.0.mar", ["2.0"]), ("digest.mar", []))[number % 2]
        await self.admin("POST", "/models", url=url, model_name=(name := f"visitor-{number}"))
        async with self.serving(Target(name, weights)):
            await self.admin("DELETE", f"/models/{name}")

    async def swap_adapters(self, number: int) -> None:
        """One name has two adapters in turn, so that a prefix that was cached for the first would spoil the second."""
        name = f"adapter-{number}"
        for weights in ("first", "second"):
            await self.admin("POST", "/v1/load_lora_adapter", lora_name=name, lora_path=weights, model="steady")
            async with self.serving(Target(name, [weights])):
                await self.admin("POST", "/v1/unload_lora_adapter", lora_name=name)

    async def kill(self, number: int) -> None:
        """The new worker must have the adapter that the old one was given."""
        adapter = Target(f"survivor-{number}", ["first"])
        await self.admin("POST", "/v1/load_lora_adapter", lora_name=adapter.name, lora_path="first", model="victim")
        self.targets.append(adapter)
        await asyncio.sleep(STAY_SECONDS)
        for target in (self.victim, adapter):
            target.is_down, target.kills = True, target.kills + 1
        (worker,) = await self.workers_of("victim")
        psutil.Process(worker["pid"]).kill()
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not any(
                w["status"] == "READY" and w["pid"] != worker["pid"] for w in await self.workers_of("victim")
            ):
                await asyncio.sleep(0.2)
        self.victim.is_down = adapter.is_down = False
        self.targets.remove(adapter)
        async with self.serving(adapter):
            await self.admin("POST", "/v1/unload_lora_adapter", lora_name=adapter.name)

    @contextlib.asynccontextmanager
    async def serving(self, target: Target) -> AsyncIterator[None]:
        """Gives a target traffic for a while, and on through its removal, which the body of the `with` asks for."""
        self.targets.append(target)
        await asyncio.sleep(STAY_SECONDS)
        target.is_leaving = True
        yield
        self.targets.remove(target)
        while target.num_open:
            await asyncio.sleep(0.05)

    async def client(self) -> None:
        while self.is_busy:
            target = self.chance.choice(self.targets)
            was_down, kills = target.is_down, target.kills
            target.num_open += 1
            try:
                outcome = await (self.complete(target) if target.weights else self.digest(target))
            except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
                outcome = f"FAULT {error!r}"
            target.num_open -= 1
            if outcome.startswith("status 404") and target.is_leaving:
                outcome = "refused once removed"
            elif outcome.startswith("status 5") and (was_down or target.kills > kills):
                outcome = "failed with the killed worker"
                await asyncio.sleep(0.1)
            elif outcome not in ("right", "hung up"):
                self.faults.append(f"{target.name}: {outcome}")
                outcome = "FAULT"
            self.outcomes[outcome] += 1

    async def complete(self, target: Target) -> str:
        index, oldest = self.chance.randrange(CASES), target.settled
        route, body, _ = self.cases["1.0"][index]
        body = body | {"model": target.name, "stream": self.chance.random() < 0.5}
        if self.chance.random() < 0.03:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.post(f"/{route}", json=body), self.chance.uniform(0, 0.1))
            return "hung up"
        status, reply = await self.post(f"/{route}", json=body)
        events = events_of(reply)
        if status != 200 or "error" in events[-1]:
            return f"status {status if status != 200 else 502}: {events[-1]}"
        expected = [self.cases[weights][index].expected for weights in target.weights[oldest:]]
        return "right" if essence(events) in expected else f"WRONG {essence(events)} for {expected}"

    async def digest(self, target: Target) -> str:
        data = self.chance.randbytes(self.chance.randint(1, 20_000))
        status, reply = await self.post(f"/predictions/{target.name}", data=data)
        if status != 200:
            return f"status {status}: {reply!r}"
        return "right" if reply.decode() == hashlib.sha256(data).hexdigest() else f"WRONG {reply!r}"

    async def post(self, path: str, **options: Any) -> tuple[int, bytes]:
        async with self.session.post(path, **options) as response:
            return response.status, await response.read()

    async def admin(self, method: str, path: str, status: int = 200, **given: Any) -> str:
        options: dict[str, Any] = {"json": given} if path.startswith("/v1/") else {"params": given}
        async with self.session.request(method, path, headers=self.admin_headers, **options) as response:
            text = await response.text()
        if response.status != status:
            raise RuntimeError(f"{method} {path} {given} gave {response.status}: {text}")
        return text

    async def workers_of(self, name: str) -> list[dict[str, Any]]:
        return list(json.loads(await self.admin("GET", f"/models/{name}"))[0]["workers"])

    async def measure(self) -> dict[str, int]:
        """With no traffic, once the workers that were scaled down have gone."""
        await asyncio.sleep(3)
        async with self.connected():
            lines = (await self.admin("GET", "/metrics")).splitlines()
            (steady,) = await self.workers_of("steady")
        self.series.append(series := {line.rpartition(" ")[0] for line in lines if not line.startswith("#")})
        (jvm,) = self.gateway.children()
        figures = {"processes": len(self.gateway.children(recursive=True)), "metric series": len(series)}
        files = (Path(top, name) for folder in self.folders for top, _, names in os.walk(folder) for name in names)
        figures["disk"] = sum(path.lstat().st_size for path in files)
        for name, process in {"gateway": self.gateway, "JVM": jvm, "worker": psutil.Process(steady["pid"])}.items():
            figures[f"{name} bytes"], figures[f"{name} descriptors"] = process.memory_info().rss, process.num_fds()
            figures[f"{name} threads"] = process.num_threads()
        return figures


def fill_store(store: Path, models: Path) -> dict[str, list[Case]]:
    """Two versions of a model, two adapters of the first, an ordinary archive and a damaged one. Gives their cases."""
    settings, cases = Settings(device="cpu", max_model_len=640, kv_cache_memory_bytes=32 << 20), {}
    for seed, version in enumerate(("1.0", "2.0")):
        save_tiny_hybrid(models / version, seed)
        recipe = Recipe(str(models / version), "steady", version, output=store / f"{version}.mar", settings=settings)
        cases[version] = make_cases(Build(recipe).write(), count=CASES)
    for seed, name in enumerate(("first", "second")):
        save_adapter(store / name, models / "1.0", seed)
        cases[name] = make_cases(store / "1.0.mar", store / name, CASES)
    replies = {json.dumps([case.expected for case in each]) for each in cases.values()}
    assert len(replies) == len(cases), "a reply from the wrong weights would pass"
    with zipfile.ZipFile(store / "digest.mar", "w") as archive:
        model = {"modelName": "digest", "modelVersion": "1.0", "handler": "digest.py"}
        archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
        archive.writestr("digest.py", DIGEST_HANDLER)
    (store / "damaged.mar").write_bytes((store / "1.0.mar").read_bytes()[:10_000])
    return cases


def soak_fleet(seconds: float, clients: int) -> list[str]:
    """Returns the faults."""
    with tempfile.TemporaryDirectory() as folder:
        store, temporary, key = Path(folder, "store"), Path(folder, "tmp"), secrets.token_hex(16)
        for each in (store, temporary):
            each.mkdir()
        cases = fill_store(store, Path(folder))
        os.environ |= {"TMPDIR": str(temporary), "TSLLM_ADMIN_KEY": key}
        with tsllm_serve(Archive(store / "1.0.mar"), "--store", str(store)) as (target, pid):
            soak, started = FleetSoak(target.url.removesuffix("/v1"), pid, key, [store, temporary], cases), time.time()
            asyncio.run(soak.run(seconds, clients))
    print(f"{len(soak.figures)} rounds in {time.time() - started:.0f} s: {dict(soak.outcomes)}")
    return soak.faults
