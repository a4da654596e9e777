"""An embedder from its settings to its vectors on the GPU runner, with the CPU standing in if there is no GPU."""

import numpy as np

from support.embedders import save_embedder
from support.gpus import stand_in
from tsllm import LLM
from tsllm.runners.gpu import check


def test_it_gives_the_vectors_of_the_cpu(tmp_path, monkeypatch):
    texts, limits = ["The moon pulls the sea.", "Bread"], {"max_model_len": 16, "max_num_batched_tokens": 16}
    expected = LLM(save_embedder(tmp_path, "bert", num_hidden_layers=1), device="cpu", pooling="mean").embed(texts)
    stand_in(monkeypatch)
    monkeypatch.setattr(check, "STEPS", ((9, 2), (1, 1)))
    settings = {"device": "cuda", "dtype": "float32", "allow_fallbacks": False, "kv_cache_memory_bytes": "1MB"}
    llm = LLM(tmp_path, pooling="mean", max_num_seqs=2, **limits, **settings)
    assert llm.model.plan.on_gpu
    np.testing.assert_allclose(llm.embed(texts), expected, atol=1e-4)
