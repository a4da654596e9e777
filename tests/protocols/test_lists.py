"""Options that are lists of tokens or words, and errors that name an item of a list."""

import pytest

from tsllm import SamplingParams
from tsllm.errors import RequestError

LONG = "word " * 500
ASKED = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 6}


def test_a_bad_word_is_banned_with_and_without_a_space_before_it(api):
    def text(**options):
        return api.complete(**ASKED | options)["choices"][0]["text"]

    assert text().startswith(" Paris.")
    assert "Paris" not in text(bad_words=["Paris"])
    assert text(bad_words=["is Paris"]) == text()  # it would have to begin in the prompt
    assert text(bad_words=[" Paris."]).startswith(" Paris")
    assert "Paris." not in text(bad_words=[" Paris."])
    reply = api.chat("Say hello.", temperature=0, max_tokens=3)["choices"][0]["message"]["content"]
    first = reply.split()[0].strip("!,.")
    other = api.chat("Say hello.", temperature=0, max_tokens=3, bad_words=[first])["choices"][0]["message"]["content"]
    assert first not in other


def test_only_allowed_tokens_come_on_every_route(tiny_api):
    (digit,), hello = tiny_api.llm.encode("7"), [{"role": "user", "content": "Hi"}]
    only = {"allowed_token_ids": [digit]}
    assert [each["text"] for each in tiny_api.complete(prompt="a", n=2, max_tokens=3, **only)["choices"]] == ["777"] * 2
    assert tiny_api.chat(max_tokens=3, guided_regex="[0-9]+", **only)["choices"][0]["message"]["content"] == "777"
    assert tiny_api.post("v1/messages", messages=hello, max_tokens=3, **only)["content"][0]["text"] == "777"
    output = tiny_api.post("v1/responses", input="Hi", max_output_tokens=3, **only)["output"]
    assert output[0]["content"][0]["text"] == "777"
    assert tiny_api.post(instances=["a"], parameters={"max_new_tokens": 3} | only) == {"predictions": ["777"]}


def test_typical_p_is_an_option(tiny_api):
    texts = {each["text"] for each in tiny_api.complete(prompt="a", n=8, max_tokens=1, typical_p=0)["choices"]}
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": ["a", "b", LONG]}, r"prompt\[2\]: This model's maximum context length is 400"),
        ({"prompt": ["a", "b" * 2_000_000]}, r"prompt\[1\]: This model's maximum"),
        ({"prompt": ["a", ""]}, r"prompt\[1\]: The prompt is empty"),
        ({"prompt": [[5], [5, 99999]]}, r"prompt\[1\]: prompt has 99999"),
        ({"prompt": ["a", 5]}, r"prompt\[1\] must be"),
        ({"prompt": LONG}, "This model's maximum"),
        ({"prompt": ["a", "b"], "logit_bias": {"99999": 1}}, "logit_bias has 99999"),
        ({"instances": ["a", LONG]}, r"instances\[1\]: This model's maximum"),
        ({"instances": ["a", {"prompt": "a", "allowed_token_ids": [2], "min_tokens": 1}]}, r"instances\[1\]: No token"),
        ({"inputs": [{"name": "text", "data": ["a", LONG]}]}, r"inputs\[1\]: This model's maximum"),
        ({"inputs": [{"name": "text", "data": ["a", 5]}]}, "The input 'text' .* its item 1 is 5"),
        ({"inputs": [{"name": "text", "data": ["a"]}] * 2}, "Two of inputs have the same name"),
        ({"messages": [{"role": "user", "content": "a", "images": ["AAAA"]}]}, r"messages\.0\.images: .*image_url"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, r"messages\.0\.prefix: .*continue_f"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_s_error_names_its_item(tiny_api, body, message):
    with pytest.raises(RequestError, match=f"^{message}") as caught:
        tiny_api.post(**body)
    assert (caught.value.code == "context_length_exceeded") == ("maximum" in message)


def test_a_method_s_error_names_its_item(tiny_api):
    llm, short = tiny_api.llm, SamplingParams(max_tokens=1)
    hello, long = ([{"role": "user", "content": text}] for text in ("Hi", LONG))
    impossible = SamplingParams(allowed_token_ids=[2], min_tokens=1)
    for call, message in (
        (lambda: llm.generate(["a", LONG]), r"prompts\[1\]: This model's maximum"),
        (lambda: llm.generate(["a", "b"], [short, impossible]), r"prompts\[1\]: No token"),
        (lambda: llm.generate(["a", "b"], lora=[None, "other"]), r"lora\[1\]: This model has no adapter"),
        (lambda: llm.generate(["a", "b"], SamplingParams(stop_token_ids=[-1])), "stop_token_ids has -1"),
        (lambda: llm.chat([hello, hello, long]), r"messages\[2\]: This model's maximum"),
        (lambda: llm.chat([hello, [{"role": "user", "content": "\ud800"}]]), r"messages\[1\]: The text has half"),
        (lambda: llm.chat(long), "This model's maximum"),
    ):
        with pytest.raises(RequestError, match=f"^{message}"):
            call()
