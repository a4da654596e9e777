"""The Jinja that chat templates are written for.

transformers has the same, but importing it would add half a second to every build and every start, and an
archive would depend on its internals. The tests hold the two to the same output.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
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


_CUTTING = ("replace", "split", "rsplit", "partition", "rpartition", "removeprefix", "removesuffix")
_STRIPPING = ("strip", "lstrip", "rstrip", "trim")


class Literals(NamedTuple):
    """What a template spells out."""

    texts: frozenset[str] = frozenset()  # its strings, and its text outside of tags
    words: frozenset[str] = frozenset()  # its variables and attributes, and those of its strings that are one word
    cuts: frozenset[str] = frozenset()  # the strings at which it splits a text, or that it replaces or strips


@functools.lru_cache(16)
def compile_template(source: str) -> Template:
    return _environment().from_string(source)


@functools.lru_cache(16)
def literals_of(*sources: str) -> Literals:
    """A template that does not parse has none."""
    found: list[nodes.Node] = []
    for source in sources:
        with contextlib.suppress(TemplateSyntaxError):
            found += _environment().parse(source).find_all(nodes.Expr)
    texts, names, cuts = _strings(found), set[str](), set[str]()
    for node in found:
        if isinstance(node, nodes.TemplateData):
            texts.add(node.data)
        elif isinstance(node, nodes.Name | nodes.Getattr):
            names.add(node.name if isinstance(node, nodes.Name) else node.attr)
        elif isinstance(node, nodes.Filter | nodes.Call) and _called(node) in _CUTTING:
            # What it cuts at may be in a variable, and so be any of its strings.
            cuts |= _strings(node.args[:1]) or (_strings(found) if node.args else set())
        elif isinstance(node, nodes.Filter | nodes.Call) and _called(node) in _STRIPPING:
            cuts.update(*("".join(text.split()) for text in _strings(node.args)))
    return Literals(frozenset(texts), frozenset(names.union(filter(str.isidentifier, texts))), frozenset(cuts))


def _called(node: nodes.Filter | nodes.Call) -> str:
    return node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")


def _strings(found: Iterable[nodes.Node]) -> set[str]:
    return {node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str)} - {""}


def _environment() -> ImmutableSandboxedEnvironment:
    extensions = [_Generation, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals.update(_GLOBALS)
    return environment
