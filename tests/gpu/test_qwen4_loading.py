"""Qwen4 through the whole load: the check in sixteen bits, graphs, and two ranks that divide its table of n-grams."""

import pytest

from support.families import assert_serves_as, save_family
from support.gpus import open_gpu, stand_in, weights_of
from support.ranks import run_ranks
from tsllm import LLM
from tsllm.runners.gpu import check
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts

pytestmark = pytest.mark.large

FAMILY = "qwen4_exp_text"
SCRIPT = """
import pytest
from transformers import AutoModelForCausalLM
from support.families import assert_serves_as
from support.gpus import stand_in
from support.ranks import fork_ranks
from tsllm import LLM
from tsllm.loading.backends import gpu
from tsllm.runners import process_group
from tsllm.runners.gpu import check

fork_ranks(2)
stand_in(pytest.MonkeyPatch())
gpu.Ranks = lambda size, _: process_group.Ranks(size, None)
check.STEPS = ((9, 2), (1, 1))
limits = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
llm = LLM(".", device="cuda", dtype="float32", tensor_parallel_size=2, allow_fallbacks=False, **limits)
if llm.model.follow:
    llm.model.follow()
assert_serves_as(llm, AutoModelForCausalLM.from_pretrained("."), lengths=(23,))
print("they agree")
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_right_kernels_pass_the_whole_check(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "STEPS", ((27, 3), (1, 1)))
    save_family(tmp_path, FAMILY, num_key_value_heads=1)
    check.KernelCheck(GpuModel(Parts(open_gpu(dtype), weights_of(tmp_path))), 99).confirm()


def test_the_choice_is_right_among_more_groups_than_a_tile_holds(tmp_path):
    save_family(tmp_path, FAMILY, indexer_compress_ratio=2, indexer_n_heads=2, indexer_budget=2048)
    parts = dict(check.KernelCheck(GpuModel(Parts(open_gpu("bfloat16"), weights_of(tmp_path))), 9000).parts())
    assert [*parts["choice"](), *parts["long attention"]()] == []


def test_it_serves_as_transformers_does(tmp_path, monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr(check, "STEPS", ((9, 2), (1, 1)))
    model = save_family(tmp_path, FAMILY, num_key_value_heads=1)
    limits = {"max_model_len": 48, "max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
    llm = LLM(tmp_path, device="cuda", dtype="float32", allow_fallbacks=False, speculation="ngram", **limits)
    assert_serves_as(llm, model, lengths=(37,))


def test_two_ranks_agree_with_transformers(tmp_path):
    save_family(tmp_path, FAMILY)
    result = run_ranks(SCRIPT, cwd=tmp_path, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert "they agree" in result.stdout, result.stderr[-5000:]
