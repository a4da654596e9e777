"""Registering, scaling and unregistering, with TorchServe's rules."""

import asyncio

import pytest

from support.fake_archives import GB, fake_archive, fake_ordinary_archive
from support.fake_worker import FakeMachine, ask, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.errors import RequestError
from tsllm.gateway.control.waiting import QueueTicket


def second(folder, **options):
    return fake_archive(folder, "llm", "2.0", file="llm-2.mar", **options)


@on_virtual_clock
async def test_the_rules_of_versions(tmp_path):
    async with running(first := fake_archive(tmp_path, "llm")) as (registry, backend):
        await registry.register(second(tmp_path))
        assert [(await ask(registry, "llm", version))["version"] for version in (None, "2.0")] == ["1.0", "2.0"]
        assert await status_of(registry.register(first)) == 409
        assert await status_of(registry.unregister("llm")) == 403
        assert await status_of(registry.unregister("llm", "1.0")) == 403
        assert await status_of(registry.unregister("llm", "3.0")) == 404
        assert await status_of(registry.set_default("llm", "3.0")) == 404
        assert await status_of(registry.scale("other", None, 1)) == 404
        assert await status_of(registry.scale("llm", None, 257)) == 400
        await registry.set_default("llm", "2.0")
        await registry.unregister("llm", "1.0")
        assert (await ask(registry, "llm"))["version"] == "2.0"
        assert await status_of(ask(registry, "llm", "1.0")) == 404
        await registry.unregister("llm")
        assert (registry.models, backend.alive, backend.staged, registry.ready) == ({}, [], [], True)
        assert await status_of(ask(registry, None)) == 404


@on_virtual_clock
async def test_running_and_waiting_requests_outlive_their_version(tmp_path):
    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1)) as (registry, _):
        await registry.register(second(tmp_path))
        found = registry.find("llm")
        asked = [asyncio.create_task(ask(registry, "llm", version, seconds=5)) for version in (None, "1.0", None)]
        await asyncio.sleep(1)
        await registry.set_default("llm", "2.0")
        await registry.unregister("llm", "1.0")
        assert [task.result()["version"] for task in asked] == ["1.0", "1.0", "2.0"]
        async with found.acquire(QueueTicket()) as replica:  # a request that was reading its body meanwhile
            assert replica.version == "2.0"
        assert await status_of(found.acquire(QueueTicket(version="1.0")).__aenter__()) == 404


@pytest.mark.parametrize("workers", [0, 1])
@on_virtual_clock
async def test_scaling_down_drains(tmp_path, workers):
    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1), replicas=3) as (registry, backend):
        asked = [asyncio.create_task(ask(registry, "llm", seconds=5)) for _ in range(5)]
        await asyncio.sleep(1)
        await registry.scale("llm", None, workers)
        assert len(await asyncio.gather(*asked)) == 5
        assert (len(backend.alive), registry.ready) == (workers, True)
        if not workers:
            assert await status_of(ask(registry, "llm")) == 503
        await registry.scale("llm", None, 2, wait=False)
        assert await ask(registry, "llm")


@pytest.mark.parametrize(
    ("behaviour", "weights", "status", "cause"),
    [
        ({"load_error": "No module named x."}, GB, 500, "did not load. No module named x"),
        ({"stage_error": "The disk is full."}, GB, 500, "The disk is full"),
        ({}, 20 * GB, 507, "2 replicas need 38.4 GiB with one request of 4096 tokens"),
    ],
)
@on_virtual_clock
async def test_a_model_that_is_refused_leaves_nothing(tmp_path, behaviour, weights, status, cause):
    async with running(fake_archive(tmp_path, "llm"), machine=FakeMachine(10 * GB)) as (registry, backend):
        backend.behave("bad", **behaviour)
        registering = asyncio.create_task(registry.register(fake_archive(tmp_path, "bad", weights=weights), 2))
        while not registering.done():
            assert registry.ready and await ask(registry, None, seconds=0.01)
        with pytest.raises(RequestError, match=cause) as refusal:
            await registering
        assert refusal.value.status == status
        assert (list(registry.models), len(backend.alive), len(backend.staged)) == (["llm"], 1, 1)


@on_virtual_clock
async def test_a_scale_up_that_fails_changes_nothing(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        scaling = asyncio.create_task(registry.scale("llm", None, 3))
        await asyncio.sleep(0.5)
        backend.alive[-1].die()
        assert await status_of(scaling) == 500
        await asyncio.sleep(5)
        assert (registry.find("llm").workers, backend.alive) == (1, backend.workers[:1])


@pytest.mark.parametrize("seconds", [0, 0.05, 50, 500])
@on_virtual_clock
async def test_unregistering_ends_a_load(tmp_path, seconds):
    async with running() as (registry, backend):
        backend.behave("slow", load_seconds=1000)
        registering = asyncio.create_task(registry.register(fake_archive(tmp_path, "slow")))
        while not registry.models:
            await asyncio.sleep(0)
        waiting = asyncio.create_task(ask(registry, "slow"))
        await asyncio.sleep(seconds)
        async with asyncio.timeout(101):  # the copy is made in 100
            await registry.unregister("slow")
        assert (await status_of(registering), await status_of(waiting)) == (404, 404)
        assert not backend.alive and not backend.staged


@pytest.mark.parametrize("turns", [1, 3, 10])
@on_virtual_clock
async def test_an_operation_outlives_a_cancelled_caller(tmp_path, turns):
    async with running() as (registry, backend):
        registering = asyncio.create_task(registry.register(fake_archive(tmp_path, "llm"), 2))
        for _ in range(turns):
            await asyncio.sleep(0)
        registering.cancel()
        await asyncio.sleep(5)
        assert await ask(registry, "llm") and len(backend.alive) == 2


@on_virtual_clock
async def test_of_two_registrations_at_once_one_wins(tmp_path):
    async with running() as (registry, backend):
        archive = fake_archive(tmp_path, "llm")
        results = await asyncio.gather(*(registry.register(archive) for _ in range(2)), return_exceptions=True)
        assert (results[0].name, results[1].status, len(backend.alive)) == ("llm", 409, 1)


@pytest.mark.parametrize(("error", "served"), [(None, "2.0"), ("It is broken.", "1.0")])
@on_virtual_clock
async def test_a_default_that_is_still_loading_fails_no_request(tmp_path, error, served):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        backend.behave("llm", "2.0", load_error=error)
        await registry.register(second(tmp_path), wait=False)
        await registry.set_default("llm", "2.0")
        assert registry.ready
        assert (await ask(registry, "llm"))["version"] == served


@on_virtual_clock
async def test_requests_that_name_no_model_keep_theirs(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, _):
        await registry.register(fake_archive(tmp_path, "later"))
        await registry.register(fake_archive(tmp_path, "vectors", task="embed"))
        await registry.register(fake_ordinary_archive(tmp_path, "resnet"))
        assert [registry.find(None, task=task).name for task in ("generate", None, "embed")] == [
            "llm",
            "llm",
            "vectors",
        ]
    async with running(fake_archive(tmp_path, "a"), fake_archive(tmp_path, "b")) as (registry, _):
        with pytest.raises(RequestError, match="must name its model: a, b"):
            registry.find(None, task="generate")
        for name in ("c", 7, ["a"], {}):
            assert await status_of(ask(registry, name)) == 404


@on_virtual_clock
async def test_an_archive_that_keeps_the_state_of_sequences_has_one_worker(tmp_path):
    archive = fake_ordinary_archive(tmp_path, "stateful", sequenceBatching=True)
    async with running(archive, replicas=2) as (registry, backend):
        assert await status_of(registry.scale("stateful", None, 2)) == 400
        assert await status_of(registry.register(archive, 2, name="other")) == 400
        assert len(backend.workers) == 1
