"""How a request's fields are read.

One rule covers those that tsllm does not implement. A field that changes nothing in the result is accepted, and
one that would change it is refused by name.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.foreign_fields import changes_nothing

Json = dict[str, Any]
_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a million wrong items would make a million errors


class Object(BaseModel):
    """Null is the same as absent, 8.0 is the same as 8, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)
    without_effect: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # by field, the values that mean the same as leaving it out

    @model_validator(mode="before")
    @classmethod
    def _plain(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ignored = ("cache_control", *cls.without_effect)
        return {
            key: _whole(item)
            for key, item in value.items()
            if item is not None and key not in ignored and item not in cls.neutral.get(key, ())
        }


class OpenObject(Object):
    """An object that clients copy from replies, with fields of their own."""

    model_config = ConfigDict(extra="ignore")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else value


Request = TypeVar("Request", bound=Object)


def parse(schema: type[Request], body: Json) -> Request:
    def asks_nothing(key: str) -> bool:
        if key in schema.model_fields:
            return False
        if key in schema.neutral and isinstance(body[key], bool):  # the schema's own value replaces the usual one
            return body[key] in schema.neutral[key]
        return changes_nothing(key, body)

    try:
        return schema.model_validate({key: value for key, value in body.items() if not asks_nothing(key)})
    except ValidationError as invalid:
        # Of a union's branches, the one that got furthest is the one that was meant.
        error = max(invalid.errors(include_url=False)[:100], key=lambda error: len(error["loc"]))
    steps = [str(step)[:64] for step in error["loc"] if not _names_a_type(step)]
    param = ".".join(steps)
    if error["type"] == "extra_forbidden":
        raise unsupported(param)
    if error["type"] == "missing":
        raise RequestError(f"{param} is required.", param)
    raise RequestError(f"{param}: {error['msg']}, not {shown(error['input'])}.", param)


def unsupported(param: str, reason: str = "") -> RequestError:
    message = f"The option {shown(param)} is not supported. {reason}"
    return RequestError(message.rstrip(), param, code="unsupported_parameter")


def required(value: Any, param: str) -> Any:
    """For a field that only some kinds of an object must have."""
    if value is None:
        raise RequestError(f"{param} is required.", param)
    return value


@contextlib.contextmanager
def spelled(names: Mapping[str, str]) -> Iterator[None]:
    """For a request that was translated into a chat request, give errors the field names of the client's API."""
    try:
        yield
    except RequestError as error:
        pattern = re.compile(rf"^(?:{'|'.join(names)})\b|\b(?:{'|'.join(name for name in names if '_' in name)})\b")
        message, param = (pattern.sub(lambda found: names[found[0]], text) for text in (str(error), error.param or ""))
        error.args, error.param = (message,), param or None
        raise


def _names_a_type(step: int | str) -> bool:
    return isinstance(step, str) and (step in ("str", "ToolChoice") or "[" in step)
