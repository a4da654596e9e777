"""OpenAI's v1/chat/completions."""

from tsllm.engine.outputs import Update
from tsllm.protocols.chat.plan import start_turns
from tsllm.protocols.chat.turn import Turn
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.limits import check_reply_bytes
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.logprobs import token_text
from tsllm.protocols.openai.prompt_report import PromptReport
from tsllm.protocols.openai.schemas import ChatRequest
from tsllm.protocols.openai.writer import openai_reply
from tsllm.protocols.served import Served
from tsllm.sampling.logprobs import Logprob
from tsllm.text.tokenizer.tokenizer import Tokenizer

_FIELDS = {"text": "content", "thinking": "reasoning_content"}


def chat(served: Served, body: Json, default_max_tokens: int | None = None) -> Reply:
    request = parse(ChatRequest, body)
    writers = chat_writers(served, request, default_max_tokens)

    def reasoning_tokens() -> int:
        return sum(writer.turn.num_reasoning_tokens for writer in writers)

    reply = openai_reply(request, served.name, writers, reasoning_tokens=reasoning_tokens)
    reply.finish_reason = lambda: writers[0].turn.finish_reason
    return reply


def chat_writers(served: Served, request: ChatRequest, default_max_tokens: int | None) -> list["ChatWriter"]:
    turns, report = start_turns(served, request, default_max_tokens), None
    if request.return_token_ids or request.prompt_logprobs is not None:
        report = PromptReport(
            turns[0].choice.generation,
            served.tokenizer,
            token_ids=request.return_token_ids,
            prompt_logprobs=request.prompt_logprobs,
        )
        check_reply_bytes(report.estimated_bytes * (request.n if request.stream else 1))
    return [ChatWriter(turn, served.tokenizer, report, request.return_token_ids) for turn in turns]


class ChatWriter:
    """Encodes a turn's events as the deltas of one choice."""

    def __init__(self, turn: Turn, tokenizer: Tokenizer, report: PromptReport | None, has_token_ids: bool) -> None:
        self.turn = turn
        self.choice = turn.choice
        self.report = report
        if report:
            self.choice.is_ready = report.catch_up
        self._tokenizer, self._has_token_ids = tokenizer, has_token_ids
        self._num_calls = 0
        self._started = False
        self._is_first = turn.choice.generation.starts_text

    def deltas(self, update: Update) -> list[Json]:
        delta: Json = {}
        reason = None
        for kind, text in self.turn.events(update):
            if kind == "end":
                reason = text
            elif kind == "call":
                call = {"index": self._num_calls, "id": self.turn.call_id(self._num_calls), "type": "function"}
                delta.setdefault("tool_calls", []).append(call | {"function": {"name": text, "arguments": ""}})
                self._num_calls += 1
            elif kind == "arguments":
                calls = delta.setdefault("tool_calls", [{"index": self._num_calls - 1, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += text
            else:
                delta[_FIELDS[kind]] = delta.get(_FIELDS[kind], "") + text

        deltas: list[Json] = []
        if not self._started:
            self._started = True
            deltas.append({"delta": {"role": "assistant", "content": ""}, "finish_reason": None})
        if delta or update.logprob or reason or self._has_token_ids:
            deltas.append({"delta": delta, "finish_reason": reason})
        return deltas

    def logprobs(self, update: Update) -> Json:
        return {"content": [self._entry(update.logprob)] if update.logprob else [], "refusal": None}

    def join(self, deltas: list[Json]) -> Json:
        content, reasoning = ("".join(d["delta"].get(key, "") for d in deltas) for key in _FIELDS.values())
        calls: list[Json] = []
        for piece in (piece for delta in deltas for piece in delta["delta"].get("tool_calls", ())):
            if "id" in piece:
                calls.append({key: value for key, value in piece.items() if key != "index"})
            else:
                calls[-1]["function"]["arguments"] += piece["function"]["arguments"]
        message: Json = {"role": "assistant", "content": (content or None) if calls else content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "finish_reason": deltas[-1]["finish_reason"]}

    def _entry(self, scored: Logprob) -> Json:
        spell = self._tokenizer.first_token_bytes if self._is_first else self._tokenizer.token_bytes
        self._is_first = False
        top = [_token(spell(token_id), logprob) for token_id, logprob in scored.top.items()]
        return {**_token(spell(scored.token_id), scored.logprob), "top_logprobs": top}


def _token(data: bytes, logprob: float) -> Json:
    return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}
