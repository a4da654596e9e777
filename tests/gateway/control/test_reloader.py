"""--watch: no request fails, whatever takes an archive's place."""

import asyncio

from support.fake_archives import GB, fake_archive
from support.fake_worker import FakeMachine, ask, running
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.control.events import Reloaded
from tsllm.platform.devices import Gpu


def outcomes(backend):
    return [event.outcome for _, event in backend.events if isinstance(event, Reloaded)]


@on_virtual_clock
async def test_each_kind_of_fault_and_then_a_good_archive(tmp_path):
    async def keep_asking():
        versions = []
        while "success" not in outcomes(backend) or versions[-1] == "1.0":
            versions.append((await ask(registry, "prod", seconds=0.7))["version"])
        return list(dict.fromkeys(versions))

    archive = fake_archive(tmp_path, "llm", max_num_seqs=1).served_as("prod", {})
    async with running(archive, watch=True, machine=FakeMachine(4 * GB)) as (registry, backend):
        asking = asyncio.gather(*(keep_asking() for _ in range(3)))
        backend.behave("prod", "4.0", load_error="No file.")
        archive.path.write_bytes(b"PK")
        for version, token_bytes in [("3.0", 10**6), ("4.0", 1000), ("5.0", 1000)]:  # 3.0 fits with less context
            await asyncio.sleep(5)
            fake_archive(tmp_path, "llm", version, token_bytes=token_bytes)
        assert await asking == [["1.0", "5.0"]] * 3
        await asyncio.sleep(2)
        assert outcomes(backend) == ["bad_archive", "no_memory", "load_failed", "success"]
        assert (len(backend.alive), len(backend.staged), list(registry.models["prod"].versions)) == (1, 1, ["5.0"])


@on_virtual_clock
async def test_both_archives_must_fit_on_a_gpu(tmp_path):
    for fraction, outcome in [(0.45, "success"), (1.0, "no_memory")]:
        machine, settings = (
            FakeMachine(all_gpus=(Gpu(0, "GPU", 0, 80 * GB, True),)),
            {"gpu_memory_utilization": fraction},
        )
        options = {"replicas": 2, "watch": True, "machine": machine, "settings": settings}
        async with running(fake_archive(tmp_path, "llm"), **options) as (_, backend):
            fake_archive(tmp_path, "llm", "2.0")
            await asyncio.sleep(5)
            assert outcomes(backend) == [outcome]
            assert [worker.share["gpu_memory_utilization"] for worker in backend.alive] == [fraction / 2] * 2


@on_virtual_clock
async def test_unregistering_ends_a_reload(tmp_path):
    async with running(fake_archive(tmp_path, "llm"), watch=True) as (registry, backend):
        backend.behave("llm", "2.0", load_seconds=100)
        fake_archive(tmp_path, "llm", "2.0")
        await asyncio.sleep(20)
        async with asyncio.timeout(2):
            await registry.unregister("llm")
        assert (registry.models, backend.alive, backend.staged) == ({}, [], [])
