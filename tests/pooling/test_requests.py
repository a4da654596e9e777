"""Requests to embed and to rerank, from their bodies to their replies."""

from support.counting import lines_run
from tsllm.protocols.embeddings import create_embeddings
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served


def served(llm):
    return Served(llm.model, llm.settings, "m", "1.0", Hooks())


def test_a_frame_costs_the_same_however_many_texts_wait(minilm):
    few, many = (create_embeddings(served(minilm), {"input": ["a"] * count}) for count in (2, 2048))
    assert lines_run(few.drain) == lines_run(many.drain)
