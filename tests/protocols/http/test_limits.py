"""What a request may cost: each is served cheaply, or refused by its limit."""

import json
import tracemalloc

import pytest

from tsllm.errors import RequestError
from tsllm.protocols.http import limits, reply
from tsllm.protocols.http.body import Call

ECHO = {"prompt": list(range(10, 210)), "echo": True, "logprobs": 20, "max_tokens": 0}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def refusal(api, route, body):
    """The error, and the most memory that it took."""
    data = json.dumps(body, separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError) as caught:
            api.service.open(Call({"body": data}, route, "application/json"))
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_for_all_its_choices(tiny_api, monkeypatch, stream):
    body = ECHO | {"max_tokens": 2, "temperature": 0, "logprobs": 3}
    (alone,) = tiny_api.complete(**body)["choices"]
    runner, rows = tiny_api.llm.model.engine.runner, []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda spans: rows.extend(span.num_logits for span in spans) or run(spans))
    result = tiny_api.complete(**body, n=8, stream=stream)
    assert sum(rows) == 199 + 8 * 2
    for index in range(8):
        parts = [c for event in (result if stream else [result]) for c in event["choices"] if c["index"] == index]
        assert "".join(part["text"] for part in parts) == alone["text"]
        for key, expected in alone["logprobs"].items():
            assert [item for part in parts for item in part["logprobs"][key]] == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_written_a_part_at_a_time(tiny_api, stream):
    opened = tiny_api.service.open(Call({"body": ECHO | {"n": 128, "stream": stream}}, "v1/completions"))
    engine, parts = tiny_api.llm.model.engine, []
    for generation in opened.generations:
        engine.add(generation)
    while engine.busy:
        engine.step()
    while not opened.done:
        parts.append(opened.drain())
    assert len(parts) > 5 and max(map(len, parts)) < 3 << 20
    assert b"".join(parts).count(b'"top_logprobs"') == 128


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("v1/chat/completions", lambda: CHAT | {"metadata": {"a": [{}] * 2_000_000}}, "65536 arrays and objects"),
        ("v1/chat/completions", lambda: CHAT | {"metadata": {"a": ["ab"] * 1_000_000}}, "262144 strings"),
        ("v1/chat/completions", lambda: CHAT | dict.fromkeys(map(str, range(20_000)), 1), "20001 keys"),
        ("v1/chat/completions", lambda: CHAT | {"stop": [0] * 500_000}, "stop.0"),
        ("v1/responses", lambda: {"input": [{"content": [0] * 500_000}]}, "input.0.content.0"),
        ("v1/messages", lambda: CHAT | {"system": [0] * 500_000}, "system.0"),
        ("v1/completions", lambda: {"prompt": " " * 2_000_000}, "2000000 bytes"),
        ("v1/tokenize", lambda: {"prompt": "1" * 400_000}, "at least 399"),
        ("v1/completions", lambda: ECHO | {"prompt": [[7] * 399] * 8, "n": 128}, "96 MiB"),
    ],
)
def test_what_would_be_costly_is_refused_cheaply(tiny_api, route, body, message):
    text, peak = refusal(tiny_api, route, body())
    assert message in text and peak < 50e6


def test_brackets_and_quotes_in_a_text_are_not_counted(tiny_api):
    answer = tiny_api.chat(max_tokens=1, metadata={"code": '{"a": ["\\"]}' * 150_000})
    assert answer["usage"]["completion_tokens"] == 1


def test_the_tokens_of_a_request_are_limited_in_all(tiny_api, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_TOKENS", 100)
    monkeypatch.setattr(reply, "MAX_OUTPUT_TOKENS", 30)
    for route, body in (
        ("v1/completions", {"prompt": [[7] * 30] * 2, "n": 2}),
        ("v1/chat/completions", CHAT | {"n": 8}),
        ("", {"instances": [[7] * 30] * 4}),
    ):
        assert "100 prompt tokens" in refusal(tiny_api, route, body)[0]
    assert "30 tokens" in refusal(tiny_api, "v1/completions", {"prompt": "a", "n": 2, "ignore_eos": True})[0]
    with pytest.raises(RequestError, match="30 tokens"):
        tiny_api.complete(prompt="a", n=2, seed=0)
    assert tiny_api.complete(prompt="a", n=2, max_tokens=15, ignore_eos=True)["usage"]["completion_tokens"] == 30
