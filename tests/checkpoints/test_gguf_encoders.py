"""Encoders in the files that llama.cpp's converter wrote, against the models that it read."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, PoolingType, dequantize, quantize
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.embedders import in_order
from support.gguf_encoders import RECORDED, SAMPLES, save_sample
from support.gguf_samples import rewrite, unpacked
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError, SettingsError

TEXTS = ["The thing in the Cafe\u0301, [SEP] (and more)!", "a", "nothing " * 9]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("samples"))


@pytest.mark.parametrize("name", [name for name in SAMPLES if "reranker" not in name])
def test_an_embedder_in_16_bits_and_as_an_archive_of_8(name, sample, tmp_path):
    model = SentenceTransformer(str(save_sample(tmp_path / "model", name)), device="cpu")
    llm = LLM(sample(name), runner="native", dtype="float32")
    np.testing.assert_allclose(llm.embed(TEXTS), model.encode(TEXTS), atol=1e-3)

    kind = GGMLQuantizationType.Q8_0
    for matrix in (each.data for each in model.parameters() if each.ndim > 1):
        matrix.copy_(torch.from_numpy(dequantize(quantize(matrix.numpy(), kind), kind)))
    archive = Build(Recipe(str(rewrite(sample(name), tmp_path / "Q8_0.gguf", kind)), "m", store=tmp_path)).write()
    np.testing.assert_allclose(LLM(archive, runner="reference").embed(TEXTS), model.encode(TEXTS), atol=1e-3)


@pytest.mark.parametrize("pooling", [None, int(PoolingType.RANK)])
def test_a_reranker(pooling, sample, tmp_path):
    model = CrossEncoder(str(save_sample(tmp_path, "modernbert reranker")), device="cpu")
    path = rewrite(sample("modernbert reranker"), tmp_path / "m.gguf", keys={"modern-bert.pooling_type": pooling})
    scores = in_order(LLM(path, runner="native", dtype="float32").rerank("the query", TEXTS))
    np.testing.assert_allclose(scores, model.predict([("the query", text) for text in TEXTS]), atol=1e-3)


def test_a_file_that_does_not_say_how_to_pool(sample, tmp_path):
    with pytest.raises(SettingsError, match="pooling=MODE"):
        LLM(rewrite(sample("bert"), tmp_path / "bert.gguf", keys={"bert.pooling_type": None}))
    with pytest.raises(ModelError, match="dense_2 to follow its pooling"):
        LLM(rewrite(sample("gemma3_text"), tmp_path / "gemma.gguf", keys={"gemma-embedding.pooling_type": None}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"nomic-bert.attention.causal": True}}, "attention.causal"),
        ({"keys": {"nomic-bert.moe_every_n_layers": 2}}, "moe_every_n_layers"),
        ({"keys": {"nomic-bert.rope.dimension_count": 8}}, "dimension_count"),
        ({"tensors": {"cls.output.weight": (np.ones(32, np.float32), None)}}, "BERT reranker or classifier"),
    ],
)
def test_what_is_refused(changes, message, sample, tmp_path):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(sample("nomic_bert"), tmp_path / "m.gguf", **changes))
