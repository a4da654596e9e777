"""What routers read, with no key: the model server protocol's series, and /get_load. The workers are fake."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from support.fake_archives import fake_adapter, fake_archive
from support.front import CHAT, front
from support.virtual_clock import on_virtual_clock
from tsllm.protocols.worker_events import Figures, Sample


def publish(worker, running, waiting, usage, tokens):
    gauges = {"num_requests_running": running, "num_requests_waiting": waiting, "kv_cache_usage_perc": usage}
    gauges |= {"kv_cache_size_tokens": tokens, "kv_cache_block_size_tokens": 16}
    worker.emit(Figures(tuple(Sample(f"tsllm_{k}", "gauge", f"tsllm_{k}", {}, v) for k, v in gauges.items())))


async def pod_series(gateway, path="/metrics/pod"):
    await asyncio.sleep(0.01)
    families = text_string_to_metric_families((await gateway.get(path, key=None)).body.decode())
    found = {family.name: family for family in families if family.name.startswith("vllm:")}
    assert [(family.type, len(family.samples)) for family in found.values()] == [("gauge", 1)] * 5
    return {name.removeprefix("vllm:"): family.samples[0] for name, family in found.items()}


def load(series):
    return [series[name].value for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")]


@on_virtual_clock
async def test_replicas_and_the_queue_add_up_to_one_series(tmp_path):
    async with front(tmp_path, replicas=2) as gateway:
        assert load(await pod_series(gateway)) == [0, 0, 0]
        first, second = gateway.backend.workers
        count = first.slots + second.slots + 3
        tasks = [await gateway.begin("POST", CHAT, json={"seconds": 50}) for _ in range(count)]
        publish(first, 5, 1, 1.0, 1600)
        publish(second, 2, 0, 0.5, 4800)
        for path in ("/metrics", "/metrics/pod"):
            series = await pod_series(gateway, path)
            assert load(series) == [7, 4, 0.625]
            assert series["num_requests_waiting"].labels["model_name"] == "llm"
            assert series["cache_config_info"].labels.items() >= {"block_size": "16", "num_gpu_blocks": "400"}.items()
        assert (await gateway.get("/get_load", key=None)).json == {"load": count}
        await asyncio.gather(*tasks)
        assert (await gateway.get("/get_load", key=None)).json == {"load": 0}
        second.die()  # whose empty cache is of no use
        assert load(await pod_series(gateway)) == [5, 1, 1.0]


@on_virtual_clock
async def test_several_models_give_the_fullest_cache_and_every_adapter(tmp_path):
    async with front(tmp_path, fake_archive(tmp_path, "other")) as gateway:
        publish(gateway.backend.workers_of("llm")[0], 1, 0, 0.25, 4800)
        publish(gateway.backend.workers_of("other")[0], 2, 0, 0.75, 1600)
        assert (await pod_series(gateway))["lora_requests_info"].labels["max_lora"] == "0"
        for name, model in (("pirate", "llm"), ("bard", "other")):
            await gateway.registry.load_adapter(name, fake_adapter(tmp_path / "store" / name), model)
        series = await pod_series(gateway)
        assert load(series) == [3, 0, 0.75]
        loras = {"max_lora": "2", "running_lora_adapters": "bard,pirate", "waiting_lora_adapters": ""}
        assert series["lora_requests_info"].labels == loras
        await gateway.registry.unload_adapter("bard")
        assert (await pod_series(gateway))["lora_requests_info"].labels["running_lora_adapters"] == "pirate"
