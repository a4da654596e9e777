"""Adapters that come and go on a GPU, whose graphs must stay right."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

from support.families import save_family
from support.gpus import stand_in
from support.models import random_ids
from tsllm import LLM, SamplingParams
from tsllm.errors import RequestError
from tsllm.loading import memory
from tsllm.runners.gpu import check
from tsllm.runners.gpu.checks import adapters as adapter_checks
from tsllm.sampling import gpu_sampler_check

pytest.importorskip("peft")

from support.loras import save_lora

SMALL = {"device": "cuda", "dtype": "float32", "gpu_memory_utilization": 0.1, "allow_fallbacks": False}
SMALL |= {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
SCORED = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=0)
PROMPT = random_ids(5)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model that starts without adapters, and the same model on a CPU with all of them."""
    folder = tmp_path_factory.mktemp("adapters")
    base = save_family(folder / "base", "llama", num_hidden_layers=1, num_key_value_heads=1)
    narrow, wide = {"target_modules": ["v_proj"]}, {"target_modules": ["v_proj", "down_proj", "lm_head"], "r": 17}
    for seed, (name, options) in enumerate({"a": narrow, "b": narrow, "wide": wide}.items()):
        save_lora(folder / name, base, seed, **options)
    cpu = LLM(folder / "base", device="cpu", lora_modules={name: folder / name for name in ("a", "b", "wide")})
    with pytest.MonkeyPatch.context() as patch:
        stand_in(patch)
        patch.setattr(check, "STEPS", ((2, 1),))
        patch.setattr(gpu_sampler_check, "CHECKED", gpu_sampler_check.CHECKED[:1])
        return folder, LLM(folder / "base", **SMALL), cpu


def logprobs(llm, *names):
    return [[each.logprob for each in out.logprobs] for out in llm.generate([PROMPT] * len(names), SCORED, lora=names)]


def test_graphs_stay_right_and_those_without_adapters_are_never_touched(served):
    folder, llm, cpu = served
    model, runner = llm.model, llm.model.engine.runner
    plain_graphs, base = dict(runner.graphs), logprobs(llm, None)

    def assert_right(*names):
        np.testing.assert_allclose(logprobs(llm, *names), logprobs(cpu, *names), atol=2e-4)
        assert plain_graphs.items() < runner.graphs.items()

    model.load_adapter("a", folder / "a")
    assert_right("a", None)
    graphs = dict(runner.graphs)
    values = [weakref.ref(each._loaded[1].values) for each in runner.model.parts.adaptable if each.factors]
    model.unload_adapter("a")
    gc.collect()
    assert [each() for each in values] == [None]

    model.load_adapter("b", folder / "b")  # in the place of the first, with the same launches
    assert_right("b", None)
    assert runner.graphs == graphs

    model.load_adapter("wide", folder / "wide")
    assert runner.graphs == plain_graphs
    assert_right("b", "wide")
    for name in ("b", "wide"):
        model.unload_adapter(name)
    assert runner.packer.adapters == 0
    assert logprobs(llm, None) == base


def test_wrong_kernels_and_a_full_gpu_are_refused(served, monkeypatch):
    folder, llm, _ = served
    real = adapter_checks.adapt
    monkeypatch.setattr(adapter_checks, "adapt", lambda gpu, factors, x, *more: real(gpu, factors, 1.1 * x, *more))
    with pytest.raises(RequestError, match="adapter kernels differ from the reference"):
        llm.model.load_adapter("x", folder / "a")

    plan = llm.model.plan
    assert plan.gpu_adapter_bytes > replace(plan, available_bytes=0).gpu_adapter_bytes == memory._GPU_ADAPTER_BYTES
    monkeypatch.setattr(llm.model.loras._store, "_gpu_bytes", 100)
    with pytest.raises(RequestError, match="kv_cache_memory_bytes") as caught:
        llm.model.load_adapter("x", folder / "a")
    assert (caught.value.status, "x" in llm.model.input_processor.loras) == (507, False)
