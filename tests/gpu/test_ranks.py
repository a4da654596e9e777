"""Two ranks over gloo, with the CPU standing in for both GPUs."""

import os
import subprocess
import sys

from support.families import save_family
from support.models import ROOT

SCRIPT = """
import os, sys, pytest
from pathlib import Path
from transformers import AutoModelForCausalLM
from support.gpus import open_gpu, stand_in, weights_of
from support.families import assert_serves_as
from tsllm import LLM
from tsllm.runners import process_group
from tsllm.runners.gpu import check
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import WHOLE, Parts, Share
from tsllm.loading.backends import gpu

rank, (served, *folders) = int(os.environ["RANK"]), sys.argv[1:]
stand_in(pytest.MonkeyPatch())
gpu.Ranks = lambda size, _: process_group.Ranks(size, None)
check.STEPS = ((9, 2), (1, 1))
gpu.Ranks(2, None)
for folder in folders:
    model = GpuModel(Parts(open_gpu(), weights_of(Path(folder)), share=Share(rank, 2)))
    check.KernelCheck(model, 99).confirm()
    whole = {type(b).__name__ for residual in model.residuals for b in residual.blocks if b.share == WHOLE}
    assert whole == ({"AttentionBlock"} if folder == "olmo2" else set()), (folder, whole)

limits = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory_bytes": "1MB"}
llm = LLM(served, device="cuda", dtype="float32", tensor_parallel_size=2, allow_fallbacks=False, **limits)
if llm.model.follow:
    process_group.os._exit = lambda status: sys.exit(0)  # when rank 0 has gone
    llm.model.follow()
assert_serves_as(llm, AutoModelForCausalLM.from_pretrained(served), lengths=(19, 3))
print("they agree")
"""


def test_each_block_is_divided_and_a_follower_keeps_step(tmp_path):
    one_layer = {"num_hidden_layers": 1}
    families = {
        "llama": one_layer | {"num_key_value_heads": 1},
        "gpt_oss": one_layer | {"layer_types": ["sliding_attention"]},
        "olmo2": one_layer,
        "qwen3_5_moe_text": {},
        "lfm2": {},
    }
    for family, changes in families.items():
        save_family(tmp_path / family, family, **changes)
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [*launcher, "--nproc-per-node=2", "script.py", *families],
        cwd=tmp_path,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert "they agree" in result.stdout, "\n".join(line for line in result.stderr.splitlines() if "[rank" in line)
