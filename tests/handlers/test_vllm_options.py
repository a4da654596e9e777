"""vLLM's request options, as the openai client sends and reads them."""

import openai
import pytest

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
REPORTED = {"return_token_ids": True, "prompt_logprobs": 1}
GREEDY = {"model": "llm", "temperature": 0, "max_tokens": 8, "n": 2}


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.base_url("llm"), api_key="none", max_retries=0)


def test_a_completion(client):
    options = GREEDY | {"prompt": PROMPT, "extra_body": REPORTED | {"bad_words": ["Paris"]}}
    first, second = client.completions.create(**options).choices
    assert "Paris" not in first.text and first.token_ids == second.token_ids
    own = [
        entry[str(token)] for entry, token in zip(first.prompt_logprobs[1:], first.prompt_token_ids[1:], strict=True)
    ]
    assert "The" + "".join(each["decoded_token"] for each in own) == PROMPT
    assert own[2]["rank"] > 1 and own[1]["rank"] == 1

    deltas = [
        each for chunk in client.completions.create(**options, stream=True) for each in chunk.choices if each.index
    ]
    assert (deltas[0].prompt_token_ids, deltas[0].prompt_logprobs) == (second.prompt_token_ids, second.prompt_logprobs)
    assert [token for delta in deltas for token in delta.token_ids] == second.token_ids


def test_a_chat(client):
    options = GREEDY | {"messages": QUESTION, "extra_body": REPORTED | {"allowed_token_ids": list(range(100, 999))}}
    whole = client.chat.completions.create(**options)
    assert len(whole.prompt_token_ids) == len(whole.prompt_logprobs) == whole.usage.prompt_tokens
    assert all(100 <= token < 999 for token in whole.choices[1].token_ids)

    opening, *chunks = (c for c in client.chat.completions.create(**options, stream=True) if c.choices[0].index)
    assert (opening.prompt_token_ids, opening.prompt_logprobs) == (whole.prompt_token_ids, whole.prompt_logprobs)
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == whole.choices[1].token_ids


def test_a_suffix_for_a_model_that_cannot_fill_a_gap(client):
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle") as raised:
        client.completions.create(model="llm", prompt="def f(", suffix="):", stream=True)
    assert raised.value.param == "suffix"
