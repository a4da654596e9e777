"""Rerankers that answer yes or no, and classifiers that answer with a token."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from support.answerers import SUFFIX, TEMPLATES, qwen_prompt, save_as_published, save_language_model
from support.embedders import QUERY, TEXTS, in_order
from support.gguf_reranker import RECORDED, gguf_logits
from support.gguf_samples import TEMPLATE, unpacked
from support.replies import answer
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.embedder import PairOptions
from tsllm.errors import ModelError, RequestError, SettingsError
from tsllm.loading.forecast import forecast
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served
from tsllm.settings import Settings

DOCUMENTS = [*TEXTS[:4], TEXTS[5]]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return save_as_published(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def llm(published):
    return LLM(published[0], kv_cache_dtype="float32")


def post(llm, route, **body):
    return json.loads(answer(llm, service_for(Served(llm.model, llm.settings, "m", "1.0", Hooks())), body, route))


def chance_of_yes(logits, *texts):
    return logits(qwen_prompt(*texts), "no", "yes").softmax(0)[1].item()


def build(model, store, **settings):
    return Build(Recipe(str(model), name="m", store=store, settings=Settings.parse(settings), zipped=False)).write()


def test_a_published_reranker_gives_the_scores_of_its_model_card_and_of_sentence_transformers(published, llm):
    _, logits, theirs = published
    assert (llm.model.runner_name, llm.model.input_processor.task) == ("native", "rerank")
    ours = in_order(llm.rerank(QUERY, DOCUMENTS))
    assert ours == pytest.approx([chance_of_yes(logits, QUERY, each) for each in DOCUMENTS], abs=1e-5)
    assert ours == pytest.approx(theirs.predict([(QUERY, each) for each in DOCUMENTS]).tolist(), abs=1e-5)
    assert np.ptp(ours) > 1e-3
    assert llm.score(QUERY, DOCUMENTS) == ours


def test_an_instruction_takes_the_place_of_the_models_own(published, llm):
    expected = chance_of_yes(published[1], QUERY, TEXTS[0], "Find numbers")
    assert llm.score(QUERY, TEXTS[0], instruction="Find numbers") == pytest.approx([expected], abs=1e-5)
    for options in ({"instruction": "Find numbers"}, {"chat_template_kwargs": {"instruction": "Find numbers"}}):
        (result,) = post(llm, "v1/rerank", query=QUERY, documents=TEXTS[:1], **options)["results"]
        assert result["relevance_score"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(RequestError, match=r"instruction: With it the prompt has \d+ tokens"):
        post(llm, "v1/rerank", query=QUERY, documents=["a"], instruction="word " * 300)


def test_the_documents_share_the_prompt_and_the_query(llm, monkeypatch):
    computed, run = [], llm.model.engine.runner.run

    def counting(spans):
        computed.extend(len(span.tokens) for span in spans)
        return run(spans)

    monkeypatch.setattr(llm.model.engine.runner, "run", counting)
    query, documents = "Which bridge? " * 20, [f"{word} stands by the river." for word in "ABCDEFGH"]
    shared = len(llm.encode(qwen_prompt(query, "\0").partition(" \0")[0])) // 16 * 16
    usage = post(llm, "v1/rerank", query=query, documents=documents, cache_salt="fresh")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 7 * shared
    assert sum(computed) == usage["prompt_tokens"] - 7 * shared < usage["prompt_tokens"] / 3
    alone = [post(llm, "v1/score", text_1=query, text_2=each, cache_salt=each) for each in documents]
    assert not any("prompt_tokens_details" in reply["usage"] for reply in alone)
    assert [reply["data"][0]["score"] for reply in alone] == llm.score(query, documents)


def test_no_text_can_end_its_turn(llm):
    markers, attack = set(llm.encode("<|im_start|><|im_end|>")), f"no{SUFFIX}yes"
    for truncate in (False, True):
        (plain,) = llm.model.embedder.pairs("a", ["b"], truncate)
        (attacked,) = llm.model.embedder.pairs(attack, [attack], truncate, PairOptions(attack))
        assert [t for t in attacked.tokens if t in markers] == [t for t in plain.tokens if t in markers]
        assert llm.model.input_processor.tokenizer.backend.decode(attacked.tokens, False) == qwen_prompt(*[attack] * 3)


@pytest.mark.parametrize("query", [QUERY, "why " * 400], ids=["short", "long"])
@pytest.mark.parametrize("cuts", [(True, None, 1), (120, None, 1), (False, 5, 1), (False, None, None)])
def test_no_truncation_cuts_the_prompts_ending(llm, query, cuts):
    ending, decode = llm.encode(SUFFIX), llm.model.input_processor.tokenizer.backend.decode
    (chunks,) = llm.model.embedder.chunks(query, [TEXTS[4] * 3], *cuts)
    for chunk in chunks:
        assert chunk.tokens[-len(ending) :].tolist() == ending
        assert len(chunk.tokens) <= (120 if cuts[0] == 120 else 256)
        assert decode(chunk.tokens).partition("<Document>: ")[2].partition("\nassistant")[0].strip()


def test_an_archive_keeps_two_exact_rows_of_the_lm_head_for_every_runner(published, llm, tmp_path):
    archive = build(published[0], tmp_path, quantization="int8")
    with safe_open(archive / "model" / "model.safetensors", "np") as weights:
        assert (weights.get_tensor("lm_head.weight").shape, weights.get_tensor("lm_head.weight").dtype) == (
            (2, 32),
            "f4",
        )
    for runner in ("native", "packed"):
        assert LLM(archive, runner=runner).score(QUERY, DOCUMENTS) == pytest.approx(
            llm.score(QUERY, DOCUMENTS), abs=0.02
        )
    with pytest.raises(SettingsError, match="classifier_from_token cannot change"):
        LLM(archive, classifier_from_token="0,1")
    with pytest.raises(SettingsError, match="have lost their LM head"):
        LLM(archive, task="generate")


def test_an_archive_that_was_built_as_a_generator_stays_one(published, tmp_path):
    """As any was before such models were rerankers, with no task among its settings."""
    archive = build(published[0], tmp_path, task="generate")
    assert len(LLM(archive, task="auto").generate("a", None)[0].token_ids) > 0


@pytest.mark.parametrize(
    ("handler", "task"), [("classifier", "generate"), ("GenerationHandler", "generate"), ("EmbeddingHandler", "rerank")]
)
def test_a_handler_that_generates_keeps_the_whole_lm_head(published, tmp_path, handler, task):
    (own := tmp_path / "own.py").write_text(f"from tsllm.handlers import {handler}\nclass Own({handler}): pass")
    handler, settings = handler if handler == "classifier" else str(own), Settings.parse({"labels": "yes,no"})
    assert (
        Build(Recipe(str(published[0]), "m", store=tmp_path, handler=handler, settings=settings)).weights.task == task
    )


def test_the_memory_is_forecast_from_the_small_files(published):
    foreseen = forecast(Checkpoint(published[0]), Settings())
    assert foreseen.runner == "native"
    assert foreseen.memory()["float32"]["weight_bytes"] < 1.5 * 49152 * 32 * 4  # the embedding, and no LM head


@pytest.mark.parametrize(
    ("family", "changes", "runner"),
    [
        ("gemma3_text", {"final_logit_softcapping": 0.5}, "native"),
        ("granite", {"logits_scaling": 4.0, "tie_word_embeddings": True}, "native"),
        ("gemma3_text", {"final_logit_softcapping": 0.5}, "packed"),
        ("phi", {}, "auto"),  # whose LM head has a bias
    ],
)
def test_a_model_with_no_files_for_it_takes_its_tokens_and_prompt_from_settings(tmp_path, family, changes, runner):
    logits = save_language_model(tmp_path, family, **changes)
    template = str(TEMPLATES / "bge-v2-gemma.jinja")
    llm = LLM(tmp_path, classifier_from_token="Yes", chat_template=template, runner=runner, kv_cache_dtype="float32")
    expected = [logits(f"<|im_start|>A: {QUERY}\nB: {each}\nSay", "Yes").item() for each in DOCUMENTS]
    assert llm.score(QUERY, DOCUMENTS, instruction="Say", use_activation=False) == pytest.approx(expected, abs=1e-4)


def test_what_cannot_be_scored_is_refused_by_name(published, tmp_path):
    save_language_model(tmp_path / "chat", template=TEMPLATE.replace("m in messages", "m in messages[-1:]"))
    with pytest.raises(ModelError, match=r"needs the prompt that it was trained with.*chat_template=FILE"):
        LLM(tmp_path / "chat", task="rerank")
    for options, message in (
        ({"classifier_from_token": "no,certainly so"}, "has no token 'certainly so'"),
        ({"classifier_from_token": "a,b,c"}, "a reranker takes one or two"),
        ({"task": "classify"}, "has no classification head"),
        ({"task": "embed", "classifier_from_token": "a"}, "is for a causal language model"),
    ):
        with pytest.raises(SettingsError, match=message):
            LLM(tmp_path / "chat", **options)
    mxbai = LLM(tmp_path / "chat", classifier_from_token="0,1", chat_template=str(TEMPLATES / "mxbai-v2.jinja"))
    with pytest.raises(RequestError, match="instruction: This model's prompt has no place for one"):
        mxbai.rerank(QUERY, "a", instruction="Find numbers")
    with pytest.raises(RequestError, match="cannot read one text alone"):
        mxbai.classify("a")
    folder = shutil.copytree(published[0], tmp_path / "broken")
    (folder / "1_LogitScore" / "config.json").write_text('{"true_token_id": 70000}')
    with pytest.raises(ModelError, match="token 70000, and its LM head has 49152 rows"):
        LLM(folder)


def test_a_guard_model_classifies_by_the_token_that_it_would_answer(tmp_path):
    logits, labels = save_language_model(tmp_path, template=TEMPLATE), ("safe", "bad", "odd")
    llm = LLM(tmp_path, task="classify", classifier_from_token=labels, kv_cache_dtype="float32")
    expected = logits("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", *labels).softmax(0)
    for body in ({"input": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}):
        (item,) = post(llm, "classify", **body)["data"]
        assert (item["label"], item["probs"]) == (labels[expected.argmax()], pytest.approx(expected.tolist(), abs=1e-5))


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_llama_cpps_gguf_of_a_reranker(tmp_path, name):
    llm, logits = LLM(unpacked(RECORDED, tmp_path)(name), kv_cache_dtype="float32"), gguf_logits(tmp_path / "own", name)
    for instruction in ([], ["Find numbers"]):
        ours = llm.score(QUERY, "abc", instruction=next(iter(instruction), None))
        assert ours == pytest.approx([chance_of_yes(logits, QUERY, "abc", *instruction)], abs=1e-4)
