"""Qwen4-Exp from llama.cpp's file, whose hash is metadata and whose table lies outside its layer."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from support.gguf_qwen4 import NAME, RECORDED, sample_model
from support.gguf_samples import rewrite, round_model, sample_tokenizer, unpacked
from support.models import random_ids, reference_logits
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import all_logits
from tsllm.errors import ModelError

IDS = [*random_ids(30), 2, *random_ids(30, 1)]  # with the token at which n-grams end


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("gguf"))(NAME)


def test_in_16_bits(sample, tmp_path):
    with LLM(sample, kv_cache_dtype="float32") as llm:
        assert llm.model.runner_name == "native"
        assert {2, sample_tokenizer().eos_token_id} <= llm.model.input_processor.defaults.eos_token_ids
        np.testing.assert_allclose(all_logits(llm, IDS), reference_logits(sample_model(tmp_path), IDS), atol=2e-3)


def test_in_4_bits_and_from_an_archive(sample, tmp_path):
    path = rewrite(sample, tmp_path / "q.gguf", Type.Q4_0)
    round_model(model := sample_model(tmp_path / "original"), Type.Q4_0)
    # The reference rounds no activations, so each token has the experts and the keys that it has in transformers.
    exact = all_logits(LLM(path, runner="reference"), IDS)
    assert np.median(np.abs(exact - reference_logits(model, IDS)).max(1)) < 0.02
    archive = Build(Recipe(str(path), "llm", store=tmp_path)).write()
    np.testing.assert_array_equal(all_logits(LLM(archive), IDS), all_logits(LLM(path), IDS))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"qwen4exp.ple.layers": [0, 1]}, "of one layer"),
        ({"qwen4exp.ple.head_offsets": None}, "head_offsets"),
        ({"qwen4exp.attention.compress_ratios": [0, 0]}, "has an indexer"),
    ],
)
def test_a_file_whose_metadata_is_not_whole_is_refused(keys, message, sample, tmp_path):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(sample, tmp_path / "changed.gguf", keys=keys))
