"""Decodes images in a child process.

A file of 46 bytes can ask for gigabytes, and the libraries that read it can be neither bounded nor stopped from inside.
A process can: the kernel limits its memory and its time, it is killed when its request is cancelled, and a crash in
it fails one image.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import IO

from PIL import Image

from tsllm.errors import RequestError
from tsllm.utils.sizes import MIB
from tsllm.vision import decoder_child
from tsllm.vision.decoder_child import DecodeJob, DecodeResult
from tsllm.work.cancellation import check_cancelled, when_cancelled

# Both limits fit in the memory plan's allowance for images: the first while the tower runs, the second only while it
# does not.
USUAL_BYTES = 320 * MIB
MOST_BYTES = 1280 * MIB
CPU_SECONDS = 60


class NeedsRoomError(Exception):
    """The image needs more memory. Retry while the tower is idle, with `has_room`."""


class ImageDecoder:
    """A client of the child process, for one call at a time. The process starts on first use, and again after it ends.

    Error messages have no subject. The caller puts "The image in messages.0.content.1" or the like in front.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def check_header(self, file: IO[bytes], form: str) -> None:
        with contextlib.suppress(NeedsRoomError):  # `decode` will tell
            self._ask(file, form, only_header=True, has_room=False)

    def decode(self, file: IO[bytes], form: str, *, has_room: bool) -> Image.Image:
        result, pixels = self._ask(file, form, only_header=False, has_room=has_room)
        return Image.frombytes("RGB", (result.size[0], result.size[1]), pixels)

    def _ask(self, file: IO[bytes], form: str, *, only_header: bool, has_room: bool) -> tuple[DecodeResult, bytes]:
        memory = MOST_BYTES if has_room else USUAL_BYTES
        job = DecodeJob(form, file.seek(0, os.SEEK_END), only_header, memory, CPU_SECONDS, has_room)
        file.seek(0)
        process, answer, is_kept = self._running(), None, False
        try:
            with when_cancelled(process.kill), contextlib.suppress(BrokenPipeError):
                answer = _exchange(process, job, file)
            check_cancelled()
            is_kept = answer is not None and not has_room  # or the tower needs that memory back
        finally:
            if not is_kept:
                self._stop()
        if answer is None and process.returncode == -signal.SIGXCPU:
            raise RequestError(f"takes over {CPU_SECONDS} s to decode, which is the limit.")
        result, pixels = answer or (
            DecodeResult(error="cannot be used: it ends its decoder.", may_need_memory=True),
            b"",
        )
        if result.may_need_memory and not has_room:
            raise NeedsRoomError
        if result.error:
            raise RequestError(result.error)
        return result, pixels

    def _running(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is not None:
            self._stop()
        if not self._process:
            # -S keeps an installed tsllm from taking the place of this one, which may be an archive's.
            path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-m", decoder_child.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # Pillow's warnings quote the file, and TorchServe reads a worker's output
                env=os.environ | {"PYTHONPATH": path},
            )
            self._end = weakref.finalize(self, _end, self._process)
        return self._process

    def _stop(self) -> None:
        self._process = None
        self._end()


def _exchange(process: "subprocess.Popen[bytes]", job: DecodeJob, file: IO[bytes]) -> tuple[DecodeResult, bytes] | None:
    """None if the process has ended."""
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps(job).encode() + b"\n")
    shutil.copyfileobj(file, process.stdin)
    process.stdin.flush()
    if not (line := process.stdout.readline()).endswith(b"\n"):
        return None
    result = DecodeResult(*json.loads(line))
    pixels = process.stdout.read(length := 3 * result.size[0] * result.size[1])
    return (result, pixels) if len(pixels) == length else None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), process:  # which closes its pipes and waits
        process.kill()
