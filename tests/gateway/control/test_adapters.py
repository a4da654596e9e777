"""Adapters that come and go while their model serves."""

import asyncio
import shutil

import pytest

from support.fake_archives import fake_adapter, fake_archive, fake_ordinary_archive
from support.fake_worker import ask, refusal_of, running, status_of
from support.virtual_clock import on_virtual_clock


@pytest.fixture
def lora(tmp_path):
    return fake_adapter(tmp_path / "lora")


@on_virtual_clock
async def test_every_later_worker_gets_the_adapter_as_it_was(tmp_path, lora):
    async with running(fake_archive(tmp_path, "llm"), replicas=2, watch=True) as (registry, backend):
        weights = (lora / "adapter_model.safetensors").read_bytes()
        await registry.load_adapter("tuned", lora)
        assert len(backend.workers) == 2 and registry.cards["tuned"]["parent"] == "llm"
        shutil.rmtree(lora)
        backend.alive[0].die()
        await registry.scale("llm", None, 3)
        await asyncio.sleep(2)
        assert [worker.adapters for worker in backend.alive] == [{"tuned": weights}] * 3
        fake_archive(tmp_path, "llm", "2.0")
        await asyncio.sleep(5)
        assert [worker.adapters for worker in backend.alive] == [{"tuned": weights}] * 3
        assert (await ask(registry, "tuned")).items() >= {"version": "2.0", "adapter": "tuned"}.items()


@pytest.mark.parametrize("dies", [False, True])
@on_virtual_clock
async def test_it_is_on_every_replica_or_none(tmp_path, lora, dies):
    async with running(fake_archive(tmp_path, "llm"), replicas=3) as (registry, backend):
        backend.alive[1].adapter_error = "It is for another model."
        if dies:
            asyncio.get_running_loop().call_later(0.05, backend.alive[1].die)
        assert await status_of(registry.load_adapter("tuned", lora)) == (502 if dies else 400)
        await asyncio.sleep(2)
        assert [worker.adapters for worker in backend.alive] == [{}] * 3
        assert await status_of(ask(registry, "tuned")) == 404


@on_virtual_clock
async def test_it_is_unloaded_after_its_running_and_waiting_requests(tmp_path, lora):
    async with running(fake_archive(tmp_path, "llm", max_num_seqs=1)) as (registry, backend):
        await registry.load_adapter("tuned", lora)
        copy = registry.find("llm").adapters["tuned"].copy
        asked = [asyncio.create_task(ask(registry, "tuned", seconds=5)) for _ in range(2)]
        unloading = asyncio.create_task(registry.unload_adapter("tuned"))
        await asyncio.sleep(1)
        assert (await status_of(ask(registry, "tuned")), list(registry.cards)) == (404, ["llm"])
        await unloading
        assert [task.result()["adapter"] for task in asked] == ["tuned"] * 2
        assert not backend.alive[0].adapters and not copy.exists()
        assert await status_of(registry.unload_adapter("tuned")) == 404


@on_virtual_clock
async def test_one_that_came_with_two_versions_stays_unloaded(tmp_path):
    async with running(fake_archive(tmp_path, "llm", loras=["a"])) as (registry, backend):
        await registry.register(fake_archive(tmp_path, "llm", "2.0", file="2.mar", loras=["a"]))
        await registry.set_default("llm", "2.0")
        assert [(await ask(registry, "a", version))["version"] for version in (None, "1.0")] == ["2.0", "1.0"]
        await registry.unload_adapter("a")
        backend.alive[0].die()
        await asyncio.sleep(2)
        assert ([worker.adapters for worker in backend.alive], await status_of(ask(registry, "a"))) == ([{}, {}], 404)


@on_virtual_clock
async def test_refusals(tmp_path, lora):
    archives = fake_archive(tmp_path, "a", loras=["own"]), fake_archive(tmp_path, "b")
    async with running(*archives, fake_ordinary_archive(tmp_path, "resnet")) as (registry, backend):
        await registry.scale("b", None, 0)
        for name, path, model, status, message in [
            ("b", lora, "a", 400, "two are named b"),
            ("own", lora, "b", 400, "two are named own"),
            ("../x", lora, "a", 400, "cannot be named"),
            ("x", lora, None, 400, "must name its model"),
            ("x", lora, "c", 404, "no model 'c'"),
            ("x", lora, "resnet", 400, "takes no adapters"),
            ("x", lora, "b", 409, "has no workers"),
            ("x", tmp_path, "a", 400, "not a PEFT adapter"),
            ("x", tmp_path / "absent", "a", 400, "no folder 'absent'"),
        ]:
            refusal = await refusal_of(registry.load_adapter(name, path, model))
            assert (refusal.status, message in str(refusal)) == (status, True), refusal
        twice = await asyncio.gather(*(registry.load_adapter("x", lora, "a") for _ in "12"), return_exceptions=True)
        assert (twice[0], twice[1].status, list(backend.alive[0].adapters)) == (None, 400, ["own", "x"])
        assert await status_of(registry.register(fake_archive(tmp_path, "x"))) == 409
        assert await status_of(registry.register(fake_archive(tmp_path, "c", loras=["x"]))) == 409


@on_virtual_clock
async def test_a_model_that_loads_on_demand_keeps_it(tmp_path, lora):
    fake_archive(store := tmp_path / "store", "llm")
    async with running(store=store, on_demand=True, idle_timeout=5) as (registry, backend):
        await registry.load_adapter("tuned", lora)
        await asyncio.sleep(10)
        assert not backend.alive
        assert (await ask(registry, "tuned"))["adapter"] == "tuned"
