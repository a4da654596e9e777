"""Two ranks over gloo, with the CPU standing in for both GPUs."""

import pytest

from support.families import save_family
from support.ranks import run_ranks

SCRIPT = """
import sys, pytest
from pathlib import Path
from transformers import AutoModelForCausalLM, modeling_utils
from support.gpus import open_gpu, stand_in, weights_of
from support.families import assert_serves_as
from support.ranks import fork_ranks
from tsllm import LLM
from tsllm.runners import process_group
from tsllm.runners.gpu import check
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import WHOLE, Parts, Shard
from tsllm.loading.backends import gpu

rank, (served, *folders) = fork_ranks(2), sys.argv[1:]
stand_in(pytest.MonkeyPatch())
gpu.Ranks = lambda size, _: process_group.Ranks(size, None)
check.STEPS = ((9, 2), (1, 1))
gpu.Ranks(2, None)
for folder in folders:
    model = GpuModel(Parts(open_gpu(), weights_of(Path(folder)), share=Shard(rank, 2)))
    check.KernelCheck(model, 99).confirm()
    whole = {type(b).__name__ for residual in model.residuals for b in residual.blocks if b.share == WHOLE}
    assert whole == ({"AttentionBlock"} if folder == "olmo2" else set()), (folder, whole)

limits = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
llm = LLM(served, device="cuda", dtype="float32", tensor_parallel_size=2, allow_fallbacks=False, **limits)
if llm.model.follow:
    llm.model.follow()
assert_serves_as(llm, AutoModelForCausalLM.from_pretrained(served), lengths=(19, 3))
print("they agree")
"""


ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {
    "llama": ONE_LAYER | {"num_key_value_heads": 1},
    "gpt_oss": ONE_LAYER | {"layer_types": ["sliding_attention"]},
    "olmo2": ONE_LAYER,
    "qwen3_5_moe_text": {},
    "lfm2": {},
    "deepseek_v3": ONE_LAYER,
    "nemotron_h moe": {"hybrid_override_pattern": "ME", "mamba_num_heads": 4, "mamba_head_dim": 16},
}


def assert_ranks_agree(folder, *families):
    """The first family is served. Of the others, each block is checked."""
    for family in families:
        save_family(folder / family, family, **FAMILIES[family])
    result = run_ranks(SCRIPT, *families, cwd=folder, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert "they agree" in result.stdout, result.stderr[-5000:]


def test_each_block_is_divided_and_a_follower_keeps_step(tmp_path):
    assert_ranks_agree(tmp_path, *FAMILIES)


@pytest.mark.large
@pytest.mark.parametrize("family", ["gpt_oss", "lfm2"])
def test_a_follower_keeps_step_with_windows_and_states(family, tmp_path):
    assert_ranks_agree(tmp_path, family)
