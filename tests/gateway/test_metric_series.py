"""Which series /metrics has as workers, models and adapters come and go, and who may see them."""

import asyncio
import shutil
import subprocess

import pytest

from support.fake_archives import fake_adapter, fake_archive
from support.fake_gateway import ADMIN_KEY, KEY
from support.front import BOBS_KEY, CHAT, front, scrape
from support.virtual_clock import on_virtual_clock
from tsllm.errors import RequestError
from tsllm.protocols.worker_events import Figures, Sample

THEIRS = '# TYPE ts_queue_latency_microseconds counter\nts_queue_latency_microseconds{model_name="llm",} 1.5E7\n'


async def publish(gateway, model, count):
    def sample(family, kind, suffix="", **labels):
        return Sample(f"tsllm_{family}", kind, f"tsllm_{family}{suffix}", labels, count)

    buckets = [sample("latency_seconds", "histogram", "_bucket", le=bound) for bound in ("1.0", "+Inf")]
    totals = [sample("latency_seconds", "histogram", suffix) for suffix in ("_count", "_sum")]
    others = sample("prompt_tokens_total", "counter"), sample("num_requests_waiting", "gauge")
    gateway.backend.workers_of(model)[0].emit(Figures((*others, *buckets, *totals)))
    await asyncio.sleep(0.01)


@on_virtual_clock
async def test_counters_go_on_across_workers_and_gauges_start_again(tmp_path):
    async def figures():
        metric = await scrape(gateway)
        return metric("prompt_tokens_total"), metric("latency_seconds_bucket", le="1.0"), metric("num_requests_waiting")

    async with front(tmp_path) as gateway:
        for count in (3, 5):
            await publish(gateway, "llm", count)
        assert await figures() == (5, 5, 5)
        gateway.backend.workers[0].die()
        await asyncio.sleep(0.5)
        assert await figures() == (5, 5, 0) and (await scrape(gateway))("ready") == 0
        await asyncio.sleep(5)
        await publish(gateway, "llm", 2)
        assert await figures() == (7, 7, 2)
        await gateway.registry.scale("llm", None, 0)
        await gateway.registry.scale("llm", None, 1)
        await publish(gateway, "llm", 1)
        assert await figures() == (8, 8, 1)


@on_virtual_clock
async def test_the_series_of_a_model_or_an_adapter_go_with_it(tmp_path):
    async with front(tmp_path, fake_archive(tmp_path, "other")) as gateway:
        await gateway.registry.load_adapter("pirate", fake_adapter(tmp_path / "store/pirate"), "llm")
        assert (await scrape(gateway))("adapter_requests_total", adapter="pirate") == 0
        for model in ("llm", "pirate", "other", "unheard-of"):
            await gateway.post(CHAT, {"model": model})
        await publish(gateway, "other", 1)
        metric = await scrape(gateway, ADMIN_KEY)
        assert metric("adapter_prompt_tokens_total") == metric("adapter_prompt_tokens_total", model_name="llm") == 3
        assert metric("http_responses_total", model_name="llm", status="200") == 2
        assert "unheard-of" not in metric.text and gateway.log.requests[1]["adapter"] == "pirate"

        await gateway.registry.unload_adapter("pirate")
        await gateway.registry.unregister("other")
        metric = await scrape(gateway, ADMIN_KEY)
        assert "pirate" not in metric.text and "other" not in metric.text
        assert metric("key_prompt_tokens_total", key="alice") == 6


@pytest.mark.parametrize("show_keys", [False, True])
@on_virtual_clock
async def test_usage_by_key_is_shown_to_its_client_and_the_admin(tmp_path, show_keys):
    async with front(tmp_path, show_keys=show_keys) as gateway:
        for key in (KEY, KEY, BOBS_KEY):
            await gateway.post(CHAT, {}, key=key)
        for key, expected in {None: [None, None], "bad": [None, None], BOBS_KEY: [None, 2], ADMIN_KEY: [4, 2]}.items():
            metric = await scrape(gateway, key)
            seen = [metric("key_generation_tokens_total", key=name) for name in ("alice", "bob")]
            assert seen == ([4, 2] if show_keys else expected)
            assert ("alice" in metric.text) == bool(seen[0]) and KEY not in metric.text


@on_virtual_clock
async def test_the_backends_metrics_keep_their_names_and_ours_do_not_need_it(tmp_path):
    async def refuse():
        raise RequestError("It is down.", status=503)

    async with front(tmp_path) as gateway:
        gateway.backend.metrics_text = THEIRS
        await publish(gateway, "llm", 1)
        metric = await scrape(gateway)
        assert metric.text.endswith(THEIRS) and metric("torchserve_up") == 1
        for gateway.backend.metrics in (refuse, asyncio.Event().wait):
            metric = await scrape(gateway)
            assert (metric("torchserve_up"), metric("prompt_tokens_total")) == (0, 1)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")
@on_virtual_clock
async def test_promtool_finds_no_fault_even_with_an_odd_name(tmp_path):
    async with front(tmp_path) as gateway:
        (tmp_path / "keys").write_text(f'a"b\\n{{}}:{KEY}\n')
        await asyncio.sleep(2)
        await gateway.post(CHAT, {})
        await publish(gateway, "llm", 1)
        metric = await scrape(gateway, KEY)
    assert metric("key_requests_total", key='a"b\\n{}') == 1
    text = metric.text.replace("vllm:", "vllm_")  # promtool dislikes the colon, which endpoint pickers expect
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
