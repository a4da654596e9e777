"""From settings to tokens on a GPU, with every fallback forbidden unless it is what is tested."""

import contextlib
import logging
import warnings

import pytest
import torch

from support.families import assert_serves_as, save_family
from support.gpus import HAS_GPU, StandInGpu, stand_in, weights_of
from tsllm import LLM, SamplingParams
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.errors import ModelError, SettingsError
from tsllm.loading.backends import hf
from tsllm.runners.gpu import attention, check, model, modules
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.parts import Parts
from tsllm.sampling import gpu_sampler_check
from tsllm.utils.fallbacks import FallbackError

SMALL = {"device": "cuda", "dtype": "float32", "gpu_memory_utilization": 0.1, "allow_fallbacks": False}
SMALL |= {"max_model_len": 48, "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def found_gpu(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tsllm")
    stand_in(monkeypatch)


@pytest.fixture
def short_check(monkeypatch):
    """The interpreter takes seconds over the whole."""
    monkeypatch.setattr(check, "STEPS", ((17, 2), (1, 1)))
    monkeypatch.setattr(gpu_sampler_check, "CHECKED", gpu_sampler_check.CHECKED[:2])


def test_a_model_is_checked_recorded_and_served_a_step_ahead(tmp_path, caplog):
    reference = save_family(tmp_path, "llama", **ONE_LAYER, max_position_embeddings=512)
    llm = LLM(tmp_path, **SMALL | {"max_model_len": 300})
    assert isinstance(llm.model.engine, OverlappedEngine)
    assert "Native runner ready" in caplog.text
    assert "Triton kernels, 3 graphs" in caplog.text
    assert_serves_as(llm, reference, lengths=(21, 3, 14))


def test_the_check_fills_a_step_to_the_largest_size_too(gpu, tmp_path, short_check, monkeypatch):
    save_family(tmp_path, "mixtral", **ONE_LAYER)
    loaded, real = model.GpuModel(Parts(gpu, weights_of(tmp_path))), modules.combine
    monkeypatch.setattr(modules, "combine", lambda results, weights: real(results, weights) * (len(weights) < 50))
    with pytest.raises(ModelError, match=r"Experts kernels differ .* of a step of 70 tokens"):
        check.KernelCheck(loaded, 99, 70).confirm()


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_states_windows_and_shared_keys_with_draft_tokens(family, tmp_path, caplog, short_check):
    reference = save_family(tmp_path, family)
    llm = LLM(tmp_path, **SMALL, enforce_eager=True, speculation="ngram" if "gemma" in family else None)
    assert "no graphs" in caplog.text
    assert ("recurrent states" if "qwen" in family else "for sliding windows") in caplog.text
    assert_serves_as(llm, reference, lengths=(29,))


def spoil(monkeypatch, module, name):
    """Its result is a fifth too large."""
    real = getattr(module, name)

    def spoiled(*given, **options):
        result = real(*given, **options)
        return (result[0], 1.2 * result[1]) if isinstance(result, tuple) else 1.2 * result

    monkeypatch.setattr(module, name, spoiled)


@pytest.mark.parametrize(
    ("module", "name", "named"),
    [
        (attention, "attend", "Attention"),
        (modules, "activate", "Mlp"),
        (model, "add_norm", "norm"),
        (model, "look_up", "embedding"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_kernel_that_differs_is_named(module, name, named, tmp_path, monkeypatch, short_check):
    save_family(tmp_path, "llama", **ONE_LAYER)
    spoil(monkeypatch, module, name)
    with pytest.raises(FallbackError, match=f"its {named} kernels differ from the reference"):
        LLM(tmp_path, **SMALL | {"max_num_seqs": 1})


def test_a_kernel_that_fails_leads_to_transformers_modules(tmp_path, monkeypatch, caplog):
    save_family(tmp_path, "llama", **ONE_LAYER)

    def fail(*_):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(attention, "attend", fail)
    with pytest.raises(ModelError, match=r"runner is native, but .* RuntimeError: no C compiler"):
        LLM(tmp_path, **SMALL, runner="native")
    if not HAS_GPU:
        backend = hf.HfBackend
        monkeypatch.setattr(hf, "HfBackend", lambda *arguments: backend(*arguments[:-1], None))  # on the CPU
    assert LLM(tmp_path, **SMALL | {"allow_fallbacks": True}).model.runner_name == "packed"
    assert "Falling back from the native runner" in caplog.text


def test_graphs_that_replay_wrongly_are_dropped(tmp_path, monkeypatch, caplog, short_check):
    reference = save_family(tmp_path, "llama", **ONE_LAYER)
    monkeypatch.setattr(GpuDevice if HAS_GPU else StandInGpu, "record", lambda *_: lambda: None)
    assert_serves_as(LLM(tmp_path, **SMALL | {"allow_fallbacks": True}), reference, lengths=(3,))
    assert "Falling back to steps without graphs: the graph for 16 tokens differs" in caplog.text


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {}, "allow_fallbacks is false.* Not the native runner"),
        ("llama", {"speculation": "draft"}, "draft model runs only on a CPU"),
        ("llama", {"runner": "reference"}, "the device is a GPU"),
        ("llama", {"kv_cache_dtype": "float32", "dtype": "float16"}, "Set dtype=float32, or kv_cache_dtype=auto"),
        ("gpt2", {"kv_cache_dtype": "float32", "dtype": "float16", "runner": "packed"}, "Set dtype=float32"),
        ("llama", {"kv_cache_dtype": "int8"}, "allow_fallbacks is false.* kv_cache_dtype=int8 to float32"),
        ("llama", {"gpu_memory_utilization": 0.001}, "before any KV cache"),
    ],
)
def test_refusals(family, settings, message, tmp_path):
    save_family(tmp_path, family)
    with pytest.raises(SettingsError, match=message):
        LLM(tmp_path, **SMALL | settings)


@needs_gpu
@pytest.mark.parametrize("family", ["llama", "gemma4_text moe", "gpt_oss", "qwen3_5_text"])
def test_families_in_the_gpus_own_dtype(family, tmp_path):
    reference = save_family(tmp_path, family)
    settings = {key: SMALL[key] for key in ("device", "gpu_memory_utilization", "allow_fallbacks")}
    assert_serves_as(LLM(tmp_path, **settings, max_num_batched_tokens=128), reference, 0.1)


@needs_gpu
def test_the_host_waits_only_for_the_tokens_of_the_step_before(tmp_path):
    save_family(tmp_path, "llama")
    loaded = LLM(tmp_path, **SMALL).model
    params = SamplingParams(max_tokens=9, top_p=0.9, repetition_penalty=1.1, logprobs=2, logit_bias={3: 1})
    loaded.engine.add(loaded.input_processor.prepare([5, 6], params))
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode("warn")
        caught = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        loaded.engine.step()
    assert [str(each.message) for each in caught] == []
