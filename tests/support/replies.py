"""The protocols without a server."""

import json
from array import array

import numpy as np

from tsllm.protocols.http.body import Call


def answer(llm, service, body, route="", content_type="application/json"):
    """The reply's bytes, drained after every step."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reply, engine = service.open(Call({"body": data}, route, content_type)), llm.model.engine
    try:
        for generation in reply.generations:
            engine.add(generation)
        out = reply.drain()
        while not reply.done:
            engine.step()
            out += reply.drain()
    finally:
        for generation in reply.generations:
            engine.abort(generation)
    return out


def events(data):
    *chunks, last, after = data.decode().split("\n\n")
    assert (last, after) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def named_events(data):
    *chunks, after = data.decode().split("\n\n")
    parsed = [(name, json.loads(line.removeprefix("data: "))) for name, line in (c.split("\n") for c in chunks)]
    assert after == "" and all(name == f"event: {event['type']}" for name, event in parsed)
    return [event for _, event in parsed]


def script(monkeypatch, llm, ids):
    """Makes every request generate these tokens and then its end-of-sequence token. A grammar must allow them."""
    ids = [*ids, min(llm.model.input_processor.defaults.eos_token_ids)]

    def sample(logits, draws):
        return array("i", [next_token(draw, logits.shape[1]) for draw in draws])

    def next_token(draw, vocab_size):
        written, bias = draw.history[draw.generation.num_prompt_tokens :].tolist(), np.zeros(vocab_size, np.float32)
        if written != ids[:-1][: len(written)]:  # after a draft token that will be rejected, or after the end
            return ids[-1]
        if draw.bias:
            draw.bias.add_to(bias)
        assert bias[ids[len(written)]] > -100, f"token {len(written)} is banned"
        return ids[len(written)]

    monkeypatch.setattr(llm.model.engine._sampler, "sample", sample)
