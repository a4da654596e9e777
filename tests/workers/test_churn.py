"""Workers and JVMs come and go, and leave nothing behind."""

import asyncio
import shutil
from pathlib import Path

import psutil
import pytest

from support.workers import Bench, Running, stock_archive, until
from tsllm.archive.ordinary import open_archive
from tsllm.errors import TsllmError
from tsllm.gateway.control.torchserve import jvm_keeper
from tsllm.protocols.worker_events import Failed, Loaded

ECHO = Path(__file__).with_name("handlers") / "echo.py"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return open_archive(stock_archive(tmp_path_factory.mktemp("store"), "logs", ECHO))


def jvm_of(bench):
    (jvm,) = (each for each in psutil.Process().children() if each.name() == "java" and each.cwd() == str(bench.folder))
    return jvm


async def traces(bench):
    """All that could grow. The JVM closes a finished process's pipes a moment later."""
    await asyncio.sleep(0.3)
    files = [path for path in bench.folder.rglob("*") if "engine" not in path.relative_to(bench.folder).parts]
    series = [line.rpartition(" ")[0] for line in (await bench.backend.metrics()).splitlines() if line[0] != "#"]
    jvm, site = jvm_of(bench), bench.backend._site
    state = (
        len(site.names),
        len(site.tasks),
        len(site.keeper.frontend._listeners),
        len(site.keeper.frontend.on_end),
    )
    return sorted(files), sorted(series), jvm.children(), state


async def test_a_stop_at_any_moment_of_a_start_leaves_nothing(bench, archive):
    async with bench.worker(archive) as running:
        assert (await running.send()).status == 201
    before = await traces(bench)
    descriptors = {process: process.num_fds() for process in (psutil.Process(), jvm_of(bench))}
    staged = await bench.backend.stage(archive)
    for seconds in (None, 0, 0.001, 0.003, 0.005, 0.01, 0.02, 0.04, 0.08, 0.3):
        running = Running(staged.new_worker("logs", {}))
        if seconds is not None:
            await running.worker.start()
            await asyncio.sleep(seconds)
        await asyncio.gather(running.worker.stop(), running.worker.stop())
        await running.reading
        assert (running.events, running.worker.memory_bytes()) == ([], 0)
    await staged.discard()
    async with bench.worker(archive) as running:  # by the same name, and deaf to the last words of the others
        assert (await running.send()).status == 201
    assert await traces(bench) == before
    await until(lambda: all(process.num_fds() <= count for process, count in descriptors.items()))


async def test_a_jvm_that_dies_or_hangs_is_replaced(bench, archive, monkeypatch):
    async with bench.worker(archive) as running:
        worker = psutil.Process(running.all(Loaded)[0].pid)
        monkeypatch.setattr(jvm_keeper, "_STUCK_TICKS", 1)
        jvm_of(bench).suspend()
        await asyncio.gather(running.send(), return_exceptions=True)
        monkeypatch.undo()
        assert (await running.event(Failed)).reason == "TorchServe was stuck."
    await until(lambda: not worker.is_running())
    await until(lambda: "running again" in bench.reports[-1])
    jvm_of(bench).kill()
    await until(lambda: "has died" in bench.reports[-1])
    async with bench.worker(archive) as running:  # which waits for the next one
        assert (await running.send()).status == 201
    assert [report.split(",")[0] for report in bench.reports[::2]] == [
        "TorchServe does not answer",
        "TorchServe has died",
    ]
    bench.reports.clear()


async def test_a_copy_that_fails_leaves_nothing(bench, archive, tmp_path):
    damaged = open_archive(path := shutil.copyfile(archive.path, tmp_path / "logs.mar"))
    path.write_bytes(path.read_bytes().replace(b"hashlib.sha256", b"hashlib.sha512"))
    before = set(bench.folder.iterdir())
    with pytest.raises(TsllmError, match="is damaged"):
        await bench.backend.stage(damaged)
    assert set(bench.folder.iterdir()) == before


def test_a_jvm_that_does_not_start_says_why(tmp_path):
    with (
        pytest.raises(TsllmError, match=r"(?s)did not start.*NoSuchOption"),
        Bench(tmp_path, "vmargs=-XX:+NoSuchOption"),
    ):
        pass
