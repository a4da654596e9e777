"""Adapters under tensor parallelism: two ranks over gloo, with the CPU standing in for GPUs."""

import pytest

from support.families import save_family
from support.loras import save_lora
from support.ranks import run_ranks

SCRIPT = """
import contextlib, os, sys, pytest
import numpy as np
from tsllm import LLM, SamplingParams
from tsllm.engine.thread import EngineThread
from tsllm.errors import RequestError
from tsllm.loading import lora_store
from tsllm.runners import process_group
from support.ranks import fork_ranks
from transformers import modeling_utils

settings = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
if sys.argv[1] == "gpu":
    from support.gpus import stand_in
    from tsllm.loading.backends import gpu
    from tsllm.runners.gpu import check
    from tsllm.sampling import gpu_sampler_check

    stand_in(patch := pytest.MonkeyPatch())
    gpu.Ranks = lambda size, _: process_group.Ranks(size, None)
    check.STEPS, gpu_sampler_check.CHECKED = ((2, 1),), gpu_sampler_check.CHECKED[:1]
    settings |= {"device": "cuda", "dtype": "float32", "allow_fallbacks": False}
fork_ranks(2)
llm = LLM("base", tensor_parallel_size=2, lora_modules={"a": "a"}, **settings)
if llm.model.follow:
    prepare = lora_store.LoraStore.prepare

    def fail_for_one_name(self, name, *more):
        if name == "large":
            raise lora_store.out_of_memory("no room")
        return prepare(self, name, *more)

    lora_store.LoraStore.prepare = fail_for_one_name
    process_group.os._exit = lambda status: sys.exit(0)  # when rank 0 has gone
    llm.model.follow()
if sys.argv[1] == "gpu":
    patch.undo()

whole = LLM("base", device="cpu", lora_modules={"a": "a", "b": "b"})

def assert_right(*names):
    params = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=0)
    outputs = (each.generate([[5, 9, 70, 3]] * len(names), params, lora=names) for each in (llm, whole))
    got, expected = ([[each.logprob for each in output.logprobs] for output in own] for own in outputs)
    np.testing.assert_allclose(got, expected, atol=2e-4)

assert_right("a", None)
with contextlib.closing(EngineThread(llm.model.engine)):
    with pytest.raises(RequestError, match="no room .on rank 1.") as caught:
        llm.model.load_adapter("large", "b")
    assert caught.value.status == 507
    with pytest.raises(RequestError, match="not a PEFT adapter"):
        llm.model.load_adapter("b", "base")
    llm.model.set_threads(1)
    llm.model.unload_adapter("a")
    llm.model.load_adapter("b", "b")
assert llm.model.input_processor.loras == ("b",)
assert_right(None, "b")
print("they agree")
"""


@pytest.mark.parametrize(
    ("runner", "family"),
    [("packed", "llama"), pytest.param("packed", "phi3", marks=pytest.mark.large), ("gpu", "phi3")],
)
def test_each_rank_holds_its_share_of_an_adapter(runner, family, tmp_path):
    base = save_family(tmp_path / "base", family, num_hidden_layers=1, intermediate_size=128)
    save_lora(tmp_path / "a", base, target_modules=["o_proj", "lm_head"])
    save_lora(tmp_path / "b", base, 1, r=5)
    result = run_ranks(SCRIPT, runner, cwd=tmp_path, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert "they agree" in result.stdout, result.stderr
