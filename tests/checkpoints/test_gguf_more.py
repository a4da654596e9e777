"""GGUF files of further families, as llama.cpp's converter wrote them."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support.gguf_more import RECORDED, SAMPLES
from support.gguf_samples import rewrite, round_model, sample_model, unpacked
from support.models import reference_logits
from support.published import IDS, assert_as_close_as_int8, bits_per_weight, logits
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.checkpoints.quantized.report import conversion_report
from tsllm.models.weights import DescribedWeights


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("gguf"))


@pytest.mark.parametrize("name", SAMPLES)
def test_each_family_in_16_bits_and_in_4(name, sample, tmp_path):
    model = sample_model(tmp_path / "original", name, SAMPLES)
    got = logits(sample(name), runner="native", kv_cache_dtype="float32")
    np.testing.assert_allclose(got, reference_logits(model, IDS), atol=2e-3)
    round_model(model, Type.Q4_0)
    path = rewrite(sample(name), tmp_path / "q.gguf", Type.Q4_0)
    assert_as_close_as_int8(path, model, tmp_path)
    weights = DescribedWeights(find_checkpoint(path), None)
    sizes = {slot.names[0]: bits_per_weight(slot) for slot in weights.slots if slot.weight.quantization}
    assert {size for name, size in sizes.items() if "shared_expert_gate" not in name} == {4.5}
    assert conversion_report(weights) is None


def test_the_parts_of_a_fused_qwen3_next_projection_keep_their_own_types(sample, tmp_path):
    path = rewrite(sample("qwen3_next"), tmp_path / "q.gguf", lambda name: Type.Q8_0 if "qkv" in name else Type.Q4_0)
    assert conversion_report(DescribedWeights(find_checkpoint(path), None)) is None


def test_the_first_qwen3_next_files_have_that_projection_whole(sample, tmp_path):
    model = sample_model(tmp_path / "original", "qwen3_next", SAMPLES)
    fused = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy().astype(np.float16)
    tensors = {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None, "blk.0.ssm_in.weight": (fused, None)}
    path = rewrite(sample("qwen3_next"), tmp_path / "first.gguf", tensors=tensors)
    assert "blk.0.ssm_in.weight" in {tensor.name for tensor in gguf.GGUFReader(path).tensors}
    np.testing.assert_array_equal(logits(path), logits(sample("qwen3_next")))
