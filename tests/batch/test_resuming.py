"""A job that is killed and run again answers every line once, and an output is never overwritten."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support.batch_files import build_folder, choices, count_lines, request, sampled, write_lines
from tsllm.archive.builder import Build, Recipe
from tsllm.batch.model_source import ModelSource
from tsllm.batch.output_file import OutputFile
from tsllm.engine.engine import Engine
from tsllm.errors import TsllmError

# Runs the command once for each line of its input, in a fork, which saves the imports. A run sends itself a signal as
# it comes to the Nth call of a method, so no test races with it. Prints its pid and status when it stops or ends.
SIGNALLED = """
import itertools, json, os, pkgutil, sys, tsllm.batch.job, tsllm.batch.progress, tsllm.cli
for line in sys.stdin:
    owner, name, count, number, arguments = json.loads(line)
    if not (pid := os.fork()):
        owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
        method = getattr(owner, name)
        def counted(*given, **named):
            if next(calls) == count:
                os.kill(os.getpid(), number)
            return method(*given, **named)
        setattr(owner, name, counted)
        tsllm.cli.main(arguments)
    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        print(pid, status, flush=True)
    print(pid, status, flush=True)
"""
READING, LOADING = ("tsllm.batch.input_file:InputFile", "_add"), ("tsllm.batch.runner:BatchRunner", "__init__")
STEP, WRITTEN = ("tsllm.engine.engine:Engine", "step"), ("tsllm.batch.output_file:OutputFile", "_count")
CLOSING = ("tsllm.batch.output_file:OutputFile", "close")


@pytest.fixture(scope="module")
def forker():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SIGNALLED], text=True, **pipes) as process:
        yield process


def next_status(forker):
    return tuple(map(int, forker.stdout.readline().split()))


@pytest.fixture
def signalled(forker, archive, source, output):
    def run(place, count, number):
        arguments = ["batch", str(archive), "-i", str(source), "-o", str(output), "--set", "max_num_seqs=4"]
        print(json.dumps([*place, count, number, arguments]), file=forker.stdin, flush=True)
        return next_status(forker)

    return run


@pytest.fixture
def expected(batch, source, tmp_path):
    write_lines(source, sampled(24))
    batch(output=tmp_path / "whole.jsonl")
    return choices(tmp_path / "whole.jsonl")


def test_killed_again_and_again_it_answers_every_line_once(signalled, batch, output, expected):
    counts, before = [], b""
    for place, count in ((READING, 9), (LOADING, 1), (WRITTEN, 3), (STEP, 25), (CLOSING, 1)):
        _, status = signalled(place, count, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
        now = output.read_bytes() if output.exists() else b""
        assert now.startswith(before)
        counts.append(count_lines(output))
        before = now
    assert counts[:3] == [0, 0, 3] and 3 < counts[3] < counts[4] == 24
    assert choices(output) == expected
    assert "has all 24 lines already" in batch().stderr
    assert output.read_bytes() == before


def test_a_second_run_on_the_same_output_is_refused_and_sigterm_stops_cleanly(
    forker, signalled, batch, output, expected
):
    pid, status = signalled(WRITTEN, 5, signal.SIGSTOP)
    assert os.WIFSTOPPED(status)
    try:
        before, second, after = output.read_bytes(), batch(), output.read_bytes()
    finally:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
        _, status = next_status(forker)
    assert (second.returncode, after) == (1, before)
    assert "Another `tsllm batch` is writing" in second.stderr
    assert os.waitstatus_to_exitcode(status) > 0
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
        (batch(model=build_folder(other_model, tmp_path)), "another model"),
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


def test_a_model_is_known_by_its_contents_and_not_by_its_path(model, other_model, tmp_path):
    folders = model, shutil.copytree(model, tmp_path / "copy"), other_model
    original, copy, other = (ModelSource(str(folder)).fingerprint() for folder in folders)
    assert original == copy != other


def test_a_zipped_archive_resumes_the_job_of_its_folder(batch, model, source, output, tmp_path):
    write_lines(source, sampled(3))
    batch()
    output.write_bytes(output.read_bytes()[:-1])
    run = batch(model=Build(Recipe(str(model), "tiny", store=tmp_path)).write())
    assert (run.returncode, len(choices(output))) == (0, 3)
