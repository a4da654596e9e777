"""A worker's end of its private socket to the gateway."""

import contextlib
import logging
import os
import select
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tsllm.errors import RequestError, TsllmError
from tsllm.protocols.worker_events import Notice
from tsllm.protocols.worker_messages import SOCKET_FILE, Done, Hello, Message, Ping, decode, encode

MAX_UNSENT_BYTES = 16 << 20  # some 50,000 finished requests
_MOST_NOTICE_CHARACTERS = 4000

current: "GatewayLink | None" = None  # for our handlers; None under stock TorchServe


class GatewayLink:
    """Any thread may send, and sending never blocks. `on_closed` is called when the gateway has closed its end."""

    def __init__(self, connection: socket.socket, replica: str, on_closed: Callable[[], object]) -> None:
        self.replica = replica
        self.rank = int(os.environ.get("LOCAL_RANK", 0))
        self.card: dict[str, Any] | None = None  # which a handler sets once it has loaded
        self.commands: dict[type, Callable[[Any], object]] = {Ping: lambda command: None}
        self._socket, self._on_closed, self._pid = connection, on_closed, os.getpid()
        self._unsent = bytearray()
        self._changed = threading.Condition()
        self.send(Hello(self._pid, self.rank))
        threading.Thread(target=self._read_commands, name="tsllm-commands", daemon=True).start()
        threading.Thread(target=self._send_backlog, name="tsllm-events", daemon=True).start()

    @property
    def has_backlog(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message) -> None:
        """While the gateway does not read, events wait up to a limit, and later ones are dropped."""
        if os.getpid() != self._pid:  # a process that the handler has forked
            return
        line = encode(message)
        with self._changed:
            if len(self._unsent) < MAX_UNSENT_BYTES or isinstance(message, Done):
                self._unsent += line
            self._send_what_fits()
            if self._unsent:
                self._changed.notify()

    def _send_what_fits(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except OSError:  # the gateway has gone
            self._unsent = bytearray()

    def _send_backlog(self) -> None:
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
            writable.poll()
            with self._changed:
                self._send_what_fits()

    def _read_commands(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as lines:
            for line in lines:
                self.send(self._run(decode(line)))
        self._on_closed()

    def _run(self, command: Message) -> Done:
        try:
            self.commands[type(command)](command)
        except TsllmError as error:
            return Done(str(error), error.status if isinstance(error, RequestError) else 400)
        except BaseException as error:  # a panic in a Rust library is no Exception
            return Done(f"{type(error).__name__}: {error}", 500)
        return Done()


class NoticeHandler(logging.Handler):
    """Passes tsllm's own log on to the gateway. It leaves out exceptions' messages, which may quote a user."""

    def __init__(self, link: GatewayLink) -> None:
        super().__init__(logging.INFO if link.rank == 0 else logging.ERROR)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.exc_info[0] if record.exc_info else None
        message = record.getMessage() + (f" ({kind.__name__})" if kind else "")
        self._link.send(Notice(message[:_MOST_NOTICE_CHARACTERS]))


def connect(folder: Path, replica: str) -> GatewayLink:
    """The process ends when the gateway closes its end, so that no worker outlives its gateway."""
    connection, descriptor = socket.socket(socket.AF_UNIX), os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        connection.connect(f"/proc/self/fd/{descriptor}/{SOCKET_FILE}")  # a socket's path has 107 bytes at most
    finally:
        os.close(descriptor)

    def close_in_child() -> None:
        """A forked child that kept the socket open would hide this process's death."""
        with contextlib.suppress(OSError):
            os.close(connection.detach())

    os.register_at_fork(after_in_child=close_in_child)
    return GatewayLink(connection, replica, lambda: os._exit(1))
