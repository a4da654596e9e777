"""Embedders and rerankers against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support.embedders import (
    E5,
    LONG,
    MARCO,
    MINILM,
    NATIVE,
    OPTIONS,
    QUERY,
    TEXTS,
    cosines,
    in_order,
    save_embedder,
    save_sentence_model,
)
from support.models import edit_json
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.errors import ModelError, RequestError, SettingsError
from tsllm.native.runtime import instruction_sets
from tsllm.settings import Settings


@pytest.mark.parametrize("name", [MINILM, E5])
def test_real_embedders_give_the_vectors_of_sentence_transformers(name, tmp_path):
    texts = [*TEXTS, LONG, "", "cat", "ok.", "42", "?"]  # the shortest lose most to int8
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    with LLM(name) as llm:
        assert llm.model.runner_name == "native"
        np.testing.assert_allclose(llm.embed(texts, truncate=True), expected, atol=1e-5)
    archive = Build(Recipe(name, "m", store=tmp_path, settings=Settings(quantization="int8"))).write()
    assert Archive(archive).manifest.handler == "tsllm.handlers.embedding"
    assert cosines(LLM(archive).embed(texts, truncate=True), expected).min() >= 0.999
    assert cosines(LLM(name, dtype="bfloat16").embed(texts, truncate=True), expected).min() >= 0.9999


def test_the_real_reranker_gives_the_order_of_sentence_transformers(marco):
    documents = [*TEXTS, LONG]
    for query in (QUERY, LONG[:1500], LONG):  # no part is cut, then the document, then both
        expected = CrossEncoder(MARCO, device="cpu").predict([(query, each) for each in documents])
        ranked = marco.rerank(query, documents, truncate=True)
        assert [each.index for each in ranked] == np.argsort(-expected).tolist()
        np.testing.assert_allclose(in_order(ranked), 1 / (1 + np.exp(-expected)), rtol=1e-3)
    best = marco.rerank(QUERY, TEXTS, top_n=3)
    assert [each.index for each in LLM(MARCO, quantization="int8").rerank(QUERY, TEXTS, top_n=3)] == [
        i for i, _ in best
    ]


@pytest.mark.parametrize("family", OPTIONS)
def test_each_family_embeds_on_each_of_its_runners(family, tmp_path):
    mode = "lasttoken" if family == "qwen3" else "mean"
    folder, model = save_sentence_model(tmp_path, family, mode, after=[modules.Normalize()])
    texts = [*TEXTS, LONG]
    expected, llm = model.encode(texts), LLM(folder, max_num_batched_tokens=50)
    assert llm.model.runner_name == ("native" if family in NATIVE else "padded")
    others = [
        {"runner": "reference"},
        {"runner": "packed"},
        *({"instruction_set": name} for name in instruction_sets()),
    ]
    for each in (llm, *(LLM(folder, **settings) for settings in others if family in NATIVE)):
        np.testing.assert_allclose(each.embed(texts, truncate=True), expected, atol=2e-5)


@pytest.mark.parametrize(
    "family",
    [
        "bert",
        "xlm-roberta",
        "qwen3",
        "electra",
        "distilbert",
        "mpnet",
        "modernbert",
        "nomic_bert",
        "gte",
        "gemma3_text",
    ],
)
def test_each_family_reranks_on_each_of_its_runners(family, tmp_path):
    save_embedder(tmp_path, family, scores=True)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([(QUERY, each) for each in TEXTS])
    for runner in ("native", "reference", "packed") if family in NATIVE else ("auto",):
        np.testing.assert_allclose(in_order(LLM(tmp_path, runner=runner).rerank(QUERY, TEXTS)), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "scores"),
    [
        ("bert", False),
        ("bert", True),
        ("roberta", True),
        ("qwen3", False),
        ("gte", True),
        ("distilbert", True),
        ("mpnet", False),
        *(
            pytest.param(each, False, marks=pytest.mark.large)
            for each in ("distilbert", "modernbert", "nomic_bert", "gemma3_text", "embedding_gemma2_text")
        ),
    ],
)
def test_a_quantized_archive_from_either_side_runs_on_the_other(family, scores, tmp_path):
    folder = save_embedder(tmp_path / "model", family, scores=scores)
    task = {"task": "rerank"} if scores else {"task": "embed", "pooling": "mean"}

    def result(llm):
        return np.array([in_order(llm.rerank(QUERY, TEXTS))]) if scores else llm.embed(TEXTS)

    expected = result(LLM(folder, **task))
    for built_for, run_on in (("native", "packed"), ("packed", "native")):
        settings = Settings.parse({"quantize": "int8", "runner": built_for} | task)
        archive = Build(Recipe(str(folder), built_for, store=tmp_path, settings=settings)).write()
        assert cosines(result(LLM(archive, runner=run_on)), expected).min() > 0.999


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_every_kind_of_pooling_with_prompts_and_dense_layers(family, tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    after = [modules.Dense(240, 30), modules.Dense(30, 20, bias=False, activation_function=torch.nn.GELU())]
    prompts = {"query": "Find the answer to: ", "document": "passage: "}
    options = {"after": after, "pools_prompt": family == "bert", "prompts": prompts, "default_prompt_name": "document"}
    folder, model = save_sentence_model(tmp_path, family, modes, **options)
    llm = LLM(Build(Recipe(str(folder), "m", store=tmp_path)).write(), max_num_batched_tokens=7)
    np.testing.assert_allclose(llm.embed(TEXTS), model.encode(TEXTS), atol=1e-4)
    np.testing.assert_allclose(
        llm.embed(TEXTS, prompt_name="query", dimensions=7), model.encode_query(TEXTS, truncate_dim=7), atol=1e-4
    )
    with pytest.raises(RequestError, match=r"no prompt named 'other'\. Its prompts are"):
        llm.embed("a", prompt_name="other")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_vector_is_the_same_bits_in_any_batch(quantization):
    llm = LLM(MINILM, quantization=quantization)
    together = llm.embed(TEXTS * 20)
    np.testing.assert_array_equal(together, np.concatenate([llm.embed(text) for text in TEXTS] * 20))
    llm.model.engine.scheduler.block_manager.audit([])


def test_texts_share_steps_without_padding(minilm, monkeypatch):
    runner, steps = minilm.model.engine.runner, []
    monkeypatch.setattr(runner, "run", lambda spans, run=runner.run: steps.append(spans) or run(spans))
    minilm.embed(TEXTS)
    assert [[len(span.tokens) for span in step] for step in steps] == [[len(minilm.encode(t)) + 2 for t in TEXTS]]


def test_a_decoder_reuses_the_instruction_that_its_texts_share(tmp_path):
    llm = LLM(save_sentence_model(tmp_path, "qwen3", "lasttoken")[0])
    first, second = llm.model.embedder.texts(["one", "two"], LONG[:400])
    llm._run([first, second])
    assert second.num_cached_tokens >= 64
    np.testing.assert_array_equal(second.vector(), LLM(tmp_path / "model").embed(LONG[:400] + "two")[0])


def test_old_names_and_spare_heads_are_read(tmp_path):
    save_embedder(tmp_path, "bert")
    expected, path = LLM(tmp_path, pooling="mean").embed(TEXTS), tmp_path / "model.safetensors"
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(old | {"cls.predictions.bias": torch.ones(3), "bert.embeddings.position_ids": torch.arange(9)}, path)
    edit_json(tmp_path / "config.json", architectures=["BertForMaskedLM"])
    job = Build(Recipe(str(tmp_path), "m", store=tmp_path / "store", settings=Settings(pooling="mean")))
    np.testing.assert_array_equal(LLM(job.write(), runner="native").embed(TEXTS), expected)


def test_the_length_limit_comes_from_the_files_and_can_be_raised(minilm):
    with pytest.raises(RequestError, match=r"input\.1 has 392 tokens.* 256 tokens"):
        minilm.embed(["a", LONG[: len(LONG) // 2]])
    assert LLM(MINILM, max_model_len=512).embed(LONG[: len(LONG) // 2]).shape == (1, 384)
    with pytest.raises(SettingsError, match="only 512 positions"):
        LLM(MINILM, max_model_len=513)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.LSTM", "path": "1_LSTM"}], "has a 'LSTM'"),
        ("modules.json", [{"type": "x.Pooling", "path": "../1_Pooling"}], "not a module with a type and a folder"),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.Dense", "path": "1_Pooling"}],
            "no weights for a linear layer",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "'median' is not one of"),
        ("config_sentence_transformers.json", {"default_prompt_name": "q"}, "no prompt has the default name"),
    ],
)
def test_files_that_cannot_be_followed_are_refused_at_build(file, content, message, tmp_path):
    folder, _ = save_sentence_model(tmp_path)
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(ModelError, match=message):
        Build(Recipe(str(folder), "m", store=tmp_path))


def test_each_kind_of_model_refuses_the_others_methods(minilm, marco, smol, tmp_path):
    for call in (lambda: minilm.generate("a"), lambda: marco.embed("a"), lambda: smol.rerank("a", ["b"])):
        with pytest.raises(RequestError, match="and the request is for one that"):
            call()
    save_embedder(tmp_path, "bert", scores=True, num_labels=3)
    with pytest.raises(ModelError, match="A reranker has one label"):
        LLM(tmp_path, task="rerank")
