"""`dtype: auto` on a CPU."""

from pathlib import Path

import pytest
import torch

from support.models import random_ids, save_tiny
from tsllm import LLM
from tsllm.bench.quality import all_logits
from tsllm.native.runtime import instruction_sets

IDS = random_ids(20)


def logits(folder, **settings):
    with LLM(folder, **settings) as llm:
        return all_logits(llm, IDS).tolist()


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
@pytest.mark.parametrize("name", instruction_sets())
def test_a_bfloat16_checkpoint_is_followed_where_the_kernels_have_its_products(name, tmp_path):
    save_tiny(tmp_path, dtype=torch.bfloat16)
    has_products = name == "amx" or (name == "avx512_vnni" and "avx512_bf16" in Path("/proc/cpuinfo").read_text())
    by_dtype = {dtype: logits(tmp_path, instruction_set=name, dtype=dtype) for dtype in ("bfloat16", "float32")}
    assert by_dtype["bfloat16"] != by_dtype["float32"]
    assert logits(tmp_path, instruction_set=name) == by_dtype["bfloat16" if has_products else "float32"]


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_other_checkpoints_are_never_rounded(stored, tmp_path):
    save_tiny(tmp_path, dtype=stored)
    assert logits(tmp_path) == logits(tmp_path, dtype="float32")


def test_the_reference_stays_in_float32(tmp_path):
    save_tiny(tmp_path, dtype=torch.bfloat16)
    assert logits(tmp_path, runner="reference") == logits(tmp_path, runner="reference", dtype="float32")
