"""A store whose models load at their first request, and make room for each other."""

import asyncio

import pytest

from support.fake_archives import GB, fake_archive, fake_ordinary_archive
from support.fake_worker import FakeBackend, FakeMachine, ask, refusal_of, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.control.tasks import now

EACH = 1_700_000_000  # what a worker of a default fake archive needs, with a little to spare


def on_demand(store, names, holds=None, **options):
    for name in names:
        fake_archive(store, name, token_bytes=100)
    return running(store=store, on_demand=True, **{"memory_limit": holds and holds * EACH} | options)


def loaded(backend):
    return "".join(sorted(worker.archive.name for worker in backend.alive))


@pytest.mark.parametrize("cap", [{"holds": 3}, {"machine": FakeMachine(3 * EACH)}], ids=["limit", "host"])
@on_virtual_clock
async def test_twenty_archives_in_the_memory_of_three(tmp_path, cap):
    names = [f"m{number}" for number in range(20)]
    async with on_demand(tmp_path, names, max_waiting=0, **cap) as (registry, backend):
        assert (sorted(registry.cards), backend.alive, registry.ready) == (sorted(names), [], True)
        asking, most = asyncio.gather(*(ask(registry, name, seconds=2) for name in names * 2)), 0
        while not asking.done():
            most = max(most, len(backend.alive), len(backend.staged))
            await asyncio.sleep(0.05)
        assert ([answer["model"] for answer in await asking], most, len(backend.workers)) == (names * 2, 3, 20)
        assert len(backend.staged) == 3


@on_virtual_clock
async def test_the_least_recently_used_goes_and_never_one_with_requests(tmp_path):
    async with on_demand(tmp_path, "abcde", holds=3) as (registry, backend):
        long = asyncio.create_task(ask(registry, "a", seconds=100))
        for name in "bcb":
            await ask(registry, name)
            await asyncio.sleep(20)
        await ask(registry, "d")
        assert loaded(backend) == "abd"
        await long


@on_virtual_clock
async def test_a_large_model_unloads_no_more_than_it_must(tmp_path):
    fake_archive(tmp_path, "x", weights=2 * GB)
    fake_archive(tmp_path, "y", weights=9 * GB)
    async with on_demand(tmp_path, "abc", holds=3) as (registry, backend):
        for name in "abc":
            await ask(registry, name)
        await asyncio.sleep(2)
        assert (await status_of(ask(registry, "y")), loaded(backend)) == (507, "abc")
        await ask(registry, "x")
        assert loaded(backend) == "cx"


@on_virtual_clock
async def test_busy_models_take_turns_without_thrashing(tmp_path):
    async def keep_asking(name):
        longest = 0
        while now() < 300:
            started = now()
            await ask(registry, name, seconds=0.5)
            longest = max(longest, now() - started)
            await asyncio.sleep(0.1)
        return longest

    async with on_demand(tmp_path, "abc", holds=2) as (registry, backend):
        assert max(await asyncio.gather(*map(keep_asking, "aabbcc"))) < 15
        assert len(backend.workers) <= 2 * 300 / 10


@on_virtual_clock
async def test_an_idle_model_is_unloaded_unless_it_has_workers_of_its_own(tmp_path):
    async with on_demand(tmp_path, "ab", holds=2, idle_timeout=30) as (registry, backend):
        await registry.scale("b", None, 1)
        await ask(registry, "a", seconds=100)
        await asyncio.sleep(29)
        assert loaded(backend) == "ab"
        await asyncio.sleep(3)
        assert (loaded(backend), len(backend.staged)) == ("b", 1)
        await registry.scale("b", None, 0)
        assert (loaded(backend), (await ask(registry, "b"))["model"]) == ("", "b")


@on_virtual_clock
async def test_a_model_that_fails_gives_its_cause_and_is_not_tried_for_every_request(tmp_path):
    async with on_demand(tmp_path, "ab") as (registry, backend):
        backend.behave("a", load_error="No file.")
        while now() < 30:
            refusal = await refusal_of(ask(registry, "a"))
            assert (refusal.status, str(refusal)) == (500, "The worker of a did not load. No file.")
            assert registry.ready and await ask(registry, "b", seconds=0.3)
        assert len(backend.workers) <= 6 and len(backend.staged) <= 2
        backend.behave("a")
        await asyncio.sleep(60)
        assert await ask(registry, "a")


@on_virtual_clock
async def test_requests_wait_for_a_worker_that_has_died(tmp_path):
    async with on_demand(tmp_path, "a") as (registry, backend):
        await ask(registry, "a")
        backend.alive[0].die()
        await asyncio.sleep(0.01)
        assert registry.ready and await ask(registry, "a")


@on_virtual_clock
async def test_the_list_follows_the_store(tmp_path):
    (tmp_path / "broken.mar").write_bytes(b"PK")
    (tmp_path / "notes.txt").write_text("no archive")
    for version in ("10.0", "9.0"):
        fake_archive(tmp_path, "v", version, file=f"v{version}.mar")
    fake_archive(tmp_path, "a", file="copy.mar")
    async with on_demand(tmp_path, "ab") as (registry, backend):
        assert (sorted(registry.models), registry.find("v").version) == (["a", "b", "v"], "9.0")
        assert "broken.mar in the store is not served" in backend.log
        assert "copy.mar in the store is not served. Model version 1.0 is already" in backend.log
        fake_archive(tmp_path, "b", "2.0")
        assert (await ask(registry, "b"))["version"] == "2.0"
        fake_ordinary_archive(tmp_path, "resnet", file="broken.mar")
        fake_archive(tmp_path, "w", file="v9.0.mar")
        for name in "ab":
            (tmp_path / f"{name}.mar").unlink()
        await asyncio.sleep(6)
        assert {version.name: version.url for version in registry.versions} == {
            "a": "copy.mar",
            "b": "b.mar",  # until it is unloaded
            "resnet": "broken.mar",
            "v": "v10.0.mar",
            "w": "v9.0.mar",
        }
        assert backend.log.count("broken.mar in the store") == 1 and await ask(registry, "b")
        await asyncio.sleep(610)
        assert "b" not in registry.models


@on_virtual_clock
async def test_a_script_may_register_an_archive_that_is_listed(tmp_path):
    async with on_demand(tmp_path, "a") as (registry, backend):
        archive, running_request = registry.find("a").archive, asyncio.create_task(ask(registry, "a", seconds=9))
        await asyncio.sleep(2)
        await registry.register(archive, 2, given={"max_num_seqs": 3})
        assert await status_of(registry.register(archive)) == 409
        await running_request
        await asyncio.sleep(1000)
        assert [worker.slots for worker in backend.alive] == [3, 3]


@on_virtual_clock
async def test_an_ordinary_archive_is_measured(tmp_path):
    backend = FakeBackend()
    for name, memory in [("small", 100_000_000), ("large", 2 * GB), ("huge", 5 * GB)]:
        fake_ordinary_archive(tmp_path, name)
        backend.behave(name, memory=memory)
    async with on_demand(tmp_path, "a", holds=2, backend=backend) as (registry, _):
        for name in ("a", "small", "large"):
            await ask(registry, name)
            await asyncio.sleep(2)
        await ask(registry, "large")
        assert {worker.archive.name for worker in backend.alive} == {"small", "large"}
        assert await status_of(registry.scale("huge", None, 1)) == 507
