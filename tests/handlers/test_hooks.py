import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.replies import events
from support.torchserve import wait_for
from tsllm.protocols import hooks as hooks_module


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


def test_hooks_that_are_stuck_hold_up_no_other_request(server, hooks, smol):
    gates = [server.folder / "prompt-gate", server.folder / "reply-gate"]
    bodies = [{"prompt": f"wait for {gates[0]}"}, {"prompt": "a", "logit_bias": only(smol, "#"), "max_tokens": 1}]
    with ThreadPoolExecutor(2) as pool:
        stuck = [pool.submit(hooks, **body) for body in bodies]
        try:
            wait_for(lambda: all(gate.exists() for gate in gates), 20)
            assert events(hooks(prompt="hi", stream=True).content)[-1]["choices"][0]["text"].isupper()
        finally:
            for gate in gates:
                gate.write_text("open")
    assert [request.result().status_code for request in stuck] == [200, 200]


@pytest.mark.parametrize(("exclusive", "seconds"), [(False, 0.005), (True, 0.3)])
def test_quick_hooks_and_exclusive_ones_never_overlap(monkeypatch, exclusive, seconds):
    class Owner:
        exclusive_hooks, running = exclusive, 0

        def edit_prompt(self, prompt):
            self.running += 1
            time.sleep(seconds)
            self.running, seen = 0, self.running
            return str(seen)

    monkeypatch.setattr(hooks_module, "TURN_SECONDS", 0.1 if exclusive else 30)
    assert set(ThreadPoolExecutor(3).map(hooks_module.Hooks(Owner()).prompt, "abc")) == {"1"}
