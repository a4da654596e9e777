"""No request gets a cache hit from what a client with another key has sent."""

import contextvars
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.embedders import save_decoder
from support.vision_models import asking, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.engine.thread import EngineThread
from tsllm.handlers.engine_client import EngineClient
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http.body import Call
from tsllm.protocols.predict.classifier import ClassifierService
from tsllm.protocols.predict.pooling import EmbeddingService
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService
from tsllm.work import clients
from tsllm.work.cancellation import Work

TEXT = "one two three four five six seven eight " * 8
CHAT = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 1}
ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(autouse=True)
def no_client_seen(monkeypatch):
    """What a process has seen would otherwise reach later tests."""
    monkeypatch.setattr(clients, "_seen", set())


class Steps:
    """In place of an EngineThread: runs generations to their end as they are added."""

    def __init__(self, llm):
        self._engine = llm.model.engine

    def add(self, generations, await_first_token=False):
        for generation in generations:
            self._engine.add(generation)
        while not all(generation.finish_reason for generation in generations):
            self._engine.step()


def has_hit(llm, client, route, body, service_type=TextService, **settings):
    """As a handler serves a request."""
    service = service_type(Served(llm.model, replace(llm.settings, **settings), "llm", "1.0", Hooks()))
    scope = RequestScope(Steps(llm), time.monotonic(), client)
    scope.run(lambda: scope.add(service.open(Call({"body": body}, route, "application/json")).generations))
    return bool(scope.generations[0].num_cached_tokens)


@pytest.fixture(scope="module")
def llm(tiny_text):
    with LLM(tiny_text, max_model_len=400, speculative_model=tiny_text) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/chat/completions", CHAT),
        ("v1/messages", CHAT),
        ("v1/responses", {"input": TEXT, "max_output_tokens": 16}),
        ("v1/completions", {"prompt": TEXT, "max_tokens": 1}),
        ("", {"inputs": TEXT, "parameters": {"max_new_tokens": 1}}),
        ("", {"instances": [TEXT], "parameters": {"max_tokens": 1}}),
    ],
)
def test_a_prefix_is_a_hit_only_for_its_own_client(llm, route, body, request):
    alice, bob = (f"{name}{request.node.name}" for name in "ab")
    assert [has_hit(llm, client, route, body) for client in (alice, bob, alice, bob)] == [False, False, True, True]


def test_nor_does_a_classifier_share_its_policy(llm):
    body, labels = {"policy": TEXT, "content": "Hi"}, ["yes", "no"]
    assert [has_hit(llm, client, "", body, ClassifierService, labels=labels) for client in "cdc"] == [
        False,
        False,
        True,
    ]


def test_nor_does_an_embedder_that_pools_the_last_token(tmp_path):
    with LLM(save_decoder(tmp_path), task="embed", pooling="lasttoken") as llm:
        hits = [has_hit(llm, client, "v1/embeddings", {"input": TEXT}, EmbeddingService) for client in "aba"]
    assert hits == [False, False, True]


def test_no_cache_salt_leads_to_another_clients_prefix(llm):
    pairs = [("ef", ""), ("e", "f"), ("", "ef"), ("f", "ef"), ("f", "2:ef"), ("ef", "f")]
    hits = [has_hit(llm, client, "v1/chat/completions", CHAT | {"cache_salt": salt}) for client, salt in pairs * 2]
    assert hits == [False] * len(pairs) + [True] * len(pairs)


def test_a_handlers_own_calls_are_its_clients_also_from_a_thread_that_lost_the_context(tiny_text):
    with LLM(tiny_text, max_model_len=400) as llm, ThreadPoolExecutor(1) as pool:
        engine = EngineThread(llm.model.engine)
        own_llm = EngineClient(llm.model, engine)

        def generate():
            return bool(own_llm.generate(TEXT, ONE_TOKEN)[0].num_cached_tokens)

        def in_a_thread():
            return pool.submit(generate).result()

        def with_its_context():
            return pool.submit(contextvars.copy_context().run, generate).result()

        def hit(client, function):
            return RequestScope(engine, time.monotonic(), client).run(function)

        try:
            with engine.reading():
                assert [hit("a", in_a_thread), hit("a", in_a_thread)] == [False, True]
                assert [hit("b", in_a_thread), hit("a", in_a_thread)] == [False, False]
                assert [hit("a", generate), hit("b", generate), hit("a", with_its_context)] == [False, False, True]
        finally:
            engine.close()


def test_threads_without_a_context_share_nothing_across_processes_that_have_each_served_one_client(monkeypatch):
    def name_in_a_new_process(client):
        monkeypatch.setattr(clients, "_seen", set())
        return Work(client).run(lambda: contextvars.Context().run(clients.current_client))

    assert name_in_a_new_process("a") == name_in_a_new_process("a") != name_in_a_new_process("b")


def test_an_image_is_encoded_once_for_each_client(tmp_path):
    save_vision_model(tmp_path, "qwen2_vl")
    with LLM(tmp_path) as llm:
        counts = []
        for client in "abab":
            Work(client).run(lambda: llm.encode_chat([asking(noise(31, 31))]))
            counts.append(llm.model.image_encoder.num_encoded)
    assert [count - counts[0] for count in counts] == [0, 1, 1, 1]


def test_a_grammar_is_compiled_once_for_each_client(tiny_api):
    grammars = tiny_api.service.served.grammars
    a, b, again = (Work(client).run(lambda: grammars.regex("secret-[0-9]+", "regex"))._shared for client in "aba")
    assert a is again and a is not b
