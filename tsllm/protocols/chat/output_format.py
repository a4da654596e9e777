"""Compiles a request's output format, from `response_format`, `structured_outputs` or a `guided_*` option."""

import functools
from typing import Any

from tsllm.errors import RequestError
from tsllm.protocols.http.fields import required
from tsllm.protocols.openai.schemas import GeneratingRequest
from tsllm.structured.grammar import Grammar, GrammarCompiler


def output_format(compiler: GrammarCompiler, request: GeneratingRequest) -> Grammar | None:
    enforced = functools.partial(_whole_schema, compiler)
    asked: list[tuple[Any, Any, str]] = [
        (enforced, request.guided_json, "guided_json"),
        (compiler.regex, request.guided_regex, "guided_regex"),
        (compiler.choice, request.guided_choice, "guided_choice"),
        (compiler.grammar, request.guided_grammar, "guided_grammar"),
    ]
    if outputs := request.structured_outputs:
        asked += [
            (enforced, outputs.json_schema, "structured_outputs.json"),
            (
                compiler.json_schema,
                {"type": "object"} if outputs.json_object else None,
                "structured_outputs.json_object",
            ),
            (compiler.regex, outputs.regex, "structured_outputs.regex"),
            (compiler.choice, outputs.choice, "structured_outputs.choice"),
            (compiler.grammar, outputs.grammar, "structured_outputs.grammar"),
        ]
    if (form := request.response_format) and form.type != "text":
        if form.type == "json_schema":
            required(form.json_schema, "response_format.json_schema")
        schema = form.json_schema.definition if form.json_schema else {"type": "object"}
        strict = bool(form.json_schema and form.json_schema.strict)
        asked.append((functools.partial(compiler.json_schema, strict=strict), schema, "response_format"))
    asked = [entry for entry in asked if entry[1] is not None]
    if len(asked) > 1:
        raise RequestError(f"Give one output format, not both {asked[0][2]} and {asked[1][2]}.", asked[1][2])
    return next((compile_one(source, param) for compile_one, source, param in asked), None)


def _whole_schema(compiler: GrammarCompiler, schema: dict[str, Any], param: str) -> Grammar:
    """Compile a schema that must be enforced in full, as vLLM's options promise.

    OpenAI's response_format promises that only with `strict`.
    """
    try:
        return compiler.json_schema(schema, param, strict=True)
    except RequestError as error:
        compiler.json_schema(schema, param)  # which raises if no advice would help
        advice = "Take that out of the schema, or send it as a response_format without strict to enforce the rest."
        raise RequestError(f"{str(error).rstrip('. ')}. {advice}", param) from None
