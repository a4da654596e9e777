"""The balancer and the relay, without a server behind them."""

import asyncio
import contextlib
import os
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from aiohttp.test_utils import make_mocked_request

from support.torchserve import wait_for
from tsllm.errors import RequestError
from tsllm.gateway.control.balancer import Balancer
from tsllm.gateway.http import relay
from tsllm.gateway.http.cors import Origins
from tsllm.gateway.stderr import LineWriter


def balancer(slots, max_waiting=9):
    made = Balancer(["a", "b"], slots, max_waiting)
    made.set_ready({"a", "b"})
    return made


def test_the_least_loaded_wins_unless_another_holds_a_long_prefix():
    async def names(prompts):
        pool = balancer(16)
        async with contextlib.AsyncExitStack() as stack:
            return "".join([(await stack.enter_async_context(pool.slot(prompt))).name for prompt in prompts])

    assert asyncio.run(names("wxyz")) == "abab"
    assert asyncio.run(names([f"{'policy ' * 200}{i}" for i in range(5)])) == "aaabb"


def test_a_replica_that_is_late_gets_requests_only_if_all_are():
    async def chosen(*late):
        pool = balancer(1)
        for replica in pool.replicas:
            replica.is_late = replica.name in late
        async with pool.slot("") as replica:
            return replica.name

    assert [asyncio.run(chosen(*late)) for late in ("", "a", "ab")] == ["a", "b", "a"]


def test_no_slot_is_lost_whenever_a_waiter_is_cancelled():
    async def run(turns):
        pool = balancer(1)

        async def hold():
            async with pool.slot(""):
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(hold()) for _ in range(5)]
        for _ in range(turns):
            await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        return [replica.load for replica in pool.replicas], pool.num_waiting

    assert all(asyncio.run(run(turns)) == ([0, 0], 0) for turns in range(6))


def test_waiters_fail_when_the_last_replica_goes():
    async def run():
        pool = balancer(1)
        async with pool.slot(""), pool.slot(""):
            asyncio.get_running_loop().call_soon(pool.set_ready, set())
            async with pool.slot(""):
                pass

    with pytest.raises(RequestError, match="no ready worker"):
        asyncio.run(run())


def test_a_reader_that_stalls_is_cut_off_with_little_held_for_it(monkeypatch):
    monkeypatch.setattr(relay, "MAX_BLOCKED_SECONDS", 0.2)

    async def run():
        held, ended = [], asyncio.Event()

        async def endless(request):
            writer = relay.ClientWriter(request, 200, {})
            with contextlib.suppress(ConnectionResetError):
                while True:
                    await writer.write(bytes(1 << 16))
                    held.append(request.transport.get_write_buffer_size())
            ended.set()
            return writer.response

        app = web.Application()
        app.router.add_get("/", endless)
        async with Server(app, host="127.0.0.1") as server:
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
                await asyncio.wait_for(ended.wait(), 30)
        return max(held)

    assert asyncio.run(run()) < 1 << 20


@pytest.mark.parametrize(
    ("host", "is_foreign"),
    [("localhost:8000", False), ("[::1]:8000", False), ("10.0.0.2", False), ("rebound.test", True)],
)
def test_a_page_is_ours_only_under_a_name_that_no_site_controls(host, is_foreign):
    request = make_mocked_request("POST", "/", headers={"Host": host, "Origin": f"http://{host}"})
    assert (Origins(()).is_foreign(request), Origins([f"http://{host}"]).is_foreign(request)) == (is_foreign, False)


def test_a_log_that_nobody_reads_holds_nothing_up():
    reading, writing = os.pipe()
    writer = LineWriter(writing)
    for _ in range(20_000):
        writer.write("x" * 99)
    assert writer.take_dropped() == 0
    os.close(reading)
    assert 9000 < wait_for(writer.take_dropped) <= 10_000
