"""vLLM's prompt_logprobs and return_token_ids."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.dialects import XML_TEMPLATE, save_with_template
from support.models import reference_logits
from tsllm import LLM
from tsllm.errors import RequestError
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.http import limits
from tsllm.protocols.http.body import Call
from tsllm.sampling.torch_sampler import TorchSampler

PROMPT = "A prompt of several steps, and of more rows than one step scores. " * 3
MESSAGES = [{"role": "user", "content": PROMPT}]
SEEDED = {"max_tokens": 9, "seed": 1, "n": 2}
BIASED = {"bad_words": ["A", "pro"], "repetition_penalty": 2, "min_tokens": 3, "guided_regex": "[a-z]+"}


@pytest.fixture(scope="module")
def folder(byte_weights, tmp_path_factory):
    return save_with_template(tmp_path_factory.mktemp("model"), byte_weights, XML_TEMPLATE)


@pytest.fixture(scope="module")
def api(folder, make_api):
    return make_api(LLM(folder, dtype="float32", kv_cache_dtype="float32", max_num_seqs=8))


def assert_as_transformers(entries, ids, folder, count):
    logprobs = torch.tensor(reference_logits(AutoModelForCausalLM.from_pretrained(folder), ids)).log_softmax(-1).numpy()
    assert entries[0] is None
    for entry, token, row in zip(entries[1:], ids[1:], logprobs[:-1], strict=True):
        assert next(iter(entry)) == str(token)
        assert {each["rank"] for each in entry.values()} == {*range(1, count + 1), entry[str(token)]["rank"]}
        for key, each in entry.items():
            assert each["logprob"] == pytest.approx(row[int(key)], abs=1e-4)
            assert np.sum(row > row[int(key)] + 1e-4) < each["rank"] <= np.sum(row >= row[int(key)] - 1e-4)


def chunks_of(chunks, index):
    return [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]


@pytest.mark.parametrize("runner", ["native", "reference", "packed", "sequential", "torch sampler"])
def test_prompt_logprobs_are_those_of_transformers_whatever_is_cached_or_banned(runner, folder, make_api):
    settings = {"runner": runner.replace("torch sampler", "reference"), "max_num_batched_tokens": 150}
    api = make_api(LLM(folder, dtype="float32", kv_cache_dtype="float32", max_num_seqs=4, **settings))
    if runner == "torch sampler":
        choose = TorchSampler().choose
        api.llm.model.engine._sampler.choose = lambda logits, *rows: choose(torch.as_tensor(logits), *rows)
    api.complete(prompt=PROMPT, max_tokens=1)
    choices = api.complete(prompt=[PROMPT, "Hi", "a"], prompt_logprobs=2, logprobs=1, **SEEDED | BIASED)["choices"]
    assert_as_transformers(choices[0]["prompt_logprobs"], api.llm.encode(PROMPT), folder, 2)
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [len(PROMPT)] * 2 + [2, 2, 1, 1]
    assert choices[0]["prompt_logprobs"] == choices[1]["prompt_logprobs"]


def test_a_chat_has_its_prompt_beside_its_choices(api, folder):
    reply = api.chat(messages=MESSAGES, prompt_logprobs=0, return_token_ids=True, **SEEDED)
    assert reply["prompt_token_ids"] == api.post("v1/tokenize", messages=MESSAGES)["tokens"]
    assert_as_transformers(reply["prompt_logprobs"], reply["prompt_token_ids"], folder, 0)
    assert sum(len(choice["token_ids"]) for choice in reply["choices"]) == reply["usage"]["completion_tokens"]
    assert set(reply["choices"][0]) == {"index", "message", "finish_reason", "logprobs", "token_ids"}


@pytest.mark.parametrize("route", ["v1/completions", "v1/chat/completions"])
def test_a_stream_has_the_prompt_in_each_first_chunk_and_every_token_in_some_chunk(api, route):
    is_chat, fields = "chat" in route, {"prompt_logprobs", "prompt_token_ids"}
    body = SEEDED | ({"messages": MESSAGES} if is_chat else {"prompt": [PROMPT, "Hi"]})
    plain = api.post(route, **body)
    assert not (fields | {"token_ids"}) & {*plain, *plain["choices"][0]}
    body |= {"prompt_logprobs": 1, "return_token_ids": True}
    whole, chunks = api.post(route, **body), api.post(route, **body, stream=True)
    for choice, unreported in zip(whole["choices"], plain["choices"], strict=True):
        assert unreported.items() <= choice.items()
        own = chunks_of(chunks, choice["index"])
        first, *others = own if is_chat else [chunk["choices"][0] for chunk in own]
        assert all(first[key] == (whole if is_chat else choice)[key] for key in fields)
        assert not any(fields & set(other) for other in others)
        assert [token for chunk in own for token in chunk["choices"][0].get("token_ids", ())] == choice["token_ids"]


def test_token_ids_have_the_tokens_that_give_no_text(api, say):
    written = "é</think>Hi.\n\nNo"
    say(api, written)
    ids = api.llm.encode(written)
    for options, expected in (({}, [*ids, 2]), ({"stop": "\n\n"}, ids[:-2]), ({"max_tokens": 0}, [])):
        for route, body in (("v1/completions", {"prompt": "a"}), ("v1/chat/completions", {"messages": MESSAGES})):
            body |= {"return_token_ids": True, "max_tokens": 50} | options
            assert api.post(route, **body)["choices"][0]["token_ids"] == expected
            chunks = api.post(route, **body, stream=True)
            assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())] == expected


def test_token_ids_do_not_spell_out_what_a_hook_removed(api, monkeypatch):
    class Censor:
        def edit_reply(self, reply):
            return "Removed."

    monkeypatch.setattr(api.service.served, "hooks", Hooks(Censor()))
    body = {"prompt": "a", "return_token_ids": True, "max_tokens": 3}
    assert api.complete(**body)["choices"][0]["token_ids"] == []
    assert not any(chunk["choices"][0]["token_ids"] for chunk in api.complete(**body, stream=True))


def test_the_token_that_completes_a_character_is_decoded_as_all_of_it(api):
    (choice,) = api.complete(prompt="a 中é!", prompt_logprobs=0, max_tokens=0)["choices"]
    decoded = [each["decoded_token"] for entry in choice["prompt_logprobs"][1:] for each in entry.values()]
    assert decoded == [" ", "", "", "中", "", "é", "!"]


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 4), (4, 0)])
def test_echo_and_prompt_logprobs_each_have_their_own_number_of_alternatives(api, logprobs, prompt_logprobs):
    body = {"prompt": "Hello there", "max_tokens": 2, "seed": 0}
    (both,) = api.complete(**body, echo=True, logprobs=logprobs, prompt_logprobs=prompt_logprobs)["choices"]
    (echoed,) = api.complete(**body, echo=True, logprobs=logprobs)["choices"]
    (scored,) = api.complete(**body, prompt_logprobs=prompt_logprobs)["choices"]
    assert both == echoed | {"prompt_logprobs": scored["prompt_logprobs"]}


def test_with_token_ids_an_echo_is_not_text(api):
    body = {"prompt": "Hello", "max_tokens": 2, "seed": 0, "logprobs": 1, "return_token_ids": True}
    assert api.complete(**body, echo=True)["choices"] == api.complete(**body, prompt_logprobs=1)["choices"]


def test_a_truncated_prompt_is_reported_as_the_model_read_it(api):
    (choice,) = api.complete(prompt="Hello", truncate_prompt_tokens=3, prompt_logprobs=0, return_token_ids=True)[
        "choices"
    ]
    assert (choice["prompt_token_ids"], len(choice["prompt_logprobs"])) == (api.llm.encode("llo"), 3)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("v1/completions", {"prompt": "a", "prompt_logprobs": 21}, "prompt_logprobs must be .* from 0 to 20"),
        ("v1/completions", {"prompt": "a", "prompt_logprobs": -1, "echo": True, "logprobs": 1}, "prompt_logprobs must"),
        ("v1/completions", {"prompt": "a", "logprobs": 21, "echo": True, "return_token_ids": True}, "^logprobs must"),
        ("v1/chat/completions", {"messages": MESSAGES, "prompt_logprobs": True}, "prompt_logprobs: "),
        ("v1/completions", {"prompt": "a" * 8000, "prompt_logprobs": 20, "n": 8}, "over the limit of 96 MiB"),
        (
            "v1/chat/completions",
            {"messages": MESSAGES * 30, "prompt_logprobs": 20, "n": 10, "stream": True},
            "over the limit of 96 MiB",
        ),
        ("v1/responses", {"input": "a", "return_token_ids": True}, "'return_token_ids' is not supported"),
        ("v1/messages", {"messages": MESSAGES, "max_tokens": 1, "prompt_logprobs": 0}, "'prompt_logprobs' is not"),
        ("", {"instances": ["a"], "parameters": {"prompt_logprobs": 0}}, "'prompt_logprobs' is not supported"),
        ("", {"inputs": "a", "parameters": {"details": True, "return_token_ids": True}}, "'return_token_ids' is not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_reported_is_refused_before_any_step(api, route, body, message):
    with pytest.raises(RequestError, match=message):
        api.service.open(Call({"body": json.dumps(body).encode()}, route, "application/json"))


def test_a_reply_that_outgrows_its_estimate_fails_at_the_limit(api, monkeypatch):
    monkeypatch.setattr("tsllm.protocols.openai.prompt_report.RANKED_LOGPROB_BYTES", 1)
    monkeypatch.setattr(limits, "MAX_WHOLE_REPLY_BYTES", 5000)
    with pytest.raises(RequestError, match="over the limit"):
        api.complete(prompt=PROMPT, prompt_logprobs=1)
