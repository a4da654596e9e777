"""Models with a sequence classification head, on vLLM's /classify and /v1/score."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from support.embedders import LONG, QUERY, TEXTS, in_order, save_embedder
from support.replies import answer
from tsllm import LLM
from tsllm.checkpoints.labels import label_names
from tsllm.errors import ModelError, RequestError
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served

LABELS = {0: "news", 1: "spam", 2: "chat"}
PAIR = {"text": QUERY, "text_pair": TEXTS[0]}


def save_classifier(folder, family, labels=LABELS, **changes):
    return save_embedder(folder, family, scores=True, num_labels=len(labels), id2label=labels, **changes)


def post(llm, route, **body):
    return json.loads(answer(llm, service_for(Served(llm.model, llm.settings, "m", "1.0", Hooks())), body, route))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"), "bert")


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, kv_cache_dtype="float32")


@pytest.mark.parametrize(
    ("family", "labels", "problem", "runner"),
    [
        ("bert", LABELS, None, "native"),
        ("roberta", LABELS, "multi_label_classification", "native"),
        ("qwen3", LABELS, "single_label_classification", "native"),
        ("qwen3", {0: "quality"}, "regression", "native"),
        ("electra", LABELS, "regression", "padded"),
        ("electra", {0: "toxic"}, None, "padded"),
    ],
)
def test_texts_and_pairs_get_the_scores_of_transformers_pipeline(tmp_path, family, labels, problem, runner):
    llm = LLM(save_classifier(tmp_path, family, labels, problem_type=problem), kv_cache_dtype="float32")
    assert llm.model.runner_name == runner
    theirs, items = pipeline("text-classification", str(tmp_path), top_k=None, device="cpu"), [*TEXTS, PAIR]
    for ours, expected in zip(llm.classify(items), theirs(items), strict=True):
        assert ours.label == expected[0]["label"]
        assert list(ours.probabilities) == list(labels.values())
        assert ours.probabilities == pytest.approx({each["label"]: each["score"] for each in expected}, abs=2e-5)


def test_classify_takes_and_gives_what_vllms_does(llm, folder):
    expected, ids = llm.classify(TEXTS[:2]), [llm.encode(text, add_special_tokens=True) for text in TEXTS[:2]]
    reply, count = post(llm, "classify", model="m", input=TEXTS[:2], user="u"), sum(map(len, ids))
    assert reply.pop("id").startswith("classify-") and isinstance(reply.pop("created"), int)
    assert reply == {
        "object": "list",
        "model": "m",
        "data": [
            {"index": index, "label": each.label, "probs": list(each.probabilities.values()), "num_classes": 3}
            for index, each in enumerate(expected)
        ],
        "usage": {"prompt_tokens": count, "total_tokens": count, "completion_tokens": 0},
    }
    assert post(llm, "v1/classify", input=ids)["data"] == reply["data"]
    for body in ({"input": ids[0]}, {"input": f"[CLS] {TEXTS[0]} [SEP]", "add_special_tokens": False}):
        assert post(llm, "classify", **body)["data"] == post(llm, "", input=TEXTS[0])["data"] == reply["data"][:1]
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor(ids[:1])).logits[0].tolist()
    assert post(llm, "classify", input=TEXTS[0], use_activation=False)["data"][0]["probs"] == pytest.approx(
        logits, abs=1e-4
    )


def test_the_batch_formats(llm):
    expected = llm.classify([TEXTS[0], PAIR])
    objects = [each._asdict() for each in expected]
    assert post(llm, "", instances=[TEXTS[0], [QUERY, TEXTS[0]]])["predictions"] == objects
    assert post(llm, "", instances=[{"text": TEXTS[0]}, PAIR])["predictions"] == objects
    assert post(llm, "", inputs=PAIR) == objects[1:]
    (tensor,) = post(llm, "", inputs=[{"name": "text", "datatype": "BYTES", "data": TEXTS[:1] * 2}])["outputs"]
    assert tensor == {"name": "probs", "shape": [2, 3], "datatype": "FP32", "data": [*expected[0][1].values()] * 2}


def test_a_conversation_goes_through_the_template_and_keeps_its_end(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}{{ 'go' if add_generation_prompt }}"
    llm = LLM(save_classifier(tmp_path, "qwen3"), chat_template=template)
    messages, ids = [{"role": "user", "content": TEXTS[0]}], llm.encode(f"user: {TEXTS[0]}")
    assert post(llm, "classify", messages=messages)["data"] == post(llm, "classify", input=ids)["data"]
    cut = post(llm, "classify", messages=messages, truncate_prompt_tokens=5)
    assert cut["data"] == post(llm, "classify", input=ids[-5:])["data"]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("classify", {}, "input is required"),
        ("classify", {"input": []}, "input has 0 items"),
        ("classify", {"input": ["a", LONG]}, r"input\.1 has \d+ tokens"),
        ("classify", {"input": ["a", 3]}, r"input\.1 is 3, not a text"),
        ("classify", {"input": [[10**6]]}, r"input\.0"),
        ("classify", {"input": [[1, "a"]]}, r"input\.0"),
        ("classify", {"input": {"text": "a", "text_pair": 3}}, r"input\.0\.text_pair is 3, not a text"),
        ("classify", {"input": [{"text": "a", "title": "b"}]}, "may have only text and text_pair"),
        ("classify", {"input": "a", "truncate": True, "truncation_side": "left"}, "'truncation_side' is not supported"),
        ("classify", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ("v1/score", {"text_1": "a", "text_2": "b"}, "needs a model with one label, and this one has 3"),
        ("v1/rerank", {"query": "a", "documents": ["b"]}, "This model classifies texts"),
    ],
)
def test_a_bad_request_is_told_why(llm, route, body, message):
    with pytest.raises(RequestError, match=message) as refusal:
        post(llm, route, **body)
    assert refusal.value.status == 400


def test_a_long_text_is_cut_only_on_request(llm, folder):
    ids = AutoTokenizer.from_pretrained(folder)(LONG, truncation=True).input_ids
    assert llm.classify(LONG, truncate=True) == llm.classify(ids)


def test_a_cross_encoder_with_several_labels_is_a_classifier(folder, tmp_path):
    theirs = CrossEncoder(str(folder), device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    (ours,) = LLM(tmp_path, kv_cache_dtype="float32").classify(PAIR, use_activation=False)
    assert list(ours.probabilities.values()) == pytest.approx(theirs.predict((QUERY, TEXTS[0])).tolist(), abs=1e-4)
    with pytest.raises(ModelError, match="A reranker has one label, and this model has 3"):
        LLM(tmp_path, task="rerank")


def test_every_label_has_a_name_of_its_own():
    assert label_names({"id2label": {"0": "a", "1": "a", "5": "b"}}, 3) == ("a", "a_1", "LABEL_2")


def test_a_rerankers_scores_under_each_of_vllms_names(marco):
    expected = in_order(marco.rerank(QUERY, TEXTS[:2]))
    data = [{"index": index, "object": "score", "score": each} for index, each in enumerate(expected)]
    for first, second in (("text_1", "text_2"), ("data_1", "data_2"), ("queries", "documents"), ("queries", "items")):
        assert post(marco, "v1/score", **{first: QUERY, second: TEXTS[:2]})["data"] == data
    assert marco.score([QUERY, "bread"], TEXTS[:2]) == [expected[0], *marco.score("bread", TEXTS[1])]
    (raw,) = post(marco, "v1/rerank", query=QUERY, documents=TEXTS[:1], use_activation=False)["results"]
    assert [raw["relevance_score"]] == marco.score(QUERY, TEXTS[0], use_activation=False) > [1]
    cut = post(marco, "score", queries=QUERY, documents=TEXTS[0], max_tokens_per_query=2, max_tokens_per_doc=3)
    assert [cut["data"][0]["score"]] == marco.score("How many", "Berlin has a")
    for body, message in (
        ({"text_1": ["a", "b"], "text_2": ["c"]}, "text_1 has 2 texts, and must have one, or as many as text_2"),
        ({"text_1": "a", "documents": "b"}, "This one has documents, text_1"),
        ({"text_1": "a", "text_2": ["b", {}]}, r"text_2\.1 is \{\}, not a text"),
        ({"text_1": ["a", "b"], "text_2": ["c", LONG]}, r"text_2\.1, with the query, has \d+ tokens"),
        ({"text_1": "a", "text_2": "b", "instruction": "c"}, "has no place for one"),
    ):
        with pytest.raises(RequestError, match=message):
            post(marco, "v1/score", **body)


def test_an_embedders_score_is_the_cosine(minilm):
    query, *documents = minilm.embed([QUERY, *TEXTS[:2]])
    reply = post(minilm, "v1/score", text_1=QUERY, text_2=TEXTS[:2])
    assert [each["score"] for each in reply["data"]] == pytest.approx(np.array(documents) @ query, abs=1e-6)
    assert minilm.score(TEXTS[:2], TEXTS[:2]) == pytest.approx([1, 1], abs=1e-6)
    with pytest.raises(RequestError, match="for one that classifies texts"):
        minilm.classify("a")
