"""A job's input, copied to a temporary database so that it can be checked and sorted in constant memory."""

import hashlib
import io
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tsllm.batch.lines import MAX_LINE_BYTES, BadLineError, CustomId, read_request
from tsllm.batch.prefixes import prefix_key
from tsllm.errors import TsllmError, shown
from tsllm.utils.files import text_encoding

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA temp_store = FILE;
    CREATE TABLE lines (position INTEGER PRIMARY KEY, number INTEGER, data BLOB);
    CREATE TABLE ids (custom_id TEXT PRIMARY KEY, number INTEGER) WITHOUT ROWID;
    CREATE TABLE keys (key BLOB, position INTEGER, PRIMARY KEY (key, position)) WITHOUT ROWID;
"""
_BLANK = " \t\n\x1a\ufeff"  # files that were joined have a byte-order mark in the middle


class InputFile:
    """Reads the file once, so it may be a pipe, and a later change to it does not reach the job.

    A line's position counts the lines that are not blank, from 0. Its number is the one that an editor shows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._database = sqlite3.connect("")  # SQLite unlinks its file at once, so a killed job leaves nothing
        try:
            self._database.executescript(_SCHEMA)
            self.fingerprint = self._copy()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._database.close()

    def positions(self) -> Iterator[int]:
        """Of all lines, in the order in which to run them."""
        return (position for (position,) in self._database.execute("SELECT position FROM keys ORDER BY key, position"))

    def line(self, position: int) -> tuple[int, bytes]:
        """Its number and its text."""
        query = "SELECT number, data FROM lines WHERE position = ?"
        number, data = self._database.execute(query, (position,)).fetchone()
        return number, data

    def _copy(self) -> str:
        """Returns a hash of the lines, which their encoding, their line ends and blank lines do not change."""
        digest, has_request, first_error = hashlib.sha256(), False, ""
        for number, data in _read_lines(self.path):
            digest.update(data + b"\n")
            try:
                request = read_request(data)
            except BadLineError as error:
                self._add(number, data, error.custom_id, b"")
                first_error = first_error or f"Line {number}: {error}"
            else:
                self._add(number, data, request.custom_id, prefix_key(request))
                has_request = True
        if not self.count:
            raise TsllmError(f"{self.path} is empty.")
        if not has_request:
            raise TsllmError(f"{self.path} is not a batch file, since none of its lines is a request. {first_error}")
        return digest.hexdigest()

    def _add(self, number: int, data: bytes, custom_id: CustomId | None, key: bytes) -> None:
        execute = self._database.execute
        if custom_id is not None:
            name = json.dumps(str(custom_id))  # 7 and "7" are one id to most readers
            if not execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (name, number)).rowcount:
                (first,) = execute("SELECT number FROM ids WHERE custom_id = ?", (name,)).fetchone()
                raise TsllmError(
                    f"{self.path} has the custom_id {shown(custom_id)} twice, on lines {first} and {number}. "
                    "Give each line its own."
                )
        execute("INSERT INTO lines VALUES (?, ?, ?)", (self.count, number, data))
        execute("INSERT INTO keys VALUES (?, ?)", (key, self.count))
        self.count += 1


def _read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, in UTF-8, with their numbers. One that is too long is cut just past the limit."""
    with path.open("rb") as binary:
        file, number = io.TextIOWrapper(binary, text_encoding(binary.peek(4)[:4]), "surrogateescape"), 0
        try:
            while text := file.readline(MAX_LINE_BYTES + 1):
                number += 1
                if len(text) > MAX_LINE_BYTES and not text.endswith("\n"):
                    while (rest := file.readline(MAX_LINE_BYTES)) and not rest.endswith("\n"):
                        pass
                else:
                    text = text.strip(_BLANK)
                if text:
                    yield number, text.encode(errors="surrogateescape")
        except UnicodeError:
            raise TsllmError(f"{path} starts as {file.encoding} text and is not. Save the file as UTF-8.") from None
