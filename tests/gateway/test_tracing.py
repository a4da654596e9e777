"""Spans, as the OpenTelemetry Collector's receiver and OTLP's own messages read them."""

import asyncio
import contextlib
import http.server
import os
import pty
import re
import select
import shutil
import socket
import subprocess
import sys
import termios
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from support.fake_archives import fake_archive, fake_ordinary_archive
from support.fake_gateway import KEY
from support.front import CHAT, front
from support.torchserve import free_port, wait_for
from support.virtual_clock import on_virtual_clock
from tsllm.errors import SettingsError
from tsllm.gateway.monitoring import Monitoring

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PARENT = {"traceparent": f"00-{TRACE}-{SPAN}-01"}


@pytest.fixture
def collector():
    """Keeps what it is sent. While `may_answer` is clear it answers nothing."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.path, body))
            server.may_answer.wait(60)
            with contextlib.suppress(OSError):
                self.send_response(server.status)
                self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status, server.may_answer = [], 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def spans_of(collector, count):
    def found():
        batches = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for _, body in collector.posts]
        spans = [span for batch in batches for span in batch.scope_spans[0].spans]
        assert all(attributes(batch.resource)["service.name"] == "tsllm" for batch in batches)
        return spans if len(spans) >= count else None

    return wait_for(found)


def attributes(holder):
    def plain(value):
        kind = value.WhichOneof("value")
        return [*map(plain, value.array_value.values)] if kind == "array_value" else getattr(value, kind)

    return {each.key: plain(each.value) for each in holder.attributes}


@on_virtual_clock
async def test_a_span_continues_the_clients_trace_and_has_none_of_its_text(tmp_path, collector):
    async with front(tmp_path, endpoint=collector.url) as gateway:
        answer = await gateway.post(f"{CHAT}?confidential", {"prompt": "confidential"}, headers=PARENT)
        await gateway.post(CHAT, {}, headers={"traceparent": f"00-{'1' * 32}-{SPAN}-00"})  # not sampled
        await gateway.post(CHAT, {"model": "confidential"}, headers={"traceparent": "confidential"})
    span, refused = spans_of(collector, 2)
    assert (span.name, span.kind, span.status.code) == ("chat llm", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, SPAN)
    assert attributes(span) == {
        "http.request.method": "POST",
        "http.route": CHAT,
        "http.response.status_code": 200,
        "client.address": "127.0.0.1",
        "tsllm.request.id": answer.headers["X-Request-Id"],
        "tsllm.key": "alice",
        "tsllm.replica": "llm",
        gen_ai_attributes.GEN_AI_OPERATION_NAME: gen_ai_attributes.GenAiOperationNameValues.CHAT.value,
        gen_ai_attributes.GEN_AI_PROVIDER_NAME: "tsllm",
        gen_ai_attributes.GEN_AI_REQUEST_MODEL: "llm",
        gen_ai_attributes.GEN_AI_RESPONSE_MODEL: "llm",
        gen_ai_attributes.GEN_AI_RESPONSE_FINISH_REASONS: ["stop"],
        gen_ai_attributes.GEN_AI_USAGE_INPUT_TOKENS: 3,
        gen_ai_attributes.GEN_AI_USAGE_OUTPUT_TOKENS: 2,
        gen_ai_attributes.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 0,
    }
    assert (attributes(refused)["error.type"], refused.parent_span_id) == ("model_not_found", b"")
    assert [line["trace_id"] for line in gateway.log.requests] == [TRACE, "1" * 32, refused.trace_id.hex()]
    for path, body in collector.posts:
        assert path == "/v1/traces" and b"confidential" not in body and KEY.encode() not in body


@on_virtual_clock
async def test_spans_are_named_for_their_operation_and_only_the_servers_faults_are_errors(tmp_path, collector):
    more = fake_archive(tmp_path, "vectors", task="embed"), fake_ordinary_archive(tmp_path, "plain")
    names = {
        "/v1/messages": "chat llm",
        "/predictions/llm/1.0/v1/responses": "chat llm",
        "/v1/completions": "text_completion llm",
        "/predictions/llm": "text_completion llm",
        "/v1/embeddings": "embeddings vectors",
        "/predictions/vectors": "embeddings vectors",
        "/predictions/plain": "POST /predictions/{name}",
        "/tokenize?model=llm": "POST /tokenize",
        "/nowhere": "POST",
    }
    async with front(tmp_path, *more, endpoint=f"{collector.url}/v1/traces/") as gateway:
        for path in names:
            await gateway.post(path, {})
        lost = await gateway.begin("POST", CHAT, json={"seconds": 9})
        gateway.backend.workers_of("llm")[0].die()
        await lost
    *spans, failed = spans_of(collector, len(names) + 1)
    assert [(span.name, span.status.code) for span in spans] == [(name, 0) for name in names.values()]
    assert (failed.status.code, attributes(failed)["error.type"]) == (Status.STATUS_CODE_ERROR, "worker_lost")
    assert {path for path, _ in collector.posts} == {"/v1/traces"}


@on_virtual_clock
async def test_a_collector_that_hangs_holds_up_no_request_and_the_log_says_so_once(tmp_path, collector, monkeypatch):
    for name, value in {"MAX_QUEUE_SIZE": "2", "MAX_EXPORT_BATCH_SIZE": "1"}.items():
        monkeypatch.setenv(f"OTEL_BSP_{name}", value)
    collector.may_answer.clear()
    async with front(tmp_path, endpoint=collector.url) as gateway:
        await gateway.post(CHAT, {})
        wait_for(lambda: collector.posts)
        assert [(await gateway.post(CHAT, {})).status for _ in range(9)] == [200] * 9
    assert len(collector.posts) == 1 and gateway.log.text.count("Traces are not getting through") == 1
    collector.may_answer.set()
    wait_for(lambda: all(thread.name != "tsllm-traces" for thread in threading.enumerate()))  # or it would fail later


def test_a_bad_endpoint_or_a_missing_extra_is_refused(monkeypatch):
    for endpoint in ("localhost:4318", "grpc://localhost:4317", "http://", "http://user:secret@localhost:port"):
        with pytest.raises(SettingsError, match="such as http://localhost:4318") as refusal:
            Monitoring(None, endpoint)
        assert "secret" not in str(refusal.value)
    monkeypatch.delitem(sys.modules, "tsllm.gateway.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(SettingsError, match=r"pip install 'tsllm\[otel\]'"):
        Monitoring(None, "http://127.0.0.1:1")


@contextlib.contextmanager
def otel_tui(port):
    """A viewer built on the Collector and its OTLP receiver. Gives its text so far, as a function, and its input."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (80, 240))
    options = "--host", "127.0.0.1", "--http", str(port), "--grpc", str(free_port()), "--disable-internal-metrics"
    command, drawn = ["setsid", "--ctty", "otel-tui", *options], bytearray()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "LANG": "C.UTF-8"}

    def screen():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return re.sub(r"\x1b(?:\[[0-9;?]*[a-zA-Z]|\(B)|\s", "", drawn.decode(errors="replace"))

    def is_listening():
        screen()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as viewer:
        try:
            wait_for(is_listening)
            yield screen, ours
        finally:
            viewer.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.skipif(not shutil.which("otel-tui"), reason="needs otel-tui on the PATH")
@on_virtual_clock
async def test_the_collectors_own_receiver_takes_the_spans(tmp_path):
    with otel_tui(port := free_port()) as (screen, keyboard):
        async with front(tmp_path, endpoint=f"http://127.0.0.1:{port}") as gateway:
            await gateway.post(CHAT, {}, headers=PARENT)
            await asyncio.sleep(0.01)
            wait_for(lambda: f"tsllm({TRACE})" in screen() and "chatllm" in screen())
            os.write(keyboard, b"\r")  # which opens the trace
            expected = SPAN, "gen_ai.usage.output_tokens:2", "gen_ai.operation.name:chat"
            wait_for(lambda: all(text in screen() for text in expected), 30)
        assert "Traces are not" not in gateway.log.text
