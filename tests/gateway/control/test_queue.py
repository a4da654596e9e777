"""Turns among clients, priorities, and the choice of a replica."""

import asyncio
import contextlib

import pytest

from support.fake_archives import fake_archive
from support.fake_worker import ask, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.control.waiting import QueueTicket


async def order_of(registry, requests):
    """Each is a client and a priority. All arrive while the only slot is taken."""
    served = []

    async def one(number, client, priority):
        await ask(registry, "llm", seconds=1, client=client, priority=priority)
        served.append(number)

    blocker = ask(registry, "llm", seconds=1)
    calls = (one(number, *request) for number, request in enumerate(requests))
    results = await asyncio.gather(blocker, *calls, return_exceptions=True)
    return served, [number for number, result in enumerate(results[1:]) if result and result.status == 429]


@pytest.mark.parametrize(
    ("requests", "max_waiting", "served", "refused"),
    [
        ([("", 0)] * 3, 9, [0, 1, 2], []),
        ([("", 5), ("", 0), ("", -1), ("", 0)], 9, [2, 1, 3, 0], []),
        ([("a", 0)] * 3 + [("b", 0)] * 2, 9, [0, 3, 1, 4, 2], []),
        ([("a", -99)] * 3 + [("b", 99)], 9, [0, 3, 1, 2], []),
        ([("a", 0)] * 5 + [("b", 0)] * 3, 4, [0, 5, 1, 6], [2, 3, 4, 7]),
        ([("", 9), ("", 9), ("", 0)], 2, [2, 0], [1]),
        ([("a", 9), ("b", 9), ("c", -9)], 2, [0, 1], [2]),
        ([("", 0)], 0, [], [0]),
    ],
)
@on_virtual_clock
async def test_who_is_served_next(tmp_path, requests, max_waiting, served, refused):
    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1), max_waiting=max_waiting) as (registry, _):
        assert await order_of(registry, requests) == (served, refused)


@on_virtual_clock
async def test_the_least_loaded_wins_unless_another_holds_a_long_prefix(tmp_path):
    async def chosen(tickets):
        async with contextlib.AsyncExitStack() as stack:
            return "".join([(await stack.enter_async_context(version.acquire(each))).name[1] for each in tickets])

    async with running(fake_archive(tmp_path, "llm"), replicas=2) as (registry, _):
        version, policy = registry.find("llm"), "policy " * 200
        assert await chosen([QueueTicket(prompt=prompt) for prompt in "wxyz"]) == "0101"
        assert await chosen([QueueTicket(prompt=f"{policy}{number}") for number in range(5)]) == "00011"
        assert await chosen([QueueTicket(client, prompt=policy) for client in "abab"]) == "0101"


@pytest.mark.parametrize(("late", "chosen"), [("", "0"), ("0", "1"), ("01", "0")])
@on_virtual_clock
async def test_a_replica_that_is_late_gets_requests_only_if_all_are(tmp_path, late, chosen):
    async with running(fake_archive(tmp_path, "llm"), replicas=2) as (registry, backend):
        for number in late:
            backend.alive[int(number)].is_frozen = True
        await asyncio.sleep(7)
        assert (await ask(registry, "llm"))["replica"] == f"r{chosen}-llm"


@pytest.mark.parametrize("turns", range(6))
@on_virtual_clock
async def test_no_slot_is_lost_whenever_a_waiter_is_cancelled(tmp_path, turns):
    async def hold():
        async with version.acquire(QueueTicket()):
            await asyncio.sleep(0)

    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1), replicas=2) as (registry, _):
        version, tasks = registry.find("llm"), [asyncio.create_task(hold()) for _ in range(5)]
        for _ in range(turns):
            await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        assert ([replica.load for replica in version.replicas], version.num_waiting) == ([0, 0], 0)


@on_virtual_clock
async def test_waiters_fail_when_the_last_replica_goes(tmp_path):
    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1)) as (registry, backend):
        asyncio.get_running_loop().call_later(1, backend.alive[0].die)
        assert await asyncio.gather(*(status_of(ask(registry, "llm", seconds=5)) for _ in range(2))) == [502, 503]
