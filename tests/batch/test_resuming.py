"""A job that is killed and run again answers every line once, and an output is never overwritten."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.batch_files import choices, count_lines, request, sampled, write_lines
from tsllm.batch.model_source import ModelSource
from tsllm.batch.output_file import OutputFile
from tsllm.engine.engine import Engine
from tsllm.errors import TsllmError

# The command, which sends itself a signal as it comes to the Nth call of a method. So no test races with it.
SIGNALLED = """
import os, pkgutil, sys, tsllm.cli
owner, name, count, number, *arguments = sys.argv[1:]
owner, calls = pkgutil.resolve_name(owner), []
method = getattr(owner, name)
def counted(*given, **named):
    calls.append(1)
    if len(calls) == int(count):
        os.kill(os.getpid(), int(number))
    return method(*given, **named)
setattr(owner, name, counted)
tsllm.cli.main(arguments)
"""
READING, LOADING = ("tsllm.batch.input_file:InputFile", "_add"), ("tsllm.batch.runner:BatchRunner", "__init__")
STEP, WRITTEN = ("tsllm.engine.engine:Engine", "step"), ("tsllm.batch.output_file:OutputFile", "_count")
CLOSING = ("tsllm.batch.output_file:OutputFile", "close")


@pytest.fixture
def signalled(archive, source, output):
    def start(place, count, number):
        command = [sys.executable, "-c", SIGNALLED, *place, count, int(number), "batch", archive]
        command += ["-i", source, "-o", output, "--set", "max_num_seqs=4"]
        return subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)

    return start


@pytest.fixture
def expected(batch, source, tmp_path):
    write_lines(source, sampled(24))
    batch(output=tmp_path / "whole.jsonl")
    return choices(tmp_path / "whole.jsonl")


def test_killed_again_and_again_it_answers_every_line_once(signalled, batch, output, expected):
    counts, before = [], b""
    for place, count in ((READING, 9), (LOADING, 1), (WRITTEN, 3), (STEP, 25), (CLOSING, 1)):
        with signalled(place, count, signal.SIGKILL) as process:
            assert process.wait() == -signal.SIGKILL, process.stderr.read()
        now = output.read_bytes() if output.exists() else b""
        assert now.startswith(before)
        counts.append(count_lines(output))
        before = now
    assert counts[:3] == [0, 0, 3] and 3 < counts[3] < counts[4] == 24
    assert choices(output) == expected
    assert "has all 24 lines already" in batch().stderr
    assert output.read_bytes() == before


def test_a_second_run_on_the_same_output_is_refused_and_sigterm_stops_cleanly(signalled, batch, output, expected):
    with signalled(WRITTEN, 5, signal.SIGSTOP) as first:
        try:
            os.waitid(os.P_PID, first.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            before, second = output.read_bytes(), batch()
        finally:
            first.terminate()
            first.send_signal(signal.SIGCONT)
        assert "The same command resumes." in first.stderr.read()
    assert (second.returncode, output.read_bytes()[: len(before)]) == (1, before)
    assert "Another `tsllm batch` is writing" in second.stderr
    assert first.returncode != 0
    assert "Resuming" in batch().stderr
    assert choices(output) == expected


def test_a_torn_last_line_is_answered_again(batch, output, expected, tmp_path):
    whole = (tmp_path / "whole.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(whole[:7]) + whole[7][:100])
    assert "has 7 of 24 lines" in batch().stderr
    assert choices(output) == expected


def test_a_file_cut_at_any_byte_keeps_exactly_its_whole_lines(output):
    def opened():
        return contextlib.closing(OutputFile(output, "a" * 64, "b" * 64, 2))

    with opened() as file:
        data = b"".join(b'{"id":"%s","error":null}\n' % file.result_id(i).encode() for i in range(2))
    for end in range(1, len(data) + 1):
        for zeros in (b"", b"\0" * 9):
            output.write_bytes(data[:end] + zeros)
            with opened() as file:
                assert file.num_done == data[:end].count(b"\n")
            assert output.read_bytes() == data[: data.rfind(b"\n", 0, end) + 1]
    for damaged in (data + data, data + b"{broken\n", data.replace(b'_1"', b'_2"')):
        output.write_bytes(damaged)
        with pytest.raises(TsllmError, match=r"Line [23] of .* is damaged"):
            opened()
        assert output.read_bytes() == damaged


def test_a_failure_of_the_engine_is_no_lines_result(batch, output, expected, monkeypatch):
    step, steps = Engine.step, iter(range(14))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "step", lambda engine: step(engine) if next(steps, None) is not None else 1 / 0)
        batch("--set", "max_num_seqs=4")
    assert 0 < count_lines(output) < 24
    batch()
    assert choices(output) == expected


def test_the_output_of_another_input_or_model_is_refused(batch, source, output, other_model, tmp_path):
    write_lines(source, sampled(3))
    batch()
    output.write_bytes(before := output.read_bytes()[:-20])
    edited = write_lines(tmp_path / "edited.jsonl", [*sampled(2), request("r2", prompt="Another")])
    for run, reason in (
        (batch(source=edited), "another input"),
        (batch(model=other_model), "another model"),
        (batch("--set", "override_generation_config={top_k: 2}"), "other settings"),
    ):
        assert (run.returncode, output.read_bytes()) == (1, before)
        assert reason in run.stderr
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert "has 2 of 3 lines" in batch("--set", "num_threads=1", "--set", "max_num_seqs=2").stderr


@pytest.mark.parametrize("text", ["notes", "notes\n", "\n", "\0\0", '{"id":"batch_req_abc123","error":null}', None])
def test_a_file_that_is_not_ours_is_left_alone(batch, source, output, text):
    """None stands for the input itself."""
    write_lines(source, sampled(1))
    target = source if text is None else output
    target.write_text(text := text or json.dumps(sampled(1)[0]))
    run = batch(output=target)
    assert (run.returncode, target.read_text()) == (1, text)
    assert "is left as it is" in run.stderr


def test_a_model_is_known_by_its_contents_and_not_by_its_path(tiny_text, tmp_path):
    copy = shutil.copytree(tiny_text, tmp_path / "copy")
    original = ModelSource(str(tiny_text)).fingerprint()
    assert ModelSource(str(copy)).fingerprint() == original
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert ModelSource(str(copy)).fingerprint() != original
