"""Two servers of one core each behind vllm-router, against one such server.

    python benchmarks/router.py [MODEL] [--format int8]

It measures throughput with the lengths of `tsllm bench`'s chat workload, and the prompt tokens that long conversations
find in the prefix cache. On a machine of two cores, the router and the clients share the servers' cores, while a single
server has its core to itself.
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
from servers import FORMATS, answers, build, free_port, tsllm_serve

from tsllm.archive.reader import Archive
from tsllm.bench.workloads import WORKLOADS

# As in docs/scaling.md.
_ROUTER_OPTIONS = (
    "--cache-threshold 0.5 --balance-abs-threshold 8 --health-check-endpoint /ready --health-check-interval-secs 1 "
    "--health-failure-threshold 2 --worker-startup-check-interval 1 --cb-failure-threshold 2 "
    "--cb-timeout-duration-secs 5"
)
_POLICIES = ("cache_aware", "round_robin", "consistent_hash")
_ALONE = "One server"
_CHAT = WORKLOADS["chat"]
_WORDS = (  # each is one token in most vocabularies
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story"
)


@contextlib.contextmanager
def server_on(core: int, archive: Archive) -> Iterator[str]:
    """Its gateway, JVM and worker all inherit the one core."""
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {core})
        try:
            flags = "--set", "num_threads=1", "--set", "kv_cache_memory_bytes=1GiB"
            target, _ = stack.enter_context(tsllm_serve(archive, *flags))
        finally:
            os.sched_setaffinity(0, cores)
        yield target.url.removesuffix("/v1")


@contextlib.contextmanager
def router(policy: str, servers: list[str]) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [str(Path(sys.executable).with_name("vllm-router")), "--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--log-level", "error"]
    command += ["--policy", policy, *_ROUTER_OPTIONS.split(), "--worker-urls", *servers]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not answers(f"{url}/health"):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def message(role: str, rng: random.Random, num_words: int) -> dict[str, str]:
    return {"role": role, "content": " ".join(rng.choices(_WORDS.split(), k=num_words))}


async def chat(session: aiohttp.ClientSession, url: str, conversation: str, **body: Any) -> Any:
    """Only the policy consistent_hash reads the conversation's name."""
    body |= {"temperature": 0, "ignore_eos": True}
    async with session.post(f"{url}/v1/chat/completions", json=body, headers={"X-Session-Id": conversation}) as reply:
        if reply.status != 200:
            raise SystemExit(f"{url} answered {reply.status}: {await reply.text()}")
        return await reply.json()


async def throughput(url: str, clients: int, seconds: float) -> float:
    """Generated tokens a second, after a warm-up. A reply counts by the share of its time that lies in the window."""
    start, salt = time.monotonic() + seconds / 4, uuid.uuid4().hex
    end = start + seconds

    async def client(session: aiohttp.ClientSession, rng: random.Random) -> float:
        tokens = 0.0
        while (sent := time.monotonic()) < end:
            messages, length = [message("user", rng, rng.randint(*_CHAT.prompt_words))], rng.randint(*_CHAT.new_tokens)
            reply = await chat(session, url, str(rng.random()), messages=messages, max_tokens=length, cache_salt=salt)
            done = time.monotonic()
            tokens += reply["usage"]["completion_tokens"] * max(0, min(done, end) - max(sent, start)) / (done - sent)
        return tokens

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(client(session, random.Random(seed)) for seed in range(clients)))) / seconds


async def total_throughput(urls: list[str], clients: int, seconds: float) -> float:
    return sum(await asyncio.gather(*(throughput(url, clients // len(urls), seconds) for url in urls)))


async def cached_tokens(url: str, count: int, turns: int) -> tuple[int, int]:
    """The cached and all prompt tokens of conversations that share a system prompt and each start with a document."""
    system, salt = message("system", random.Random(-1), 64), uuid.uuid4().hex  # a new salt is an empty cache
    usages, seats = [], asyncio.Semaphore(8)

    async def converse(session: aiohttp.ClientSession, rng: random.Random) -> None:
        messages, name = [system], str(rng.random())
        for turn in range(turns):
            messages.append(message("user", rng, 32 if turn else 384))
            await asyncio.sleep(rng.random() / 10)  # so that the turns do not come in a fixed rotation
            async with seats:
                reply = await chat(session, url, name, messages=messages, max_tokens=12, cache_salt=salt)
            usages.append(reply["usage"])
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(converse(session, random.Random(1000 + seed)) for seed in range(count)))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached, sum(usage["prompt_tokens"] for usage in usages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=FORMATS, default="int8")
    parser.add_argument("--clients", type=int, default=_CHAT.clients, help="for each server")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement of throughput")
    parser.add_argument("--rounds", type=int, default=3, help="of throughput, in which the setups take turns")
    parser.add_argument("--conversations", type=int, default=16, help="0 measures only throughput")
    parser.add_argument("--turns", type=int, default=6)
    options = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        raise SystemExit("This needs two cores.")

    with tempfile.TemporaryDirectory() as store, contextlib.ExitStack() as stack:
        archive = build(options.model, Path(store), **FORMATS[options.format])
        servers = [stack.enter_context(server_on(core, archive)) for core in cores]
        setups = {_ALONE: servers[:1], "Two servers, no router": servers}
        setups |= {f"Two servers, {policy}": [stack.enter_context(router(policy, servers))] for policy in _POLICIES}

        def rate(name: str) -> float:
            clients = options.clients * (1 if name == _ALONE else 2)
            return asyncio.run(total_throughput(setups[name], clients, options.seconds))

        rate("Two servers, cache_aware")  # so that both JVMs have compiled their paths
        rounds = [{name: rate(name) for name in setups} for _ in range(options.rounds)]
        print("| Setup | Generated tokens/s | Times one server, in each round | Cached of all prompt tokens |")
        print("|---|---|---|---|")
        for name, urls in setups.items():
            ratios = ", ".join(f"{each[name] / each[_ALONE]:.2f}" for each in rounds)
            count = options.conversations if len(urls) == 1 else 0
            cached, total = asyncio.run(cached_tokens(urls[0], count, options.turns))
            median, hits = statistics.median(each[name] for each in rounds), f"{cached:,} of {total:,}" if total else ""
            print(f"| {name} | {median:.0f} | {ratios} | {hits} |", flush=True)


if __name__ == "__main__":
    main()
