"""The grammar of tool calls in a model's own syntax, with each function's arguments held to its schema."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tsllm.errors import RequestError
from tsllm.structured.grammar import Grammar, GrammarCompiler, json_rule, within_limit
from tsllm.text.parsers.schema_types import SchemaType
from tsllm.text.parsers.syntax import PYTHON_CONSTANTS, Calls, Pairs, fill

MAX_SCHEMAS_BYTES = 1_000_000  # of all the tools that are enforced

_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "nullable"}
)
_MOST_COPIED_BYTES = 200_000  # a pair that has a reference needs its own copy of the definitions
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


class Signature(NamedTuple):
    name: str
    parameters: dict[str, Any] | None
    strict: bool

    @property
    def schema(self) -> dict[str, Any]:
        """Unless the parameters say otherwise, a function takes only the arguments that they list."""
        schema = self.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return {"type": "object", **closed, **schema}


def compile_calls(
    compiler: GrammarCompiler, syntax: Calls, functions: Sequence[Signature], most_calls: int | None
) -> Grammar:
    """Compile the grammar of one or more calls, from `syntax.begin` to `syntax.end`."""
    size = sum(len(within_limit(json.dumps(function.parameters), "tools")) for function in functions)
    if size > MAX_SCHEMAS_BYTES:
        raise RequestError(f"The tools' schemas take {size} bytes, and the limit is {MAX_SCHEMAS_BYTES}.", "tools")
    rules = _Rules(compiler)
    arguments = [rules.arguments(function, syntax.pairs) for function in functions]

    def call(before: str) -> str:
        """One literal holds what precedes the name too, since llguidance's lexer never backtracks."""
        options = (
            f"{rules.head(before + head, function.name)} {own}"
            for function, own in zip(functions, arguments, strict=True)
            for head in syntax.heads
        )
        return rules.add(" | ".join(options))

    more = ""
    if syntax.between is not None and most_calls != 1:
        repeats = "*" if most_calls is None else f"{{0,{most_calls - 1}}}"
        more = call(syntax.tail + syntax.between) + repeats
    start = f"start: {call(syntax.begin)} {more} {compiler.literal(syntax.tail + syntax.end)}"
    return compiler.lark("\n".join([start, *rules.lines]), "tools")


def is_allowed_call(compiler: GrammarCompiler, functions: Sequence[Signature], name: str, arguments: str) -> bool:
    """Validate a call that no grammar constrained: it must name one of `functions`, and match its schema if strict."""
    function = next((function for function in functions if function.name == name), None)
    if function is None or not function.strict:
        return function is not None
    try:
        given = json.loads(arguments)
        ordered = {key: given[key] for key in function.schema.get("properties", ()) if key in given} | given
    except (ValueError, TypeError):
        return False
    grammar = compiler.lark(f"start: {json_rule(function.schema, strict=True)}", "tools")
    return grammar.try_advance(compiler.tokens(json.dumps(ordered, ensure_ascii=False))) and grammar.is_accepting


class _Rules:
    """A grammar in Lark's notation. Each method returns an expression for use in other rules."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self.lines = ["TEXT: /(?s:.+)/", "CALL_ID: /[A-Za-z0-9]{1,9}/"]
        self._compiler = compiler
        self._literal = compiler.literal

    def add(self, body: str, attribute: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{attribute}: {body}")
        return name

    def head(self, form: str, name: str) -> str:
        return " CALL_ID ".join(self._literal(fill(part, name=name)) for part in form.split("{id}"))

    def arguments(self, function: Signature, pairs: Pairs | None) -> str:
        """The rule for a function's arguments.

        If the schema cannot be enforced pair by pair, it is enforced as a JSON object, which every dialect's parser
        accepts.
        """
        schema = function.schema
        properties, required = schema.get("properties"), schema.get("required") or []
        is_simple = schema.keys() <= _OBJECT_KEYWORDS and schema.get("additionalProperties") is False
        text = json.dumps(schema)
        is_small = text.count('"$ref"') * len(text) < _MOST_COPIED_BYTES
        if pairs and is_simple and is_small and isinstance(properties, dict) and isinstance(required, list):
            written = {key: self._pair(key, function, pairs) for key in properties}
            if all(written.values()) and all(isinstance(key, str) and key in written for key in required):
                listed = self._some_of([(pair, key in required) for key, pair in written.items()], pairs.between)
                return f"{self._literal(pairs.open)} {listed} {self._literal(pairs.close)}"
        return self.add(json_rule(schema, strict=function.strict))

    def _some_of(self, pairs: list[tuple[str, bool]], between: str) -> str:
        """The pairs in their order, with the optional ones perhaps left out."""
        first = rest = self.add('""')
        for pair, is_required in reversed(pairs):
            first = self.add(f"{pair} {rest}" + ("" if is_required else f" | {first}"))
            rest = self.add(f"({self._literal(between)} {pair}){'' if is_required else '?'} {rest}")
        return first

    def _pair(self, key: str, function: Signature, pairs: Pairs) -> str:
        """A key with its value, or the empty string if they cannot be enforced in this syntax."""
        root = function.schema
        schema = root["properties"][key]
        if not isinstance(schema, dict) or not key.replace("-", "_").isidentifier():
            return ""
        schema_type = SchemaType([schema], root)
        if pairs.quote is None or not schema_type.allows("string"):
            return self._json_pair(key, schema, function, pairs)
        if pairs.after and not schema_type.types <= {"string", "null"}:
            return ""  # a bare 42 would not be read as a string
        options = []
        for alternative in schema_type.alternatives:
            if SchemaType([alternative]).types - {"null"} - {"string"} or not SchemaType([alternative]).types:
                return ""
            options += self._string_values(key, alternative, pairs)
        if "null" in schema_type.types:
            options.append(self._literal(f"{pairs.before(key, is_string=False)}null{pairs.after}"))
        is_constrained_outside = len(schema_type.alternatives) > 1 and not schema.keys() <= _ANNOTATIONS | {"anyOf"}
        return self.add(" | ".join(options)) if options and all(options) and not is_constrained_outside else ""

    def _json_pair(self, key: str, schema: dict[str, Any], function: Signature, pairs: Pairs) -> str:
        root = function.schema
        if '"$ref"' in json.dumps(schema):
            text = json.dumps(root)
            if text.count('"$ref": "') != sum(text.count(f'"$ref": "#/{name}/') for name in _DEFINITIONS):
                return ""
            schema = schema | {name: root[name] for name in _DEFINITIONS if name in root}
        value = self.add(json_rule(schema, strict=function.strict))
        if pairs.quote is None and schema.keys() <= _ANNOTATIONS | {"type", "anyOf"}:
            plain = [each for each in SchemaType([schema], root).alternatives if each.keys() <= _ANNOTATIONS | {"type"}]
            types = SchemaType(plain).types
            words = [*["true", "false"] * ("boolean" in types), *["null"] * ("null" in types)]
            value = self.add(" | ".join([value, *(self._literal(PYTHON_CONSTANTS[word]) for word in words)]))
        return f"{self._literal(pairs.before(key, is_string=False))} {value} {self._literal(pairs.after)}"

    def _string_values(self, key: str, schema: dict[str, Any], pairs: Pairs) -> list[str]:
        before, after = f"{pairs.before(key, is_string=True)}{pairs.quote}", f"{pairs.quote}{pairs.after}"
        if schema.get("type") == "null":
            return []
        if not schema.keys() <= _ANNOTATIONS | {"type", "enum", "const"}:
            return [""]
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            return [self._literal(before + value + after) for value in values if isinstance(value, str)]
        tag = after.strip()
        ending = self._compiler.split(tag)[0]
        if isinstance(ending, int):
            return [f"{self._literal(before)} TEXT? {self._literal(after.lstrip())}"]
        text = self.add(f"/(?s:.*)/ {json.dumps(ending, ensure_ascii=False)}", "[lazy]")
        return [f"{self._literal(before)} {text} {self._literal(after.lstrip().removeprefix(ending))}"]
