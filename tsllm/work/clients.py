"""Which client the current work is for. Caches are kept apart by it, since a hit shows what someone sent before."""

import secrets
from contextvars import ContextVar, Token

_client: ContextVar[str | None] = ContextVar("client", default=None)
_seen: set[str] = set()  # two at most, which is enough to know that there are several


def enter_client(name: str) -> Token[str | None]:
    """`name` is that of the request's API key, and empty if the server has no keys."""
    if name and len(_seen) < 2:  # the gateway's own calls have no key either
        _seen.add(name)
    return _client.set(name)


def leave_client(token: Token[str | None]) -> None:
    _client.reset(token)


def current_client() -> str:
    """A thread that a handler started has no request's context, and might be working for any client.

    Once the process has served several, each call from such a thread gets a new name, and so shares nothing. Until
    then it is named after the one client, since prefixes on disk are shared with processes that have served another.
    """
    if (name := _client.get()) is not None:
        return name
    if len(_seen) > 1:
        return f"unknown {secrets.token_hex(16)}"
    return f"a thread of {min(_seen)}" if _seen else ""


def fair_priority(asked: int) -> int:
    """Once there are several clients, one may still put its own requests last, but not ahead of another's."""
    return max(asked, 0) if len(_seen) > 1 else asked


def salted(key: bytes, client: str) -> bytes:
    """A cache's key for one client. The length in front keeps any two pairs of key and client apart."""
    name = client.encode()
    return b"%d:%s%s" % (len(name), name, key)
