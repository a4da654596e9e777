"""The worker's end of its socket."""

import socket
import threading

from tsllm.errors import RequestError
from tsllm.handlers import gateway_link
from tsllm.protocols.worker_events import Figures, Notice, RequestFinished, Sample
from tsllm.protocols.worker_messages import Done, Hello, LoadAdapter, Ping, UnloadAdapter, decode, encode


def linked():
    ours, theirs = socket.socketpair()
    closed = threading.Event()
    return gateway_link.GatewayLink(theirs, "m", closed.set), ours, closed


def test_messages_arrive_as_they_were_sent():
    figures = Figures((Sample("a", "histogram", "a_bucket", {"le": "+Inf"}, 1.5),))
    for message in (figures, Notice("a\nb \ud800 é"), RequestFinished("a", "b", "c", 0.5, error="d"), Ping(), Done()):
        assert encode(message).count(b"\n") == 1 and decode(encode(message)) == message


def test_a_gateway_that_does_not_read_blocks_nothing_and_later_gets_whole_events_in_order(monkeypatch):
    monkeypatch.setattr(gateway_link, "MAX_UNSENT_BYTES", 1 << 20)
    link, ours, closed = linked()
    for number in range(5000):
        link.send(Notice(f"{number} " + "x" * 1000))
    assert link.has_backlog
    ours.sendall(encode(Ping()))
    with ours, ours.makefile("rb") as lines:
        assert isinstance(decode(lines.readline()), Hello)
        numbers = [int(event.message.split()[0]) for event in iter(lambda: decode(lines.readline()), Done())]
    assert 1000 < len(numbers) < 5000 and numbers == list(range(len(numbers)))
    assert closed.wait(30)
    link.send(Notice("to nobody"))
    assert not link.has_backlog


def test_commands_are_answered_in_order_whatever_they_raise():
    def refuse(command):
        raise RequestError(f"{command.name} is taken.", status=409)

    link, ours, _ = linked()
    link.commands |= {LoadAdapter: refuse, UnloadAdapter: lambda command: 1 / 0}
    ours.sendall(b"".join(map(encode, (LoadAdapter("a", "/b"), UnloadAdapter("a"), Ping()))))
    with ours, ours.makefile("rb") as lines:
        answers = [decode(lines.readline()) for _ in range(4)][1:]
    assert answers == [Done("a is taken.", 409), Done("ZeroDivisionError: division by zero", 500), Done()]
