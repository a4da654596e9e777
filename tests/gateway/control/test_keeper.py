"""Workers that die, hang or ask to be replaced."""

import asyncio

import pytest

from support.fake_archives import fake_archive
from support.fake_worker import FakeBackend, ask, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.errors import TsllmError
from tsllm.gateway.control.events import Stopped
from tsllm.protocols.worker_events import Leaving, RequestFinished


@on_virtual_clock
async def test_a_dead_worker_is_replaced_and_then_tried_less_and_less_often(tmp_path):
    async with running(fake_archive(tmp_path, "llm"), backend=FakeBackend(stop_seconds=0)) as (registry, backend):
        backend.behave("llm", load_error="No file.", load_seconds=0)
        backend.alive[0].die()
        counts = []
        for seconds in (0.5, 1, 3, 7, 15, 31, 60, 60):
            await asyncio.sleep(seconds)
            counts.append(len(backend.workers))
        assert (counts, registry.ready, await status_of(ask(registry, "llm"))) == ([*range(2, 10)], False, 503)
        assert "llm has stopped, and will be started again. It was killed." in backend.log
        assert "llm did not load, and will be started again. No file." in backend.log
        backend.behave("llm")
        await asyncio.sleep(61)
        assert registry.ready and (await ask(registry, "llm"))["replica"] == "llm"


@on_virtual_clock
async def test_a_leaving_worker_finishes_its_requests_and_gets_no_more(tmp_path):
    async with running(fake_archive(tmp_path, "llm"), replicas=2) as (registry, backend):
        first, leaving = asyncio.create_task(ask(registry, "llm", seconds=5)), backend.alive[0]
        await asyncio.sleep(1)
        leaving.emit(Leaving("A thread is stuck."))
        await first
        assert (await ask(registry, "llm"))["replica"] == "r1-llm"
        leaving.die()
        await asyncio.sleep(2)
        assert (await ask(registry, "llm"))["replica"] == "r0-llm"


@on_virtual_clock
async def test_a_stuck_worker_is_replaced_within_16_seconds(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        backend.alive[0].is_frozen = True
        async with asyncio.timeout(16.1):
            assert await status_of(ask(registry, "llm", seconds=99)) == 502
        await asyncio.sleep(2)
        assert "llm does not answer, and is taken for stuck" in backend.log and await ask(registry, "llm")


@on_virtual_clock
async def test_a_busy_worker_that_does_not_answer_is_not_ready_until_it_does(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        backend.alive[0].is_spinning = True
        await asyncio.sleep(100)
        assert (backend.log.count("is busy and does not answer"), registry.ready) == (1, False)
        backend.alive[0].is_spinning = False
        await asyncio.sleep(1)
        assert registry.ready and len(backend.workers) == 1


@on_virtual_clock
async def test_listeners_hear_of_a_drained_workers_last_request_even_if_one_fails(tmp_path):
    async with running(fake_archive(tmp_path, "llm")) as (registry, backend):
        registry.subscribe(lambda replica, event: 1 / 0)
        await asyncio.gather(ask(registry, "llm", seconds=3), registry.unregister("llm"))
        assert [type(event) for replica, event in backend.events if replica][1:] == [RequestFinished, Stopped]


@on_virtual_clock
async def test_a_model_of_the_command_line_that_does_not_load_ends_the_start(tmp_path):
    backend = FakeBackend(load_seconds=1000)
    backend.behave("b", load_error="No file.", load_seconds=1)
    with pytest.raises(TsllmError, match=r"^The worker of b did not load\. No file\.$"):
        async with asyncio.timeout(200), running(*(fake_archive(tmp_path, name) for name in "ab"), backend=backend):
            pass
    assert not backend.alive and not backend.staged
