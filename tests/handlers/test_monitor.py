"""Lanes, the monitor's rules tick by tick, and the frames of a request that is still being checked."""

import contextlib
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from support.torchserve import wait_for
from tsllm import LLM
from tsllm.engine.thread import EngineThread
from tsllm.errors import RequestError
from tsllm.handlers import exchange, monitor
from tsllm.handlers.monitor import Monitor
from tsllm.handlers.scope import RequestScope
from tsllm.protocols.http import relayed
from tsllm.protocols.http.body import Call
from tsllm.protocols.http.reply import Reply
from tsllm.structured.grammar import GrammarCompiler
from tsllm.work.cancellation import RequestCancelled, Stage, Work
from tsllm.work.lanes import TEXT_LANE, Lane

NO_ENGINE = SimpleNamespace(abort=list)


def test_a_lane_lets_cheap_work_pass_and_cancelled_work_leave():
    lane, order, works = Lane(1, handicap=64), [], {seconds: Work() for seconds in (9, 5, 7, 0)}

    def take_a_turn(seconds):
        with lane.turn("tokenize", seconds):
            order.append(seconds)

    with ThreadPoolExecutor(4) as pool, lane.turn("tokenize"):
        runs = {seconds: pool.submit(work.run, lambda s=seconds: take_a_turn(s)) for seconds, work in works.items()}
        wait_for(lambda: len(lane._waiting) == 4)
        works[7].cancel()
        assert isinstance(runs[7].exception(30), RequestCancelled)
    assert (order, lane._free) == ([0, 5, 9], 1)


def test_long_texts_and_grammars_take_turns_and_short_texts_do_not(tiny_text):
    inputs = LLM(tiny_text).model.input_processor
    grammars = GrammarCompiler(inputs.require_tokenizer(), inputs.vocab_size, inputs.defaults.eos_token_ids)
    slow = {"tokenize": lambda: inputs.encode("word " * 9000), "grammar": lambda: grammars.regex("a+b", "regex")}
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as turns:
        for _ in range(TEXT_LANE._free):
            turns.enter_context(TEXT_LANE.turn("tokenize"))
        assert pool.submit(Work().run, lambda: inputs.encode("word " * 90)).result(30)
        for stage, function in slow.items():
            running = pool.submit((work := Work()).run, function)
            wait_for(lambda: TEXT_LANE._waiting)
            assert work.stage == stage
            work.cancel()
            assert isinstance(running.exception(30), RequestCancelled)


@contextlib.contextmanager
def watched(function, stage="handler"):
    """Runs `function` for a request until its event is set. Gives a monitor with a timeout of 120 s, and the scope."""
    watcher, scope = Monitor(120, lambda: False, lambda: ended.append(True)), RequestScope(NO_ENGINE, 0)
    may_end, ended = threading.Event(), []

    def run():
        with Stage(stage):
            function(may_end)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watcher.run, scope, run)
        try:
            wait_for(lambda: scope.stage == stage)
            yield watcher, scope, ended
        finally:
            may_end.set()
    watcher.tick(0.1)


def tick(watcher, seconds):
    for _ in range(seconds):
        watcher.tick(1)


def test_a_blocked_call_has_until_its_deadline_before_the_worker_is_given_up():
    with watched(threading.Event.wait) as (watcher, scope, ended):
        watcher.cancel(scope, "hang_up")
        tick(watcher, 119)
        assert not watcher.is_stuck
        tick(watcher, 3)
        assert watcher.is_stuck and not ended  # it has other requests
        tick(watcher, 121)
        assert ended


def test_code_that_swallows_its_interruption_gets_the_worker_replaced(monkeypatch):
    def stubborn(may_end):
        while not may_end.is_set():
            with contextlib.suppress(BaseException):
                started.set()
                while not may_end.is_set():
                    pass

    monkeypatch.setattr(monitor, "STUCK_SECONDS", 0.05)
    usual, started = sys.getswitchinterval(), threading.Event()
    with watched(stubborn) as (watcher, scope, _):
        started.wait()
        wait_for(lambda: watcher.tick(0.01) or sys.getswitchinterval() < usual / 10)
        watcher.cancel(scope, "hang_up")
        wait_for(lambda: watcher.tick(0.5) or watcher.is_stuck)
        assert scope.handler_seconds < 120
    assert sys.getswitchinterval() == usual


@pytest.mark.parametrize("stage", ["tower", "engine"])
def test_our_own_stages_have_no_deadline_unless_a_hang_up_cannot_be_seen(stage):
    with watched(threading.Event.wait, stage) as (watcher, scope, _):
        tick(watcher, 3601)
        assert not scope.is_cancelled
        scope.hides_hang_up = True
        tick(watcher, 200)
        assert (scope.error.status, watcher.is_stuck) == (504, False)


def test_a_step_that_spins_is_reported_where_steps_have_a_limit():
    broken = threading.Event()

    def step():
        while not broken.is_set():
            pass
        return []

    engine = SimpleNamespace(busy=True, step=step)
    thread = EngineThread(engine, stuck_after=10, longest_step=0.5, on_broken=broken.set)
    with contextlib.closing(thread), thread.reading():
        try:
            assert broken.wait(9)
        finally:
            broken.set()


def test_an_unchecked_request_is_sent_a_frame_only_when_it_keeps_others_from_a_slot():
    scope, call = RequestScope(NO_ENGINE, 0), Call({"body": {"stream": True}}, "v1/chat/completions")
    waiting = exchange.Exchange(None, call, scope, Future(), None)
    assert waiting.next_frame(is_crowded=True) is None
    waiting._admitted = time.monotonic() - exchange.CROWDED_SECONDS
    assert waiting.next_frame(is_crowded=False) is None
    assert waiting.next_frame(is_crowded=True) == (b"", 200, "text/event-stream", False, {})
    scope.cancel(RequestError("No."))
    last = waiting.next_frame(is_crowded=False)
    assert last.stop is True and last.data.startswith(b'data: {"error":{"message":"No."')


def test_the_gateway_gets_the_true_status_of_an_unstreamed_reply_that_fails_late():
    scope, call, opening = RequestScope(NO_ENGINE, 0), Call({}, "v1/completions", is_relayed=True), Future()
    opening.set_result(reply := Reply([], bytes))
    reply.drain = bytes  # it is running
    running = exchange.Exchange(None, call, scope, opening, None)
    assert running.next_frame(is_crowded=False) == (b"", 200, relayed.CONTENT_TYPE, False, {})
    scope.cancel(RequestError("No room.", status=503))
    last = running.next_frame(is_crowded=False)
    line, _, body = last.data.partition(b"\n")
    assert (last.stop, relayed.read_head(line).status, b"No room." in body) == (True, 503, True)
