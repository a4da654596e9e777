import pytest

from support.replies import events


@pytest.fixture(scope="module")
def hooks(server):
    assert server.register("hooks.mar").status_code == 200
    pid = server.worker_pid("hooks")
    yield lambda **body: server.predict("hooks", json={"max_tokens": 5, "temperature": 0} | body)
    assert server.worker_pid("hooks") == pid
    server.http.delete(f"{server.management}/models/hooks")


def only(smol, text):
    return {str(smol.model.input_processor.encode(text)[0]): 100}


def test_the_shipped_example(server):
    assert server.register("question.mar").status_code == 200
    answer = server.predict("question", content="What is the capital of France?\n").text
    assert "Paris" in answer
    assert "\n" not in answer
    server.http.delete(f"{server.management}/models/question")


def test_an_edited_reply_is_the_same_streamed(hooks):
    body = {"messages": [{"role": "user", "content": "hi"}]}
    text = hooks(**body).json()["choices"][0]["message"]["content"]
    assert text.isupper()
    assert (
        "".join(e["choices"][0]["delta"].get("content", "") for e in events(hooks(**body, stream=True).content)) == text
    )


@pytest.mark.parametrize(
    ("prompt", "status", "message"),
    [
        ("crash", 500, "edit_prompt raised ZeroDivisionError"),
        ("nothing", 500, "must return a str"),
        ("refuse", 422, "Not that."),
        ("slow", 422, "Not that."),  # the status stays open over many calls
    ],
)
def test_a_failing_prompt_hook(hooks, prompt, status, message):
    for response in (hooks(prompt=prompt), hooks(messages=[{"role": "user", "content": prompt}], stream=True)):
        assert response.status_code == status
        assert message in response.json()["error"]["message"]


def test_a_failure_after_the_first_frame_is_an_error_body_or_event(hooks, smol):
    body = {"prompt": "a", "logit_bias": only(smol, "!"), "max_tokens": 1000}
    assert "no shouting" in hooks(**body).json()["error"]["message"]
    assert "no shouting" in events(hooks(**body, stream=True).content)[-1]["error"]["message"]


def test_a_reply_larger_than_a_frame_may_be(hooks, smol):
    assert hooks(prompt="a", logit_bias=only(smol, "?"), max_tokens=1).json()["choices"][0]["text"] == "x" * 8_000_000
