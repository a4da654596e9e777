"""OpenAI's v1/chat/completions."""

import secrets
import string

from tsllm.engine.outputs import Update
from tsllm.errors import RequestError
from tsllm.protocols.conversation import render
from tsllm.protocols.openai_reply import Json, openai_reply, token_text
from tsllm.protocols.reply import Choice, Reply
from tsllm.protocols.schemas import ChatRequest, parse
from tsllm.protocols.served import Served
from tsllm.protocols.tool_choice import ToolPlan
from tsllm.sampling.grammar import Grammar
from tsllm.sampling.logprobs import Logprob
from tsllm.text import tool_calls
from tsllm.text.assistant import END_THINK, THINK, AssistantParser
from tsllm.text.tokenizer import Tokenizer


def chat(served: Served, body: Json, default_max_tokens: int | None = None) -> Reply:
    request = parse(ChatRequest, body)
    return openai_reply(request, served.name, chat_writers(served, request, default_max_tokens), chat=True)


def chat_writers(served: Served, request: ChatRequest, default_max_tokens: int | None) -> list["ChatWriter"]:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    plan = ToolPlan.of(request)
    prompt = render(served, request)
    ids = served.input_processor.encode(prompt, add_special_tokens=False)

    form = None
    grammar: Grammar | None
    if plan.required:
        grammar, form = served.grammars.json_schema(plan.schema(), "tools"), tool_calls.BARE_JSON
    elif (grammar := served.grammar_for(request)) and plan.functions:
        raise RequestError(
            'An output format leaves no way to call a tool. Set tool_choice to "none" or "required".', "tool_choice"
        )
    elif plan.functions:
        form = tool_calls.FORMATS.get(served.settings.tool_call_parser)
        form = form or tool_calls.format_for(served.chat_template.source(tools=True) or "")

    params = request.sampling_params(
        logprobs=request.top_logprobs if request.logprobs else None,
        kept_special_tokens=(THINK, END_THINK, *(form.special_tokens if form else ())),
    )
    names = {function.name for function in plan.functions}
    thinking = grammar is None and prompt.rstrip().endswith(THINK)  # some templates open it for the model
    return [
        ChatWriter(
            choice,
            served.tokenizer,
            AssistantParser(form, names, may_think=grammar is None, thinking=thinking),
            plan.several,
        )
        for choice in served.choices(ids, params, n=request.n, default_max_tokens=default_max_tokens, grammar=grammar)
    ]


class ChatWriter:
    def __init__(self, choice: Choice, tokenizer: Tokenizer, parser: AssistantParser, several_calls: bool) -> None:
        self.choice = choice
        self._tokenizer = tokenizer
        self._parser = parser
        self._most_calls = None if several_calls else 1
        self._started = False

    def deltas(self, update: Update) -> list[Json]:
        parts = self._parser.push(update.text, last=update.finish_reason is not None)
        calls = [
            {"index": index, "id": _call_id(), "type": "function", "function": call._asdict()}
            for index, call in enumerate(parts.calls[: self._most_calls])
        ]
        delta = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        delta = {key: value for key, value in delta.items() if value}
        logprobs = update.logprob and {"content": [self._entry(update.logprob)], "refusal": None}
        reason = "tool_calls" if calls and update.finish_reason == "stop" else update.finish_reason

        deltas: list[Json] = []
        if not self._started:
            self._started = True
            deltas.append({"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None})
        if delta or logprobs or reason:
            deltas.append({"delta": delta, "logprobs": logprobs, "finish_reason": reason})
        return deltas

    def join(self, deltas: list[Json]) -> Json:
        content, reasoning = (
            "".join(d["delta"].get(key, "") for d in deltas) for key in ("content", "reasoning_content")
        )
        calls = deltas[-1]["delta"].get("tool_calls")
        message: Json = {"role": "assistant", "content": (content or None) if calls else content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [{key: value for key, value in call.items() if key != "index"} for call in calls]
        logprobs = None
        if self.choice.generation.params.logprobs is not None:
            entries = [entry for delta in deltas if delta["logprobs"] for entry in delta["logprobs"]["content"]]
            logprobs = {"content": entries, "refusal": None}
        return {"message": message, "logprobs": logprobs, "finish_reason": deltas[-1]["finish_reason"]}

    def _entry(self, scored: Logprob) -> Json:
        top = [self._token(*alternative) for alternative in scored.top.items()]
        return {**self._token(scored.token_id, scored.logprob), "top_logprobs": top}

    def _token(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token_id)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}


def _call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id when the call comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
