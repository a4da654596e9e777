"""Each API's form of an error, for the handler and the gateway alike."""

import http.client
import re
from collections.abc import Callable
from typing import NamedTuple

from tsllm.errors import RequestError
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.reply import END_OF_EVENTS, data_events, named_events

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class ErrorForm(NamedTuple):
    body: Callable[[RequestError], Json]
    event: Callable[[RequestError], bytes]  # ends a stream that has begun


def error_object(error: RequestError) -> Json:
    kind = _TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def reason_of(error: RequestError) -> str:
    """A word for the log. The message may quote a user, and the name of an unknown field is a user's text too."""
    field = (error.param or "").partition(".")[0]
    reason = error.code or (field and f"invalid_{field}") or http.client.responses.get(error.status, "error")
    return re.sub(r"\W", "_", reason.lower(), flags=re.ASCII)[:60]


def responses_error_event(error: RequestError, sequence_number: int = 0) -> Json:
    """The API has the fields at the top, and the openai client raises only if they are under "error"."""
    nested = error_object(error)
    return {**nested["error"], "type": "error", "sequence_number": sequence_number, **nested}


def _anthropic_object(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    inner: Json = {"type": kind, "message": str(error)}
    if error.overflow:  # at exactly these words Claude Code compacts its history, by as much as the numbers say
        inner["message"] = "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    if error.param == "thread":  # at this code the SDK's tool runner sends whole conversations instead
        inner["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": inner}


OPENAI = ErrorForm(error_object, lambda error: data_events([error_object(error)]) + END_OF_EVENTS)
RESPONSES = ErrorForm(error_object, lambda error: named_events([responses_error_event(error)]))
ANTHROPIC = ErrorForm(_anthropic_object, lambda error: named_events([_anthropic_object(error)]))
KSERVE_V2 = ErrorForm(lambda error: {"error": str(error)}, OPENAI.event)
TGI = ErrorForm(error_object, lambda error: data_events([{"error": str(error), "error_type": "generation"}]))
