"""A span for each request, sent to an OpenTelemetry collector. Importing this needs the extra `otel`."""

import os
import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import tsllm
from tsllm.gateway.request_record import CLIENT_GONE, RequestRecord

_CLOSE_SECONDS = 2.0  # for the last spans; the SDK would wait 30 for a collector that is down
_OPERATIONS_BY_API = {
    **dict.fromkeys(("v1/chat/completions", "v1/responses", "v1/messages"), "chat"),
    "v1/completions": "text_completion",
    "v1/embeddings": "embeddings",
    **dict.fromkeys(("v1/rerank", "v2/rerank", "rerank"), "rerank"),
    **dict.fromkeys(("v1/classify", "classify"), "classify"),
    **dict.fromkeys(("v1/score", "score"), "score"),
}
_OPERATIONS_BY_TASK = {"generate": "text_completion", "embed": "embeddings", "rerank": "rerank", "classify": "classify"}


class Tracing:
    """A span is made when its request has ended. A thread of the SDK sends it, from a queue that drops when full."""

    def __init__(self, url: str) -> None:
        ours = Resource.create({"service.name": "tsllm", "service.version": tsllm.__version__})
        resource = ours.merge(OTELResourceDetector().detect())  # so that OTEL_SERVICE_NAME wins
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        delay = None if "OTEL_BSP_SCHEDULE_DELAY" in os.environ else 1000
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url), schedule_delay_millis=delay))
        self._tracer = self._provider.get_tracer("tsllm", tsllm.__version__)

    def add(self, record: RequestRecord) -> str:
        """Returns the id of the request's trace."""
        context = Context()
        if parent := record.parent:
            ids = int(parent.trace_id, 16), int(parent.span_id, 16)
            remote = trace.SpanContext(*ids, is_remote=True, trace_flags=trace.TraceFlags(parent.flags))
            context = trace.set_span_in_context(trace.NonRecordingSpan(remote), context)
        operation = _OPERATIONS_BY_API.get(record.api) if record.api else _OPERATIONS_BY_TASK.get(record.task or "")
        words = (operation, record.adapter or record.model) if operation else (record.method, _route(record))
        attributes = _http_attributes(record) | (_gen_ai_attributes(record, operation) if operation else {})
        span = self._tracer.start_span(
            " ".join(filter(None, words)),
            context,
            trace.SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=record.started_ns,
        )
        if _is_fault(record):
            span.set_status(trace.StatusCode.ERROR)
        span.end(record.started_ns + int(record.seconds * 1e9))
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, name="tsllm-traces", daemon=True)
        closing.start()
        closing.join(_CLOSE_SECONDS)


def _route(record: RequestRecord) -> str | None:
    return record.route if record.route.startswith("/") else None


def _is_fault(record: RequestRecord) -> bool:
    """For a server's span a 4xx is no error, but a stream that breaks after its 200 is."""
    has_failed = record.failure == "worker lost" or (record.failure is None and record.error is not None)
    return record.status >= 500 or (record.status < 400 and has_failed)


def _http_attributes(record: RequestRecord) -> dict[str, Any]:
    error = record.error or (record.failure or "").replace(" ", "_") or None
    return {
        "http.request.method": "_OTHER" if record.method == "OTHER" else record.method,
        "http.route": _route(record),
        "http.response.status_code": None if record.status == CLIENT_GONE else record.status,
        "client.address": record.address,
        "error.type": error or (str(record.status) if record.status >= 400 else None),
        "tsllm.request.id": record.id,
        "tsllm.key": record.client or None,
        "tsllm.replica": record.replica,
    }


def _gen_ai_attributes(record: RequestRecord, operation: str) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "tsllm",
        "gen_ai.request.model": record.adapter or record.model,
    }
    if (done := record.finished) and (done.prompt_tokens or done.output_tokens):
        attributes |= {
            "gen_ai.response.model": done.model,
            "gen_ai.response.id": done.reply_id,
            "gen_ai.usage.input_tokens": done.prompt_tokens,
            "tsllm.queue_seconds": done.queue_seconds,
        }
        if operation in ("chat", "text_completion"):
            attributes |= {
                "gen_ai.usage.output_tokens": done.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": done.cached_tokens,
                "gen_ai.response.finish_reasons": [done.finish_reason] if done.finish_reason else None,
                "gen_ai.response.time_to_first_chunk": done.first_token_seconds,
            }
    return attributes
