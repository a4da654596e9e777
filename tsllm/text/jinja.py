"""The Jinja that chat templates are written for.

transformers has the same, but importing it would add half a second to every build and every start, and an
archive would depend on its internals. The tests hold the two to the same output.
"""

import functools
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _Generation(Extension):
    """Marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 - as Extension declares it

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """A private attribute, such as __html__, would be called by code outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _namespace(*given: Any, **more: Any) -> Namespace:
    namespace = _Namespace()
    for name, value in dict(*given, **more).items():
        namespace[name] = value
    return namespace


def _dict(*given: Any, **more: Any) -> dict[Any, Any]:
    return dict(*given, **more)


vars(_dict)["fromkeys"] = dict.fromkeys


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


# Functions in place of Jinja's classes, whose unbound methods would let a template change what it is given.
_GLOBALS: dict[str, Callable[..., Any]] = {
    "dict": _dict,
    "namespace": _namespace,
    "raise_exception": _refuse,
    "strftime_now": lambda form: datetime.now().strftime(form),
}


@functools.lru_cache(16)
def compile_template(source: str) -> Template:
    extensions = [_Generation, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(_GLOBALS)
    return environment.from_string(source)
