"""The gateway's end of a worker's private socket."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable
from pathlib import Path

from tsllm.gateway.control.worker import WorkerLostError
from tsllm.protocols.worker_messages import SOCKET_FILE, Command, Done, Hello, Message, decode, encode

_LONGEST_LINE_BYTES = 16 << 20


class Channel:
    """Each of a worker's processes connects. Rank 0 takes the commands, and `on_end` is called when any one ends."""

    def __init__(self, on_message: Callable[[Message], None], on_end: Callable[[], None]) -> None:
        self._on_message, self._on_end = on_message, on_end
        self._server: asyncio.Server | None = None
        self._writers: list[asyncio.StreamWriter] = []
        self._leader: asyncio.StreamWriter | None = None
        self._answers: deque[asyncio.Future[Done | None]] = deque()
        self._is_closed = False

    async def listen(self, folder: Path) -> None:
        """Only this user can enter the folder's parents, and so connect."""
        listening, descriptor = socket.socket(socket.AF_UNIX), os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            listening.bind(f"/proc/self/fd/{descriptor}/{SOCKET_FILE}")  # a socket's path has 107 bytes at most
            self._server = await asyncio.start_unix_server(self._serve, sock=listening, limit=_LONGEST_LINE_BYTES)
        except BaseException:
            listening.close()
            raise
        finally:
            os.close(descriptor)
        if self._is_closed:
            self.close()

    def send(self, command: Command) -> "asyncio.Future[Done | None]":
        """The answer is None if the worker ends first."""
        answer: asyncio.Future[Done | None] = asyncio.get_running_loop().create_future()
        if self._leader and not self._is_closed:
            self._answers.append(answer)
            self._leader.write(encode(command))
        else:
            answer.set_result(None)
        return answer

    async def ask(self, command: Command) -> Done:
        if (done := await self.send(command)) is None:
            raise WorkerLostError
        return done

    def close(self) -> None:
        """The worker's processes end themselves when they see it."""
        self._is_closed = True
        if self._server:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()
        while self._answers:
            self._answer(None)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.append(writer)
        try:
            with contextlib.suppress(OSError, ValueError):
                while not self._is_closed and (line := await reader.readline()).endswith(b"\n"):
                    message = decode(line)
                    if isinstance(message, Hello) and message.rank == 0:
                        self._leader = writer
                    if isinstance(message, Done):
                        self._answer(message)
                    else:
                        self._on_message(message)
        finally:
            writer.transport.abort()
            self._on_end()

    def _answer(self, done: Done | None) -> None:
        if self._answers and not (answer := self._answers.popleft()).done():
            answer.set_result(done)
