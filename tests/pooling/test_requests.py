"""Requests to embed and to rerank, from their bodies to their replies."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from support.counting import lines_run
from support.embedders import QUERY, TEXTS, save_embedder
from support.replies import answer
from tsllm import LLM
from tsllm.engine import embedder
from tsllm.errors import RequestError
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.openai.embeddings import create_embeddings
from tsllm.protocols.predict.pooling import service_for
from tsllm.protocols.served import Served

ROOM = 512 - 3 - 7  # beside the special tokens and the query
CHUNKS = ["bread " * ROOM, TEXTS[0]]
BURIED = "".join(CHUNKS)  # the answer lies past the model's limit


def served(llm):
    return Served(llm.model, llm.settings, "m", "1.0", Hooks())


def post(llm, route, **body):
    return json.loads(answer(llm, service_for(served(llm)), body, route))


def score(llm, route, document, query=QUERY, **options):
    return post(llm, route, query=query, documents=[document], **options)["results"][0]["relevance_score"]


def test_a_frame_costs_the_same_however_many_texts_wait(minilm):
    few, many = (create_embeddings(served(minilm), {"input": ["a"] * count}) for count in (2, 2048))
    assert lines_run(few.drain) == lines_run(many.drain)


def test_v1_scores_a_long_document_by_its_best_chunk_and_v2_cuts_it(marco):
    first, second = (marco.rerank(QUERY, chunk)[0].relevance_score for chunk in CHUNKS)
    assert first < 0.01 < 0.99 < second
    assert score(marco, "v1/rerank", BURIED) == score(marco, "v2/rerank", BURIED, max_chunks_per_doc=2) == second
    assert post(marco, "", instances=[[QUERY, BURIED]])["predictions"] == [second]
    assert score(marco, "v2/rerank", BURIED) == score(marco, "v2/rerank", BURIED + "x " * 10**6) == first
    for options in ({"max_chunks_per_doc": 1}, {"truncate": True}, {"truncation": True}, {"max_tokens_per_doc": 4096}):
        assert score(marco, "v1/rerank", BURIED, **options) == first
    assert score(marco, "v2/rerank", BURIED, max_tokens_per_doc=2) == score(marco, "v1/rerank", "bread bread")
    for route in ("v1/rerank", "v2/rerank"):
        with pytest.raises(RequestError, match=r"documents\.0, with the query, has 5\d\d tokens"):
            score(marco, route, BURIED, truncate=False)


def test_chunks_cover_the_document_and_a_long_query_leaves_it_half(marco):
    document = " ".join(map(str, range(600)))
    (chunks,) = marco.model.embedder.chunks("why " * 600, [document], max_chunks=None)
    assert [token for chunk in chunks for token in chunk.tokens[chunk.second_text : -1]] == marco.encode(document)
    assert {(chunk.second_text, len(chunk.tokens)) for chunk in chunks[:-1]} == {(256, 512)}


def test_the_limits_of_chunks_are_named(marco, monkeypatch):
    monkeypatch.setattr(embedder, "MAX_CHUNKS", 3)
    with pytest.raises(RequestError, match=r"With documents\.1, the documents make over 3 chunks"):
        post(marco, "v1/rerank", query=QUERY, documents=[BURIED] * 3)
    monkeypatch.undo()
    with pytest.raises(RequestError, match=r"documents\.0 has over 1048576 characters"):
        score(marco, "v1/rerank", "a" * (2**20 + 1))


def test_rank_fields_choose_an_objects_texts(marco):
    document = {"id": 7, "body": TEXTS[0], "title": "Berlin"}
    expected = score(marco, "v1/rerank", f"Berlin\n{TEXTS[0]}")
    assert score(marco, "v1/rerank", document, rank_fields=["title", "author", "body"]) == expected


def test_scores_too_large_for_a_sigmoid_keep_their_order(tmp_path):
    path = save_embedder(tmp_path, "bert", scores=True) / "model.safetensors"
    order = [each.index for each in LLM(tmp_path).rerank(QUERY, TEXTS)]
    stored = load_file(path)
    save_file(stored | {"classifier.bias": stored["classifier.bias"] + 50}, path)
    ranked = LLM(tmp_path).rerank(QUERY, TEXTS)
    assert [each.index for each in ranked] == order != sorted(order)
    np.testing.assert_allclose([each.relevance_score for each in ranked], 1)


@pytest.mark.parametrize("bad", ["\ud800", "a " * 600, "a" * 70_000, 5, None, [], [10**6], ["a"]], ids=range(8))
def test_an_error_about_one_text_says_which(bad, minilm, marco):
    with pytest.raises(RequestError, match=r"input\.2\b") as caught:
        create_embeddings(served(minilm), {"input": ["a", "b", bad]})
    assert caught.value.param == "input.2"
    with pytest.raises(RequestError, match=r"input\.2\b"):
        minilm.embed(["a", "b", bad])
    with pytest.raises(RequestError, match=r"documents\.2\b"):
        marco.rerank("q", ["a", "b", bad])
