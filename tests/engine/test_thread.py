import contextlib
import threading
import time

import pytest

from support.torchserve import wait_for
from tsllm import LLM, SamplingParams
from tsllm.engine.thread import EngineThread


def request(llm, tokens):
    return llm.model.input_processor.prepare([1, 2], SamplingParams(max_tokens=tokens, ignore_eos=True))


def test_unread_work_pauses_and_goes_on_when_the_reader_returns(tiny):
    with LLM(tiny) as llm, contextlib.closing(EngineThread(llm.model.engine, pause_after=0)) as thread:
        thread.add([generation := request(llm, 50)])
        time.sleep(0.2)
        assert generation.num_output_tokens == 0
        with thread.reading():
            assert thread.news.wait(60)
        assert generation.finish_reason == "length"


def test_work_that_stays_unread_is_dropped(tiny):
    with LLM(tiny) as llm, contextlib.closing(EngineThread(llm.model.engine, pause_after=0, drop_after=0.1)) as thread:
        thread.add([generation := request(llm, 1000)])
        assert thread.news.wait(60)
        assert "Nobody read" in str(generation.error)
        assert not llm.model.engine.busy


def test_the_thread_outlives_a_failed_step(tiny, monkeypatch):
    with LLM(tiny) as llm, contextlib.closing(EngineThread(llm.model.engine)) as thread, thread.reading():
        with monkeypatch.context() as patch:
            patch.setattr(llm.model.engine.runner, "run", lambda spans: 1 / 0)
            thread.add([failed := request(llm, 5)])
            assert wait_for(lambda: failed.error).status == 500
        thread.add([fine := request(llm, 5)])
        assert wait_for(lambda: fine.finish_reason) == "length"


def test_an_engine_whose_every_step_fails_is_reported(tiny, monkeypatch):
    llm, broken = LLM(tiny), []
    monkeypatch.setattr(llm.model.engine.runner, "run", lambda spans: 1 / 0)
    with (
        contextlib.closing(EngineThread(llm.model.engine, on_broken=lambda: broken.append(1))) as thread,
        thread.reading(),
    ):
        for _ in range(3):
            assert not broken
            thread.add([failed := request(llm, 5)])
            wait_for(lambda failed=failed: failed.error)
    assert broken == [1]


def test_an_abort_may_come_before_its_add(tiny):
    with LLM(tiny) as llm, contextlib.closing(EngineThread(llm.model.engine)) as thread, thread.reading():
        thread.abort([early := request(llm, 5)])
        wait_for(lambda: early.finish_reason)
        thread.add([early, fine := request(llm, 5)])
        assert (wait_for(lambda: fine.finish_reason), early.num_output_tokens) == ("length", 0)


@pytest.mark.parametrize("method", ["step", "add"])
def test_a_thread_that_dies_is_reported(tiny, monkeypatch, method):
    def panic(*arguments):
        raise KeyboardInterrupt

    llm, broken = LLM(tiny), threading.Event()
    monkeypatch.setattr(llm.model.engine, method, panic)
    with contextlib.closing(EngineThread(llm.model.engine, on_broken=broken.set)) as thread, thread.reading():
        thread.add([request(llm, 5)])
        assert broken.wait(60)


def test_a_step_that_is_stuck_is_reported_and_a_slow_one_is_not(tiny, monkeypatch):
    llm, broken, released = LLM(tiny), threading.Event(), threading.Event()
    run = llm.model.engine.runner.run

    def slow(spans):
        started = time.thread_time()
        while time.thread_time() - started < 2:
            pass
        return run(spans)

    thread = EngineThread(llm.model.engine, stuck_after=1, on_broken=broken.set)
    with contextlib.closing(thread), thread.reading():
        monkeypatch.setattr(llm.model.engine.runner, "run", slow)
        thread.add([generation := request(llm, 1)])
        assert wait_for(lambda: generation.finish_reason) == "length" and not broken.is_set()
        monkeypatch.setattr(llm.model.engine.runner, "run", lambda spans: released.wait() and run(spans))
        thread.add([request(llm, 1)])
        assert broken.wait(60)
        released.set()
