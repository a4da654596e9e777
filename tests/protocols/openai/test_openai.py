import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.replies import script
from tsllm import LLM
from tsllm.errors import RequestError
from tsllm.protocols.openai.prompt_report import _offsets_in
from tsllm.text.tokenizer.tokenizer import Tokenizer


@settings(max_examples=30)
@given(st.integers(0, 999), st.booleans(), st.sampled_from([None, 0, 2]), st.sampled_from([None, "e", ["in", " s"]]))
def test_a_completion_is_its_stream_joined(tiny_api, seed, echo, logprobs, stop):
    broken_bytes = dict.fromkeys(map(str, range(140, 190)), 7)
    body = {"prompt": ["é a", "b"], "n": 2, "seed": seed, "echo": echo, "logprobs": logprobs, "stop": stop}
    whole = tiny_api.complete(**body, logit_bias=broken_bytes)
    *chunks, last = tiny_api.complete(
        **body, logit_bias=broken_bytes, stream=True, stream_options={"include_usage": True}
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    for choice in whole["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
        if logprobs is not None:
            assert [p for part in parts for p in part["logprobs"]["token_logprobs"]] == choice["logprobs"][
                "token_logprobs"
            ]


def test_replies_have_the_sdks_shapes(api):
    Completion.model_validate(api.complete(prompt="Hi", max_tokens=2, logprobs=1))
    body = {"content": "Say 日本", "max_completion_tokens": 6, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    (choice,) = ChatCompletion.model_validate(api.chat(**body)).choices
    chunks = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in api.chat(**body, stream=True)]
    assert chunks[0].delta.role == "assistant"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace")
        == choice.message.content
    )
    assert all(
        len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content
    )


def test_scoring_a_prompt_as_evaluation_harnesses_do(api):
    ids = api.post("v1/tokenize", prompt="The capital of France is Paris")["tokens"]
    reply = api.complete(prompt=[ids], max_tokens=0, echo=True, logprobs=1)
    (choice,) = reply["choices"]
    assert choice["text"] == api.post("v1/detokenize", tokens=ids)["prompt"] == "The capital of France is Paris"
    assert choice["logprobs"]["tokens"] == ["The", " capital", " of", " France", " is", " Paris"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 11, 14, 21, 24]
    assert choice["logprobs"]["token_logprobs"][0] is choice["logprobs"]["top_logprobs"][0] is None
    assert choice["logprobs"]["token_logprobs"][-1] > -2
    assert reply["usage"]["completion_tokens"] == 0


def test_offsets_count_the_special_tokens_that_the_text_has(tiny_api):
    (choice,) = tiny_api.complete(prompt="a<|im_end|> b", echo=True, logprobs=0, max_tokens=2, seed=0)["choices"]
    starts = choice["logprobs"]["text_offset"]
    assert [choice["text"][a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)] == choice["logprobs"][
        "tokens"
    ]


def test_offsets_leave_out_what_sentencepiece_adds(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "▁Hi": 1, "▁you": 2}, "<s>"))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert list(_offsets_in("Hi you", [0, 1, 2], Tokenizer(tmp_path))) == [0, 0, 2]


def test_seeded_choices_differ_and_repeat(tiny_api):
    def texts(seed):
        return [choice["text"] for choice in tiny_api.complete(prompt="a", n=4, seed=seed)["choices"]]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 8


def test_usage_counts_a_prompt_once_and_reports_the_cache(tiny_api):
    tiny_api.complete(prompt=list(range(100, 140)), max_tokens=1)
    usage = tiny_api.complete(prompt=list(range(100, 140)), n=3, max_tokens=2, ignore_eos=True)["usage"]
    assert usage == {
        "prompt_tokens": 40,
        "completion_tokens": 6,
        "total_tokens": 46,
        "prompt_tokens_details": {"cached_tokens": 32},
    }


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"stop": "lo wo"}, "Hel"),
        ({"stop": ["orl"]}, "Hello w"),
        ({"stop": "orl", "include_stop_str_in_output": True}, "Hello worl"),
        ({"stop": "world!?"}, "Hello world!"),
        ({"stop": "world!", "max_tokens": 2}, "Hello world"),
        ({"stop": ""}, "Hello world!"),
    ],
)
def test_stop_strings(tiny_api, monkeypatch, options, text):
    script(monkeypatch, tiny_api.llm, tiny_api.llm.model.input_processor.encode("Hello world!"))
    assert tiny_api.complete(prompt="a", **options)["choices"][0]["text"] == text


@pytest.mark.parametrize(("stop", "text"), [("<|im_start|>", "a"), ("<|im_start|>c", "ab"), ("<|im_start|>x", "abc")])
def test_a_stop_string_may_name_a_special_token(tiny_api, say, stop, text):
    say(tiny_api, "a<|im_start|>b<|im_start|>c")
    assert tiny_api.complete(prompt="a", stop=stop)["choices"][0]["text"] == text


def test_null_is_absent_and_zero_is_not(tiny_api):
    names = ["n", "stop", "seed", "logit_bias", "stream", "stream_options", "tools", "tool_choice", "logprobs", "audio"]
    plain = tiny_api.chat(max_tokens=3, temperature=0)["choices"]
    assert tiny_api.chat(max_tokens=3, temperature=0, user="me", **dict.fromkeys(names))["choices"] == plain
    assert tiny_api.chat(max_tokens=5, max_completion_tokens=0)["usage"]["completion_tokens"] == 0


def test_roles_parts_and_template_variables(tiny_api, tiny_text, make_api):
    def prompt(api, messages, **body):
        return api.post("v1/detokenize", tokens=api.post("v1/tokenize", messages=messages, **body)["tokens"])["prompt"]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    assert prompt(tiny_api, messages).startswith("<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\na\nb<")
    template = "{{ mood }} {{ tools[0].function.name }}{% for m in messages %} {{ m.content }}{% endfor %}"
    custom = make_api(LLM(tiny_text, chat_template=template))
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt(custom, messages, chat_template_kwargs={"mood": "calm"}, tools=tools) == "calm f Be brief a\nb"
    assert "Be brief\n\nKeep your answers brief." in prompt(tiny_api, messages, verbosity="low")


def test_a_field_that_changes_nothing_is_accepted(tiny_api):
    idle = {"prompt_cache_options": {"mode": "explicit"}, "verbosity": "medium", "priority": 3, "bad_words": []}
    idle |= {"stream_options": {"include_usage": True}, "reasoning_effort": "high", "echo": False, "max_tokens": 3.0}
    assert tiny_api.chat(**idle, temperature=0)["choices"] == tiny_api.chat(max_tokens=3, temperature=0)["choices"]


def test_usage_in_every_chunk(tiny_api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = tiny_api.complete(prompt="a", max_tokens=4, logprobs=0, seed=0, stream=True, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 4]


def test_only_requests_with_one_salt_share_the_cache(tiny_api):
    def cached(**body):
        usage = tiny_api.complete(prompt=list(range(500, 540)), max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a"), cached()] == [
        0,
        0,
        0,
        32,
        32,
    ]


def test_a_prompt_is_truncated_from_the_left(tiny_api):
    reply = tiny_api.complete(prompt="one two three", truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert reply["choices"][0]["text"] == " two three"
    assert tiny_api.chat("a " * 999, truncate_prompt_tokens=-1, max_tokens=2)["usage"]["prompt_tokens"] == 398


def test_do_sample_overrules_a_greedy_model(tiny_text, make_api):
    api = make_api(LLM(tiny_text, override_generation_config={"do_sample": False}))

    def texts(**options):
        return {api.post(inputs="a", parameters={"max_new_tokens": 4, **options})[0]["generated_text"] for _ in "abc"}

    assert (len(texts()), len(texts(do_sample=True))) == (1, 3)
    assert texts(do_sample=False, temperature=2) == texts()


def test_stream_and_details_beside_inputs(tiny_api):
    body = {"inputs": "a", "parameters": {"max_new_tokens": 3}}
    (plain,) = tiny_api.post(**body, stream=False, details=False)
    (detailed,) = tiny_api.post(**body, details=True)
    assert "".join(token["text"] for token in detailed["details"]["tokens"]) == plain["generated_text"]
    assert (detailed["details"]["finish_reason"], detailed["details"]["generated_tokens"]) == ("length", 3)
    lines = tiny_api.raw(body | {"stream": True}).decode().strip().split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [event["token"] for event in events] == detailed["details"]["tokens"]
    assert [event["generated_text"] for event in events] == [None, None, plain["generated_text"]]
    body["parameters"]["return_full_text"] = True
    assert tiny_api.post(**body) == [{"generated_text": "a" + plain["generated_text"]}]


def test_tokenizer_info_by_a_path_with_spare_slashes(tiny_api):
    info = json.loads(tiny_api.raw(b"", "/v1//tokenizer_info/"))
    assert (info["eos_token"], info["model_max_length"]) == ("<|im_end|>", 400)
    assert "<|im_start|>" in info["chat_template"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"audio": {"voice": "alloy"}}, "'audio' is not supported"),
        ({"reasoning_effort": "huge"}, "reasoning_effort: "),
        ({"max_tokens": 8.5}, "max_tokens: "),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"use_beam_search": True}, "'use_beam_search' is not supported"),
        ({"bad_words": ["a", ""]}, r"bad_words\[1\] must be a text that is not empty"),
        ({"bad_words": ["a"] * 8193}, "bad_words takes up to 8192"),
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [49152]}, "allowed_token_ids has 49152"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "function_call"),
        ({"use_beam_search": True}, "'use_beam_search' is not supported"),
        ({"best_of": 3}, "best_of"),
        ({"n": 129}, "n: .* 128"),
        ({"temperature": "hot"}, "temperature: .* not 'hot'"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"stop": [1]}, "stop.0"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"49152": 1}}, "token ids are 0 to 49151"),
        ({"max_tokens": 400, "stream": True}, "is 400 tokens, and the request needs 431"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"content": [{"type": "image_url", "image_url": {"url": "x"}}]}, "takes only text"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
    ],
)
def test_refusals_name_their_cause(tiny_api, body, message):
    with pytest.raises(RequestError, match=message) as raised:
        tiny_api.chat(**body)
    assert raised.value.status == 400
