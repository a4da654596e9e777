"""Errors in OpenAI's form, as the handler gives them."""

import json

from aiohttp import web

from tsllm.errors import RequestError
from tsllm.protocols.reply import error_object

RETRY_SECONDS = 1
_OWN_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_json(error: RequestError) -> bytes:
    body = error_object(error)
    body["error"]["type"] = _OWN_TYPES.get(error.status, body["error"]["type"])
    return json.dumps(body).encode()


def error_response(error: RequestError) -> web.Response:
    response = web.Response(body=error_json(error), status=error.status, content_type="application/json")
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
