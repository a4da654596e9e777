"""Errors in OpenAI's form, as the handler gives them."""

import json

from aiohttp import web

from tsllm.errors import RequestError

RETRY_SECONDS = 1


def error_json(error: RequestError) -> bytes:
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(error.status)
    kind = kind or ("server_error" if error.status >= 500 else "invalid_request_error")
    return json.dumps(
        {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
    ).encode()


def error_response(error: RequestError) -> web.Response:
    response = web.Response(body=error_json(error), status=error.status, content_type="application/json")
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
