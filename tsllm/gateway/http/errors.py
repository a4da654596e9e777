"""The gateway's own errors, in the form of the API that was called."""

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.protocols.http.errors import ErrorForm, reason_of
from tsllm.protocols.routes import error_form

RETRY_SECONDS = 1


def form_for(request: web.Request) -> ErrorForm:
    return error_form(request.match_info.get("route", request.path))


def error_response(request: web.Request, error: RequestError) -> web.Response:
    request["reason"] = reason_of(error)
    response = web.json_response(form_for(request).body(error), status=error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
