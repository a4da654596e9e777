"""What the log says about a request, and a log that nobody reads."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

from support.fake_archives import fake_ordinary_archive
from support.front import BOBS_KEY, CHAT, LogFile, front, scrape
from support.virtual_clock import on_virtual_clock
from tsllm.gateway.access_log import MAX_WAITING_LINES, AccessLog
from tsllm.gateway.request_record import RequestRecord, TraceParent
from tsllm.protocols.worker_events import Notice, RequestFinished

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@on_virtual_clock
async def test_a_line_has_the_key_the_address_the_trace_and_the_counts_but_no_text(tmp_path):
    async with front(tmp_path) as gateway:
        headers = {"traceparent": f"00-{TRACE}-{SPAN}-01", "X-Request-Id": "mine-1", "X-Forwarded-For": "10.9.9.9"}
        answer = await gateway.post(CHAT, {"seconds": 1, "prompt": "confidential"}, headers=headers)
        await gateway.get("/confidential", key="confidential", headers={"traceparent": "confidential"})
        await gateway.get("/health")
        served, refused = gateway.log.requests
    assert served.pop("time") and served.pop("seconds") >= 0
    assert served == {
        "method": "POST",
        "route": CHAT,
        "status": 200,
        "model": "llm",
        "replica": "llm",
        "id": answer.headers["X-Request-Id"],
        "client_id": "mine-1",
        "finish_reason": "stop",
        "prompt_tokens": 3,
        "output_tokens": 2,
        "cached_tokens": 0,
        "tokens_per_s": 2.0,
        "key": "alice",
        "address": "127.0.0.1",
        "trace_id": TRACE,
    }
    assert (refused["route"], refused["reason"], refused["address"]) == ("(unknown)", "invalid_api_key", "127.0.0.1")
    assert not refused.keys() & {"key", "trace_id"} and "confidential" not in gateway.log.text


@on_virtual_clock
async def test_a_client_that_hung_up_gets_its_tokens_when_the_worker_learns_of_it(tmp_path):
    async with front(tmp_path) as gateway:
        worker = gateway.backend.workers[0]
        emit, worker.emit = worker.emit, lambda event: asyncio.get_running_loop().call_later(5, emit, event)
        (await gateway.begin("POST", CHAT, key=BOBS_KEY, json={"seconds": 60})).cancel()
        await asyncio.sleep(5.1)
        (line,) = gateway.log.requests
        assert (line["status"], line["key"], line["output_tokens"]) == (499, "bob", 2)
        assert (await scrape(gateway, BOBS_KEY))("key_generation_tokens_total", key="bob") == 2
        worker.emit = emit


@on_virtual_clock
async def test_every_request_gets_one_line_even_if_no_counts_come(tmp_path):
    async with front(tmp_path, fake_ordinary_archive(tmp_path, "plain")) as gateway:
        for worker in gateway.backend.workers:
            worker.emit = lambda event, emit=worker.emit: isinstance(event, RequestFinished) or emit(event)
        await gateway.post("/predictions/plain", {})
        assert len(gateway.log.requests) == 1
        await gateway.post("/predictions/llm", {})
        await asyncio.sleep(2.1)
        assert len(gateway.log.requests) == 2
        lost = await gateway.begin("POST", "/predictions/llm", json={"seconds": 60})
        gateway.backend.workers_of("llm")[0].die()
        await lost
        await asyncio.sleep(5)
        cut_off = await gateway.begin("POST", "/predictions/llm", json={"seconds": 60})
    await asyncio.gather(cut_off, return_exceptions=True)
    assert [line["status"] for line in gateway.log.requests] == [200, 200, 502, 499]


@on_virtual_clock
async def test_a_workers_notice_is_logged_under_its_replica(tmp_path):
    async with front(tmp_path) as gateway:
        gateway.backend.workers[0].emit(Notice("Memory plan: small."))
        await asyncio.sleep(0.01)
        assert '"replica": "llm", "message": "Memory plan: small."' in gateway.log.text


def test_the_text_form_has_one_line_for_each_entry(tmp_path):
    log = LogFile(tmp_path / "log", as_json=False)
    record = RequestRecord("1", "POST", CHAT, None, "alice", "::1", None, None, 0, status=200, model="m", replica="m")
    log.writer.request(record)
    log.writer.event("two\nlines\x1b[2J\u2028\udcff", "m")
    assert [line.split(" ", 1)[1] for line in log.text.splitlines()] == [
        f"POST {CHAT} 200 seconds=0.0 model=m id=1 key=alice address=::1",
        "m: two lines [2J \\udcff",
    ]


@pytest.mark.parametrize(
    ("header", "is_valid"),
    [
        (f"00-{TRACE}-{SPAN}-00", True),
        (f"01-{TRACE}-{SPAN}-01-more", True),
        (f"00-{TRACE}-{SPAN}-01-more", False),
        (f"ff-{TRACE}-{SPAN}-01", False),
        (f"00-{'0' * 32}-{SPAN}-01", False),
        (f"00-{TRACE}-{'0' * 16}-01", False),
        (f"00-{TRACE.upper()}-{SPAN}-01", False),
        (f"00-{TRACE}-{SPAN}", False),
    ],
)
def test_traceparent_is_read_as_opentelemetry_reads_it(header, is_valid):
    from opentelemetry.trace import get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    theirs = get_current_span(TraceContextTextMapPropagator().extract({"traceparent": header})).get_span_context()
    assert (TraceParent.parse(header) is not None, theirs.is_valid) == (is_valid, is_valid)


def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_dropped():
    reading, writing = os.pipe()
    log, total, written = AccessLog(as_json=False, descriptor=writing), 2 * MAX_WAITING_LINES, 0
    for _ in range(total):
        log.event("x" * 99)
    with os.fdopen(reading) as lines:
        while written < total:
            dropped = re.search(r"(\d+) lines of this log were dropped", next(lines))
            written += int(dropped[1]) if dropped else 1
    assert written == total
    log.event("to a reader that has gone")
    log.flush()


def test_nor_does_it_hold_up_the_exit():
    program = """
import os
from tsllm.gateway.access_log import AccessLog
log = AccessLog(as_json=False, descriptor=os.pipe()[1])
log.event("x" * 1_000_000)
log.flush()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
