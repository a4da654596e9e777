"""Random operations, traffic and deaths. What must hold is checked all along, at the end, and after a restart."""

import asyncio
import contextlib
import random

import pytest

from support.fake_archives import fake_adapter, fake_archive
from support.fake_worker import FakeBackend, ask, running
from support.virtual_clock import on_virtual_clock
from tsllm.archive.ordinary import open_archive
from tsllm.errors import RequestError
from tsllm.gateway.control.tasks import now

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.large) for seed in range(6, 120))]
SECONDS, MOST_WORKERS = 90, 6
NAMES, VERSIONS, ADAPTERS = "abc", ("1.0", "2.0", "3.0"), "xy"


class Chaos:
    """`steady` is never touched. `rolling` always has a default version with workers, and none of them is killed."""

    def __init__(self, registry, backend, store, seed):
        self.registry, self.backend, self.store, self.random = registry, backend, store, random.Random(seed)
        self.served = 0

    def archive(self, name, version):
        return open_archive(self.store / f"{name}-{version}.mar")

    async def pause(self, most):
        await asyncio.sleep(self.random.choice([0, 0, 0.05, 0.1, self.random.uniform(0, most)]))

    def operation(self):
        registry, choice = self.registry, self.random.choice
        name, version, wait = choice(NAMES), choice(VERSIONS), choice([True, False])
        return choice(
            [
                lambda: registry.register(self.archive(name, version), choice([0, 1, 1, 2]), wait),
                lambda: registry.register(self.archive(name, version), 1, wait),
                lambda: registry.unregister(name, choice([None, version]), wait),
                lambda: registry.scale(name, choice([None, version]), choice([0, 1, 2, 3]), wait),
                lambda: registry.set_default(name, version),
                lambda: registry.load_adapter(choice(ADAPTERS), self.store / "lora", name),
                lambda: registry.unload_adapter(choice(ADAPTERS)),
            ]
        )()

    async def operate(self):
        while now() < SECONDS:
            with contextlib.suppress(RequestError, TimeoutError):
                async with asyncio.timeout(self.random.choice([0, 0.1, 1, 5])):
                    await self.operation()
            await self.pause(3)

    async def roll(self):
        while now() < SECONDS:
            old = self.registry.find("rolling").version
            new = VERSIONS[old == VERSIONS[0]]
            try:
                await self.registry.register(self.archive("rolling", new), self.random.choice([1, 2]))
            except RequestError as error:
                assert error.status == 507
            else:
                await self.registry.set_default("rolling", new)
                await self.registry.unregister("rolling", old)
                await self.registry.scale("rolling", None, 1)
            await asyncio.sleep(self.random.uniform(0, 5))

    async def break_things(self):
        while now() < SECONDS:
            await asyncio.sleep(self.random.uniform(0, 6))
            name, kind = self.random.choice(NAMES), self.random.randrange(4)
            if kind == 0:
                faults = [{}, {}, {"load_error": "No."}, {"adapter_error": "No."}, {"load_seconds": 7}]
                self.backend.behave(name, **self.random.choice(faults))
            elif kind == 1 and self.registry.options.watch:
                write(self.store, name, self.random.choice(VERSIONS))
            elif workers := self.backend.workers_of(name):
                self.random.choice(workers).die()

    async def send(self, names, allowed):
        while now() < SECONDS:
            name = self.random.choice(names)
            version = self.random.choice([None, None, *VERSIONS]) if allowed else None
            ticket = {"client": self.random.choice("pq"), "priority": self.random.randrange(3)}
            try:
                async with asyncio.timeout(self.random.choice([0.2, None, None])):
                    answer = await ask(self.registry, name, version, seconds=self.random.uniform(0.1, 2), **ticket)
            except TimeoutError:
                pass
            except RequestError as error:
                assert error.status in allowed, (name, error)
                await asyncio.sleep(0.3)
            else:
                assert (answer["adapter"] or answer["model"], version or answer["version"]) == (name, answer["version"])
                self.served += 1
            await self.pause(2)

    async def audit(self):
        while now() < SECONDS:
            names = [worker.name for worker in self.backend.alive]
            assert len(set(names)) == len(names) <= MOST_WORKERS
            for model in self.registry.models.values():
                assert model.versions[model.default.version] is model.default
            for version in self.registry.versions:
                for replica in [each for each in version.replicas if each.ready]:
                    assert version.cards.keys() - {version.name} <= replica.worker.adapters.keys()
            await asyncio.sleep(0.25)


def write(store, name, version):
    return fake_archive(store, name, version, file=f"{name}-{version}.mar", max_num_seqs=2)


def summary(registry):
    return {
        (each.name, each.version): (each.workers, sorted(each.adapters), registry.find(each.name) is each)
        for each in registry.versions
    }


@pytest.mark.parametrize("seed", SEEDS)
@on_virtual_clock
async def test_whatever_happens(tmp_path, seed):
    store = tmp_path / "store"
    for name in [*NAMES, "rolling"]:
        for version in VERSIONS:
            write(store, name, version)
    fake_adapter(store / "lora")
    given = [write(tmp_path, "steady", "1.0"), open_archive(store / "rolling-1.0.mar")]
    options = {"store": store, "is_managed": True, "on_demand": seed % 2 == 1, "watch": seed % 3 == 1}
    options |= {"idle_timeout": 4, "memory_limit": MOST_WORKERS * 1_650_000_000}
    backend = FakeBackend(stop_seconds=0.1 * (seed % 4))
    async with running(*given, backend=backend, **options) as (registry, _):
        chaos = Chaos(registry, backend, store, seed)
        traffic = [chaos.send([*NAMES, *ADAPTERS], {404, 500, 502, 503, 507}) for _ in range(6)]
        traffic += [chaos.send(["steady", "rolling"], set()) for _ in range(4)]
        async with asyncio.timeout(SECONDS + 300):
            await asyncio.gather(
                *traffic, chaos.operate(), chaos.operate(), chaos.roll(), chaos.break_things(), chaos.audit()
            )
        for name in NAMES:
            backend.behave(name)
        await asyncio.sleep(70)

        assert chaos.served > 100 and registry.ready
        assert not [worker for worker in backend.workers if worker.was_stopped_with_requests]
        for version in registry.versions:
            assert [(each.ready, each.load) for each in version.replicas] == [(True, 0)] * version.workers
            assert (version.num_waiting, version.retiring, version.changing.locked()) == (0, [], False)
            assert all(each.worker.adapters.keys() == version.adapters.keys() for each in version.replicas)
        assert len(backend.alive) == sum(version.workers for version in registry.versions)
        assert len(backend.staged) == sum(not version.is_on_demand for version in registry.versions)
        before = summary(registry)
    async with running(*given, **options) as (registry, _):
        after = summary(registry)
        # An archive that was written anew after it was unregistered is listed again.
        assert after == before or (options["watch"] and before.items() <= after.items())
