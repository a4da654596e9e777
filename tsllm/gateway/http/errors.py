"""The gateway's own errors, in the form of the API that was called."""

import json
import re
from typing import Any

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.protocols.http.errors import ErrorForm, reason_of
from tsllm.protocols.http.fields import Json
from tsllm.protocols.routes import error_form

RETRY_SECONDS = 1
# The paths that stock TorchServe has too, outside KServe v2.
_TORCHSERVE_PATH = re.compile(
    r"/models(/.*)?|/(predictions|explanations)(/[^/]+){0,2}|/invocations|/v1/models/[^/]+:(predict|explain)"
)
_TORCHSERVE_TYPES = {
    401: "InvalidKeyException",
    404: "ResourceNotFoundException",
    405: "MethodNotAllowedException",
    408: "RequestTimeoutException",
    409: "ConflictStatusException",
    429: "ServiceUnavailableException",
    503: "ServiceUnavailableException",
}
_WRONG_METHOD = "Requested method is not allowed, please refer to API document."


class TorchServeError(RequestError):
    """A refusal for which TorchServe has an exception of its own. Scripts find `kind` in the reply's "type".

    `wording` is TorchServe's message, if the other APIs get a different one.
    """

    def __init__(
        self,
        message: str,
        kind: str,
        *,
        status: int,
        param: str | None = None,
        code: str | None = None,
        wording: str | None = None,
    ) -> None:
        super().__init__(message, param, status=status, code=code)
        self.kind, self.wording = kind, wording or message


def not_registered(name: str, version: str | None = None, ours: RequestError | None = None) -> TorchServeError:
    """TorchServe's 404 for a model, or with `version` for one of its versions. `ours` has it for the other APIs."""
    if version is None:
        kind, wording = "ModelNotFoundException", f"Model not found: {name}"
    else:
        kind, wording = "ModelVersionNotFoundException", f"Model version: {version} does not exist for model: {name}"
    message, param = (str(ours), ours.param) if ours else (wording, None)
    return TorchServeError(message, kind, status=404, param=param, code="model_not_found", wording=wording)


def no_workers(name: str, version: str | None) -> RequestError:
    """TorchServe's 503, to the letter, for a version that is scaled to none."""
    which = f'{name}" Version {version}' if version else name
    message = (
        f'Model "{which}" has no worker to serve inference request. Please use scale workers API to add workers. '
        "If this is a sequence inference, please check if it is closed, or expired; or exceeds maxSequenceJobQueueSize"
    )
    return RequestError(message, status=503, code="not_ready")


def form_for(request: web.Request) -> ErrorForm:
    return error_form(request.match_info.get("route", request.path))


def error_response(request: web.Request, error: RequestError) -> web.Response:
    """A route sets request["as_torchserve"] or request["as_vllm"] where the path alone does not tell the form."""
    request["reason"] = reason_of(error)
    if error.status == 405 and request.path.startswith("/models"):
        error = TorchServeError(_WRONG_METHOD, "MethodNotAllowedException", status=405)
        request["as_torchserve"] = True
    if request.get("as_torchserve"):
        response = torchserve_response(_torchserve_object(error), error.status)
    elif request.get("as_vllm"):
        response = web.json_response(_vllm_object(error), status=error.status)
    elif "model" not in request and _TORCHSERVE_PATH.fullmatch(request.path):
        # Until the model is known, the client may expect either form, so the reply has the fields of both.
        response = torchserve_response(_torchserve_object(error) | form_for(request).body(error), error.status)
    else:
        response = web.json_response(form_for(request).body(error), status=error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def torchserve_response(value: Any, status: int = 200) -> web.Response:
    """JSON in TorchServe's layout, since shell scripts search it line by line."""
    body = f"{json.dumps(value, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace")
    return web.Response(body=body, status=status, content_type="application/json")


def _torchserve_object(error: RequestError) -> Json:
    if isinstance(error, TorchServeError):
        return {"code": error.status, "type": error.kind, "message": error.wording}
    usual = "InternalServerException" if error.status >= 500 else "BadRequestException"
    return {"code": error.status, "type": _TORCHSERVE_TYPES.get(error.status, usual), "message": str(error)}


def _vllm_object(error: RequestError) -> Json:
    kind = (
        "NotFoundError" if error.status == 404 else "InvalidUserInput" if error.status < 500 else "InternalServerError"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.status}}
