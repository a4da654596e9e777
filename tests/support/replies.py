"""The protocols without a server."""

import json
from array import array

from tsllm.protocols.body import Call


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


def script(monkeypatch, llm, ids):
    """Makes every request generate these tokens and then its end-of-sequence token."""
    ids = [*ids, min(llm.model.input_processor.defaults.eos_token_ids)]

    def sample(logits, draws):
        return array("i", [ids[len(history) - g.num_prompt_tokens] for _, g, history, _ in draws])

    monkeypatch.setattr(llm.model.engine._sampler, "sample", sample)
