"""A thinking block's signature. It proves nothing here, but carries thinking that the client asked not to see."""

import base64
import contextlib

_PREFIX = "tsllm."


def signature(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode(errors="replace")).decode()


def hidden_in(given: str) -> str:
    """Another server's signature holds nothing that can be read."""
    if given.startswith(_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(given.removeprefix(_PREFIX)).decode()
    return ""
