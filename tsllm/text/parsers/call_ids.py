"""Makes the tool call ids that clients see, and recovers the model's own id from one.

A model's own id is not good enough for a client: it may be as short as "0", and may repeat in the next turn. So the
client gets a random id with the model's embedded in it, such as Xk3mP9qLa_as_0.
"""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tsllm.text.parsers.syntax import Calls, fill

_CARRYING = re.compile(r"(?:toolu_)?[A-Za-z0-9]{9}_as_([\w-]{1,64})", re.ASCII)
# The form in which other servers return Kimi's ids.
_NUMBERED = re.compile(r"functions\.[\w.-]+:([0-9]{1,9})", re.ASCII)


def new_call_id(written: str = "") -> str:
    """A unique id that embeds `written`, if given. Its random part is nine letters and digits, as Mistral expects."""
    own = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return both if _CARRYING.fullmatch(both := f"{own}_as_{written}") else own


def written_id(call_id: object) -> str:
    """The model's part of a client's id, or the empty string."""
    found = _CARRYING.fullmatch(str(call_id)) or _NUMBERED.fullmatch(str(call_id))
    return found[1] if found else ""


class PastCalls:
    """Gives one conversation's calls, in their order, the ids that their model wrote or would have written."""

    def __init__(self, syntax: Calls) -> None:
        self._syntax = syntax
        self._count = 0
        self._restored: dict[str, str] = {}  # by the client's id

    def for_template(self, call: Mapping[str, Any]) -> dict[str, Any]:
        given, form = call.get("id"), self._syntax.id_form
        own = written_id(given) or (str(self._count) if self._syntax.numbers_calls else "")
        self._count += 1
        if not (form and own):
            return dict(call)
        restored = self._restored[str(given)] = fill(form, name=call["function"]["name"], id=own)
        return {**call, "id": restored}

    def result_for_template(self, result: Mapping[str, Any]) -> dict[str, Any]:
        restored = self._restored.get(str(result.get("tool_call_id")))
        return {**result, "tool_call_id": restored} if restored else dict(result)

    def as_text(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that drops calls."""
        functions = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        first, self._count = self._count, self._count + len(calls)
        return self._syntax.write(functions, [written_id(call.get("id")) for call in calls], first)
