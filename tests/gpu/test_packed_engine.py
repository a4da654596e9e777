"""transformers' modules on a GPU. Without a GPU the CPU stands in, and a replay repeats the recorded calls."""

import contextlib
import logging
import warnings
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from support.families import assert_serves_as, save_family
from support.faults import plant
from support.gpus import HAS_GPU, StandInGpu
from tsllm import LLM, SamplingParams
from tsllm.loading import loader
from tsllm.loading.backends import hf
from tsllm.platform.devices import Gpu
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.inputs import StepShape
from tsllm.runners.gpu.kernels import attention
from tsllm.runners.hf.modeling.decoder import Placement
from tsllm.runners.hf.packed import gpu_runner
from tsllm.runners.hf.packed.gpu_runner import GpuPackedRunner
from tsllm.utils.fallbacks import FallbackError

SMALL = {"device": "cuda", "dtype": "float32", "gpu_memory_utilization": 0.1, "max_model_len": 64}
SMALL |= {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_cache_memory_bytes": "1MB"}
SMALL |= {"runner": "packed", "allow_fallbacks": False}
FALLING = SMALL | {"allow_fallbacks": True}
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def found_gpu(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tsllm")
    if device.type == "cuda":
        return
    placement = hf._placement
    monkeypatch.setattr(loader, "find_gpu", lambda *_: Gpu(0, "stand-in", 16 << 30, 16 << 30, True))
    monkeypatch.setattr(hf, "_placement", lambda *given: replace(placement(*given), device=device))
    monkeypatch.setattr(Placement, "is_native", False)
    monkeypatch.setattr(Placement, "is_gpu", True)
    monkeypatch.setattr(gpu_runner, "GpuDevice", StandInGpu)
    for name in (
        "set_per_process_memory_fraction",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"sliding_window": 8, "num_key_value_heads": 1}),
        ("deepseek_v3", ONE_LAYER | {"num_attention_heads": 1}),  # keys of 24 and values of 12
    ],
    ids=["gemma2", "deepseek_v3"],
)
def test_padded_decoding_from_fixed_buffers(family, changes, tmp_path, caplog):
    model = save_family(tmp_path, family, **changes)
    with LLM(tmp_path, **SMALL) as llm:
        graphs = llm.model.engine.runner.graphs
        assert [shape.tokens for shape in graphs] == [4, 2, 1]
        largest = graphs[StepShape(4, False)] = Mock(wraps=graphs[StepShape(4, False)])
        assert_serves_as(llm, model, lengths=(30, 14, 3))  # three rows and one of padding
        assert largest.called

        largest.reset_mock()
        (spans,) = DummyBatch([1] * 3, 200, adapters=1).steps([(1, 1, 1)])
        llm.model.engine.runner.run(spans)
        assert not largest.called  # it would skip the adapter's hooks
    assert "Triton attention, CUDA graphs" in caplog.text
    assert "other memory 1.5 GiB, peak activations" in caplog.text
    assert "Falling back" not in caplog.text


def test_graphs_that_replay_wrongly_are_dropped(tmp_path, monkeypatch, caplog):
    model = save_family(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=1)
    monkeypatch.setattr(GpuDevice if HAS_GPU else StandInGpu, "record", lambda *_: lambda: None)
    assert_serves_as(LLM(tmp_path, **FALLING), model, lengths=(3,))
    assert "Falling back to steps without graphs" in caplog.text


def test_a_kernel_that_differs_is_dropped(tmp_path, monkeypatch, caplog):
    model = save_family(tmp_path, "mixtral")
    monkeypatch.setattr(gpu_runner, "attend", lambda gpu, queries, *_: queries)
    assert_serves_as(LLM(tmp_path, **FALLING), model, lengths=(30, 3))
    assert "Falling back from Triton attention" in caplog.text


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("seen[None, :] > (position + token - window)", "seen[None, :] >= (position + token - window)"),
        ("visible &= seen[None, :] > (position + token - window)[:, None]", "pass"),
        ("fade = tl.exp2(top - tl.max(top, 0))", "fade = tl.where(used, 1.0, 0.0)"),
        ("tl.where(tl.load(tile + 5) == 0, 1.0, 0.0)", "1.0"),
    ],
    ids=["a window a key too wide", "no window within a tile", "splits are not rescaled", "each split counts the sink"],
)
def test_a_fault_that_only_long_sequences_show_is_caught(right, wrong, tmp_path, monkeypatch):
    save_family(tmp_path, "gpt_oss", **ONE_LAYER, sliding_window=200, layer_types=["sliding_attention"])
    plant(monkeypatch, tmp_path, attention, right, wrong)
    with pytest.raises(FallbackError, match=r"Falling back from Triton attention.* its attention kernel differs"):
        LLM(tmp_path, **SMALL | {"dtype": "bfloat16", "max_model_len": 300})


def test_one_wrong_row_of_the_largest_graph_is_caught(tmp_path, monkeypatch):
    save_family(tmp_path, "llama", **ONE_LAYER)
    record = GpuPackedRunner.record

    def spoiled(self, shape):
        replay = record(self, shape)
        return torch.inference_mode()(lambda: (replay(), self.output[7].mul_(1.03)))

    monkeypatch.setattr(GpuPackedRunner, "record", spoiled)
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


def test_steps_of_over_512_sequences_have_no_graph(tmp_path):
    save_family(tmp_path, "llama", **ONE_LAYER)
    llm = LLM(tmp_path, **SMALL | {"max_num_seqs": 600, "max_num_batched_tokens": 600, "enforce_eager": True})
    sizes = [shape.tokens for shape in reversed(llm.model.engine.runner.shapes)]
    assert (sizes[:5], sizes[-1]) == ([1, 2, 4, 8, 16], 512)


@needs_gpu
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_families_in_the_gpus_own_dtype(family, tmp_path):
    model = save_family(tmp_path, family)
    assert_serves_as(LLM(tmp_path, **SMALL | {"dtype": "auto", "max_model_len": 128}), model, 0.1)


@needs_gpu
def test_a_step_waits_for_the_gpu_once(tmp_path):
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
