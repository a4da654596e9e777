"""What probe_handler.py must do, on stock TorchServe and behind the gateway alike. `post` sends it a request."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HANDLER = str(Path(__file__).with_name("probe_handler.py"))
SETTINGS = {"handler": {"style": "terse", "labels": 3}, "max_num_seqs": 8}


def check_replies(post):
    def describe(number):
        return post(
            json={"do": "describe", "echo": str(number), "sleep": 0.3 * (number % 2)}, headers={"X-User": "ann"}
        )

    for number, response in enumerate(ThreadPoolExecutor(8).map(describe, range(8))):
        assert (response.status_code, response.headers["X-Echo"]) == (201, str(number))
        reply = response.json()
        assert (reply["ids"], reply["warm"], reply["user"], reply["section"]["labels"]) == (1, True, "ann", 3)
    plain = post(content="Hi", headers={"Content-Type": "text/plain"})
    assert plain.headers["Content-Type"].startswith("text/plain") and plain.text == post(json={"prompt": "Hi"}).text

    streamed = post(json={"do": "stream"})
    pieces = [json.loads(event.removeprefix("data: "))["piece"] for event in streamed.text.strip().split("\n\n")]
    assert streamed.headers["Content-Type"] == "text/event-stream"
    assert len(pieces) > 1 and plain.text.startswith("".join(pieces))
    assert post(json={"do": "intermediate"}).text == "abc"


def check_failures(post):
    for body, status, message in (
        ({"do": "refuse"}, 422, "Not that."),
        ({"do": "crash"}, 500, "raised SystemExit: no more"),
        ({"do": "two"}, 500, "a list of one reply"),
        ({"do": "describe", "echo": "a\r\nSet-Cookie: b"}, 500, "printable ASCII"),
        ({"neither": 1}, 400, "a prompt or messages"),
    ):
        response = post(json=body)
        assert (response.status_code, response.json()["code"]) == (status, status)
        assert message in response.json()["message"]
    first, error = post(json={"do": "break_off"}).text.strip().split("\n")
    assert (first, json.loads(error)["type"]) == ("1", "ZeroDivisionError")
