"""A GPU is too rare to be spent on a fault in the benchmark itself."""

import json
import sys

import gpu
import pytest

from support.gpus import HAS_GPU, stand_in
from tsllm.runners.gpu import check

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 300}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
GEMMA = {"layer_types": ["full_attention"], "global_head_dim": 16, "num_global_key_value_heads": 1}
GEMMA |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 16}
SETTINGS = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64, "kv_cache_memory_bytes": "1MB"}


@pytest.mark.skipif(HAS_GPU, reason="the benchmark itself runs next")
@pytest.mark.parametrize(("part", "figures"), [("throughput", 2), ("int4", 1), ("policy", 1)])
def test_each_part_prints_its_figures_and_a_profile(part, figures, monkeypatch, capsys):
    stand_in(monkeypatch)
    monkeypatch.setattr(check, "STEPS", ((2,), (1,)))
    monkeypatch.setattr(gpu, "calm_the_collector", lambda: None)
    monkeypatch.setattr(gpu, "read_bandwidth", lambda _: 1e9)
    monkeypatch.setitem(gpu.WORKLOADS, "policy", type(gpu.WORKLOADS["policy"])(1, 1, (2, 3), (1, 1), "", 16))
    shape, sizes = TINY | (GEMMA if part == "policy" else {}), "--prompts 2 --longest 2 --stream-tokens 1"
    options = [*sizes.split(), "--shape", json.dumps(shape), "--settings", json.dumps(SETTINGS)]
    monkeypatch.setattr(sys, "argv", ["gpu.py", part, *options])
    gpu.main()
    printed = capsys.readouterr().out
    assert printed.count("FIGURE") == printed.count("kernels ran for") == figures
