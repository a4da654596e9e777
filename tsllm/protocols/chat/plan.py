"""Plans the reply to a chat request from any API: its prompt, its grammar constraint and its parser."""

import functools
from collections.abc import Callable
from dataclasses import replace

from tsllm.errors import RequestError
from tsllm.protocols.chat.conversation import render
from tsllm.protocols.chat.output_format import output_format
from tsllm.protocols.chat.tool_choice import MAX_REQUIRED_CALLS, ToolPlan
from tsllm.protocols.chat.turn import Turn
from tsllm.protocols.openai.schemas import ChatRequest
from tsllm.protocols.served import Served
from tsllm.sampling.params import SamplingParams
from tsllm.structured.call_grammar import compile_calls, is_allowed_call
from tsllm.structured.reply_constraint import ReplyConstraint, ReplyRules
from tsllm.text.parsers.assistant import AssistantParser, CallRules
from tsllm.text.parsers.dialects import BARE_JSON
from tsllm.text.parsers.events import Parser
from tsllm.text.parsers.markers import MarkedSpan
from tsllm.text.parsers.response_template import ResponseTemplateParser
from tsllm.text.parsers.syntax import Calls, markup_of
from tsllm.text.templates.chat_format import NAME_THE_DIALECT, UNKNOWN_DIALECT, ChatPrompt


def start_turns(served: Served, request: ChatRequest, default_max_tokens: int | None = None) -> list[Turn]:
    """Create a Turn for each of the request's `n` choices."""
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    dialect, plan = served.chat_format.dialect, ToolPlan.of(request)
    if plan.functions and not plan.required and dialect.name is None:
        message = f'{UNKNOWN_DIALECT} So tool_choice must be "required", "none" or one function. {NAME_THE_DIALECT}'
        raise RequestError(message, "tool_choice", code="unknown_tool_dialect")
    prompt = render(served, request)
    rules = _rules(served, request, plan, prompt)
    syntax = (dialect.calls or (BARE_JSON if rules.calls else None)) if request.tools else None
    make_parser, markup = _parser(served, request, plan, prompt, rules, syntax)
    params = served.sampling_params(
        request,
        logprobs=request.top_logprobs if request.logprobs else None,
        kept_special_tokens=served.added_tokens_in(markup),
    )
    if syntax and not plan.functions:
        params = _without_calls(served, params, syntax)
    is_constrained = bool(rules.format or rules.calls) or rules.thinking_budget is not None
    choices = served.choices(
        served.truncated(served.model.encode_chat(prompt), request, params.max_tokens),
        params,
        request,
        default_max_tokens=default_max_tokens,
        constraint=(lambda: ReplyConstraint(rules, served.grammars, served.tokenizer)) if is_constrained else None,
        ends_by_format=not rules.is_free,
    )
    if prompt.starts_reply and rules.is_free:  # under a format, a first space is the format's own
        for choice in choices:
            choice.generation.start_text()
    thinking = dialect.thinking
    # Stop strings apply only after the thinking, unless one of them is a thinking marker itself.
    if (prompt.is_thinking or prompt.may_think) and not {thinking.open, thinking.close} & set(params.stop):
        for choice in choices:
            choice.generation.thinking = MarkedSpan(thinking.open, thinking.close, is_open=prompt.is_thinking)
    return [Turn(choice, make_parser, plan.most_calls) for choice in choices]


def _rules(served: Served, request: ChatRequest, plan: ToolPlan, prompt: ChatPrompt) -> ReplyRules:
    dialect = served.chat_format.dialect
    budget = request.thinking_token_budget if prompt.is_thinking or prompt.may_think else None
    answer = None if plan.required else output_format(served.grammars, request)
    rules = ReplyRules(dialect.thinking, prompt.is_thinking, prompt.may_think, budget, answer)
    if plan.functions and (plan.required or answer):
        syntax = dialect.calls or BARE_JSON
        most_calls = plan.most_calls or MAX_REQUIRED_CALLS
        return replace(rules, calls=compile_calls(served.grammars, syntax, plan.functions, most_calls))
    if plan.is_enforced and dialect.calls:
        syntax = dialect.calls
        starts = syntax.starts([function.name for function in plan.functions])
        triggers = (*syntax.markers, *(start for start in starts if not start.startswith(syntax.markers)))
        calls = compile_calls(served.grammars, syntax, plan.functions, plan.most_calls)
        return replace(rules, calls=calls, triggers=triggers)
    return rules


def _parser(
    served: Served, request: ChatRequest, plan: ToolPlan, prompt: ChatPrompt, rules: ReplyRules, syntax: Calls | None
) -> tuple[Callable[[], Parser], str]:
    """Return a factory for the reply's parser, and the markup that the parser looks for."""
    dialect = served.chat_format.dialect
    schemas = {tool.function.name: tool.function.parameters for tool in request.tools}
    admits = functools.partial(is_allowed_call, served.grammars, plan.functions) if plan.is_enforced else None
    if (shipped := dialect.shipped) and rules.is_free and not syntax:
        return functools.partial(ResponseTemplateParser, shipped, prompt.text, schemas, admits), shipped.markup
    # If a grammar constrains the whole reply, text that looks like markup is part of the format.
    may_have_markup = rules.is_free or prompt.is_thinking or prompt.may_think or bool(dialect.thinking.frames)
    thinking = dialect.thinking if may_have_markup else None
    calls = syntax if rules.is_free or rules.calls else None
    call_rules = None
    if calls and admits and rules.triggers:
        call_rules = CallRules(calls.starts([function.name for function in plan.functions]), admits)
    make_parser = functools.partial(
        AssistantParser,
        thinking,
        calls,
        schemas,
        is_thinking=prompt.is_thinking,
        verbatim=not rules.is_free,
        rules=call_rules,
    )
    return make_parser, markup_of(dialect.thinking) + (markup_of(calls) if calls else "")


def _without_calls(served: Served, params: SamplingParams, syntax: Calls) -> SamplingParams:
    """Ban the tokens that open a call, for tool_choice "none". The parser drops a call with a multi-token marker."""
    added = served.tokenizer.added_ids
    banned = {added[marker]: -100.0 for marker in syntax.markers if marker in added}
    return replace(params, logit_bias=banned | dict(params.logit_bias))
