"""An embedder from its settings to its vectors on the GPU runner, with the CPU standing in if there is no GPU."""

import numpy as np
import pytest

from support.embedders import save_embedder
from support.gpus import stand_in
from tsllm import LLM
from tsllm.runners.gpu import check


@pytest.mark.parametrize(
    "family",
    [
        "bert",
        *(pytest.param(each, marks=pytest.mark.large) for each in ("mpnet", "modernbert", "embedding_gemma2_text")),
    ],
)
def test_it_gives_the_vectors_of_the_cpu(family, tmp_path, monkeypatch):
    texts, limits = ["The moon pulls the sea.", "Bread"], {"max_model_len": 16, "max_num_batched_tokens": 16}
    save_embedder(tmp_path, family, num_hidden_layers=1 if family == "bert" else 2, local_attention=6, sliding_window=3)
    expected = LLM(tmp_path, device="cpu", pooling="mean").embed(texts)
    stand_in(monkeypatch)
    monkeypatch.setattr(check, "STEPS", ((9, 2), (1, 1)))
    settings = {"device": "cuda", "dtype": "float32", "allow_fallbacks": False, "kv_cache_memory_bytes": "1MB"}
    llm = LLM(tmp_path, pooling="mean", max_num_seqs=2, **limits, **settings)
    assert llm.model.plan.on_gpu
    np.testing.assert_allclose(llm.embed(texts), expected, atol=1e-4)
