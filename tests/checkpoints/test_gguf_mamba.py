"""Granite 4 and Nemotron, as llama.cpp's converter wrote them."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support.families import in_ci_unless
from support.gguf_mamba import RECORDED, SAMPLES
from support.gguf_samples import rewrite, round_model, sample_model, unpacked
from support.models import reference_logits
from support.published import IDS, assert_as_close_as_int8, bits_per_weight, build, logits
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.checkpoints.quantized.report import conversion_report
from tsllm.errors import ModelError
from tsllm.models.weights import DescribedWeights


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("gguf"))


@pytest.mark.parametrize("name", SAMPLES)
def test_in_16_bits(name, sample, tmp_path):
    expected = reference_logits(sample_model(tmp_path, name, SAMPLES), IDS)
    np.testing.assert_allclose(logits(sample(name), runner="native", kv_cache_dtype="float32"), expected, atol=2e-3)


@pytest.mark.parametrize("name", in_ci_unless(SAMPLES.keys() - {"granitemoehybrid moe", "nemotron_h moe"}, SAMPLES))
def test_four_bits_are_kept_and_an_archive_gives_the_same_logits(name, sample, tmp_path):
    round_model(model := sample_model(tmp_path / "original", name, SAMPLES), Type.Q4_0)
    path = rewrite(sample(name), tmp_path / "q.gguf", lambda tensor: None if "ssm_norm" in tensor else Type.Q4_0)
    assert_as_close_as_int8(path, model, tmp_path)
    weights = DescribedWeights(find_checkpoint(path), None)
    assert {bits_per_weight(slot) for slot in weights.slots if slot.weight.quantization} == {4.5}
    assert conversion_report(weights) is None
    np.testing.assert_array_equal(logits(build(path, tmp_path).write()), logits(path))


def test_granite_without_mamba_and_without_rope(sample, tmp_path):
    name = "granitemoehybrid plain"
    model = sample_model(tmp_path, name, {name: SAMPLES[name] | {"position_embedding_type": "nope"}})
    path = rewrite(sample(name), tmp_path / "nope.gguf", keys={"granite.rope.scaling.finetuned": False})
    np.testing.assert_allclose(logits(path, kv_cache_dtype="float32"), reference_logits(model, IDS), atol=2e-3)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granitemoehybrid", {"keys": {"granitehybrid.ssm.inner_size": 96}}, "ssm.inner_size"),
        ("nemotron_h", {"keys": {"nemotron_h.attention.scale": 0.5}}, "attention.scale"),
        ("nemotron_h", {"tensors": {"blk.0.ssm_a": None}}, "layer 0 is not one of"),
        ("nemotron_h moe", {"keys": {"nemotron_h_moe.expert_gating_func": 1}}, "expert_gating_func"),
    ],
)
def test_what_is_not_implemented_is_named(name, changes, message, sample, tmp_path):
    with pytest.raises(ModelError, match=message):
        find_checkpoint(rewrite(sample(name), tmp_path / "changed.gguf", **changes))
