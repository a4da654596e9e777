"""How the gateway starts and stops. The workers are fake, and the clock is virtual."""

import asyncio

import aiohttp
import pytest

from support.fake_archives import fake_archive, fake_ordinary_archive
from support.fake_gateway import fake_gateway
from support.fake_worker import FakeBackend
from support.virtual_clock import on_virtual_clock
from tsllm.errors import TsllmError
from tsllm.gateway.control.worker import WorkerReply


async def statuses(gateway, *paths):
    return [(await gateway.get(path, key=None)).status for path in paths]


@on_virtual_clock
async def test_it_is_live_at_once_and_ready_when_its_models_are(tmp_path):
    backend = FakeBackend(load_seconds=10)
    async with fake_gateway(fake_archive(tmp_path, "llm"), backend=backend, store=tmp_path, wait=False) as gateway:
        assert await statuses(gateway, "/health", "/version", "/ready", "/v2/health/ready") == [200, 200, 503, 503]
        assert (await gateway.get("/ping"))[:2] == (503, b'{\n  "status": "Unhealthy"\n}\n')
        for answer in (await gateway.post("/v1/completions", {}), await gateway.admin("PUT", "/models/restored")):
            assert (answer.status, answer.headers["Retry-After"]) == (503, "1")
        await gateway.ready.wait()
        assert await statuses(gateway, "/ready", "/ping", "/v2/health/ready") == [200] * 3
        assert (await gateway.get("/v1/models/llm")).json["ready"]


@on_virtual_clock
async def test_a_model_that_does_not_load_ends_the_start(tmp_path):
    with pytest.raises(TsllmError, match="No weights"):
        async with fake_gateway(fake_archive(tmp_path, "llm"), backend=FakeBackend(load_error="No weights.")):
            pass


@on_virtual_clock
async def test_a_stop_does_not_wait_for_a_load(tmp_path):
    async with fake_gateway(fake_archive(tmp_path, "llm"), backend=FakeBackend(load_seconds=99), wait=False) as gateway:
        await asyncio.sleep(20)
        gateway.server.stop()
        await asyncio.wait_for(gateway.running, 5)
        assert not gateway.ready.is_set()


@pytest.mark.parametrize("make", [fake_archive, fake_ordinary_archive])
@on_virtual_clock
async def test_running_and_waiting_requests_finish_and_new_ones_are_refused(tmp_path, make):
    async with fake_gateway(make(tmp_path, "m")) as gateway:
        count = gateway.backend.workers[0].slots + 1
        tasks = [await gateway.begin("POST", "/predictions/m", json={"seconds": 5}) for _ in range(count)]
        assert gateway.registry.find("m").num_waiting == 1
        gateway.server.stop()
        await asyncio.sleep(0.01)
        assert await statuses(gateway, "/v2/health/live", "/health", "/ready", "/ping") == [200, 503, 503, 503]
        assert (await gateway.post("/predictions/m", {})).status == 503
        assert {answer.status for answer in await asyncio.gather(*tasks)} == {200}
        await asyncio.wait_for(gateway.running, 2)


@on_virtual_clock
async def test_a_shutdown_delay_fails_the_health_checks_and_still_takes_requests(tmp_path):
    async with fake_gateway(fake_archive(tmp_path, "m"), delay_seconds=10, grace_seconds=20) as gateway:
        gateway.server.stop()
        await asyncio.sleep(9)
        assert await statuses(gateway, "/v2/health/live", "/health", "/ready") == [200, 503, 503]
        late = await gateway.begin("POST", "/predictions/m", json={"seconds": 19})
        await asyncio.sleep(2)
        assert (await gateway.post("/predictions/m", {})).status == 503
        assert (await late).status == 200  # the grace period starts after the delay
        await asyncio.wait_for(gateway.running, 2)


@pytest.mark.parametrize("second_signal", [False, True])
@on_virtual_clock
async def test_the_grace_period_or_a_second_signal_ends_what_is_left(tmp_path, second_signal):
    async def respond(worker, request):
        async def body():
            yield b"data: 1\n\n"
            await worker.work(999)

        return WorkerReply(200, {}, request.route != "", body(), is_builtin=True)

    llm, loop = fake_archive(tmp_path, "llm"), asyncio.get_running_loop()
    async with fake_gateway(llm, backend=FakeBackend(respond=respond), grace_seconds=20) as gateway:
        stream, whole = [await gateway.begin("POST", path, json={}) for path in ("/v1/completions", "/invocations")]
        stopped = loop.time()
        gateway.server.stop()
        if second_signal:
            loop.call_later(3, gateway.server.stop)
        assert b"The server is stopping." in (await stream).body
        assert round(loop.time() - stopped) == (3 if second_signal else 20)
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await whole
