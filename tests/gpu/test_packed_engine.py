"""transformers' modules on a GPU. Without a GPU the CPU stands in, and a replay does its work again."""

import contextlib
import logging
import warnings
from dataclasses import replace

import pytest
import torch

from support.families import assert_serves_as, save_family
from support.faults import plant
from tsllm import LLM, SamplingParams
from tsllm.loading import loader
from tsllm.loading.backends import hf
from tsllm.platform.devices import Gpu
from tsllm.runners.hf.modeling.decoder import Placement
from tsllm.runners.hf.packed import triton_attention
from tsllm.runners.hf.packed.graphs import GraphRunner, buckets_for
from tsllm.utils.fallbacks import FallbackError

SMALL = {"device": "cuda", "dtype": "float32", "gpu_memory_utilization": 0.1, "max_model_len": 64}
SMALL |= {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": "1MB"}
SMALL |= {"runner": "packed", "allow_fallbacks": False}
FALLING = SMALL | {"allow_fallbacks": True}
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def found_gpu(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tsllm")
    if device.type == "cuda":
        return
    placement = hf._placement
    monkeypatch.setattr(triton_attention, "_PROGRAMS_WANTED", 2)  # the interpreter runs them one by one
    monkeypatch.setattr(loader, "find_gpu", lambda *_: Gpu(0, "stand-in", 16 << 30, 16 << 30, True))
    monkeypatch.setattr(hf, "_placement", lambda *given: replace(placement(*given), device=device))
    monkeypatch.setattr(Placement, "is_native", False)
    monkeypatch.setattr(Placement, "is_gpu", True)
    monkeypatch.setattr(hf, "CudaRecorder", lambda: lambda work: work)
    for name in (
        "set_per_process_memory_fraction",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)


def test_padded_decoding_from_fixed_buffers(tmp_path, caplog):
    model = save_family(tmp_path, "gemma2", sliding_window=8, num_key_value_heads=1)
    with LLM(tmp_path, **SMALL) as llm:
        assert isinstance(llm.model.engine.runner, GraphRunner)
        assert_serves_as(llm, model, lengths=(30, 14, 3))  # three rows in a bucket of four
    assert "Triton attention, CUDA graphs" in caplog.text
    assert "other memory 1.5 GiB, peak activations" in caplog.text
    assert "Falling back" not in caplog.text


def test_graphs_that_replay_wrongly_are_dropped(tmp_path, monkeypatch, caplog):
    model = save_family(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=1)
    monkeypatch.setattr(hf, "CudaRecorder", lambda: lambda work: lambda: None)
    assert_serves_as(LLM(tmp_path, **FALLING), model, lengths=(3,))
    assert "Falling back to steps without CUDA graphs" in caplog.text


def test_a_kernel_that_differs_is_dropped(tmp_path, monkeypatch, caplog):
    model = save_family(tmp_path, "mixtral")
    monkeypatch.setattr(triton_attention.TritonAttention, "_attend", lambda self, batch, layer, query, *_: query)
    assert_serves_as(LLM(tmp_path, **FALLING), model, lengths=(30, 3))
    assert "Falling back from Triton attention" in caplog.text


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("visible & (distance < WINDOW)", "visible & (distance <= WINDOW)"),
        ("visible = visible & (distance < WINDOW)", "pass"),
        ("fade = tl.exp(top - tl.max(top, 0))", "fade = tl.where(used, 1.0, 0.0)"),
        ("tl.where(split == 0, 1.0, 0.0)", "1.0"),
    ],
    ids=["a window a key too wide", "no window within a tile", "splits are not rescaled", "each split counts the sink"],
)
def test_a_fault_that_only_long_sequences_show_is_caught(right, wrong, tmp_path, monkeypatch):
    save_family(tmp_path, "gpt_oss", **ONE_LAYER, sliding_window=100, layer_types=["sliding_attention"])
    plant(monkeypatch, tmp_path, triton_attention, right, wrong)
    with pytest.raises(FallbackError, match=r"Falling back from Triton attention.* its attention kernel differs"):
        LLM(tmp_path, **SMALL | {"dtype": "bfloat16", "max_model_len": 200})


def test_one_wrong_row_of_the_largest_graph_is_caught(tmp_path, monkeypatch):
    save_family(tmp_path, "llama", **ONE_LAYER)
    record = GraphRunner._work

    def spoiled(self, batch):
        work = record(self, batch)
        return lambda: (work(), self._logits[7].mul_(1.03))

    monkeypatch.setattr(GraphRunner, "_work", spoiled)
    with pytest.raises(FallbackError, match="the graph for 8 tokens differs"):
        LLM(tmp_path, **SMALL | {"dtype": "bfloat16", "max_num_seqs": 8})


def test_sixteen_bits_and_enforce_eager(tmp_path, caplog):
    model = save_family(tmp_path, "gpt_oss", num_key_value_heads=1)
    assert_serves_as(LLM(tmp_path, **SMALL | {"dtype": "float16", "enforce_eager": True}), model, 0.05, lengths=(9,))
    assert "Triton attention" in caplog.text
    assert "CUDA graphs" not in caplog.text


def test_the_sequential_runner(tmp_path):
    model = save_family(tmp_path, "lfm2")
    assert_serves_as(LLM(tmp_path, **SMALL | {"runner": "sequential"}), model, lengths=(30, 3))


def test_buckets():
    assert [buckets_for(rows) for rows in (1, 3, 20)] == [[1], [1, 2, 3], [1, 2, 4, 8, 16, 20]]
    assert buckets_for(4096)[-1] == 512


@needs_gpu
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_families_in_the_cards_own_dtype(family, tmp_path):
    model = save_family(tmp_path, family)
    assert_serves_as(LLM(tmp_path, **SMALL | {"dtype": "auto", "max_model_len": 128}), model, 0.1)


@needs_gpu
def test_a_step_waits_for_the_card_once(tmp_path):
    save_family(tmp_path, "llama")
    model = LLM(tmp_path, **SMALL).model
    params = SamplingParams(
        max_tokens=9, top_p=0.9, repetition_penalty=1.1, logprobs=2, logit_bias={3: 1}, ignore_eos=True
    )
    model.engine.add(model.input_processor.prepare([5, 6], params))
    model.engine.step()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, 0)
        torch.cuda.set_sync_debug_mode("warn")
        caught = stack.enter_context(warnings.catch_warnings(record=True, action="always"))
        model.engine.step()
    assert len(caught) == 1
