"""What a reply says about its prompt: vLLM's `prompt_token_ids` and `prompt_logprobs`, and OpenAI's `echo`."""

from collections.abc import Iterable, Iterator

from tsllm.engine.generation import Generation
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.json_list import JsonList
from tsllm.protocols.http.limits import LOGPROB_BYTES, RANKED_LOGPROB_BYTES, TOKEN_ID_BYTES
from tsllm.protocols.openai.logprobs import LOGPROB_LISTS, logprob_row
from tsllm.sampling.logprobs import Logprob
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_LOOK_BACK = 4  # tokens, for the start of a character


class PromptReport:
    """Shared by a prompt's choices. `scorer` is the one generation that computes its log-probabilities.

    `prompt_logprobs` and `echo_logprobs` are numbers of alternatives, and the scorer has the larger.
    """

    def __init__(
        self,
        scorer: Generation,
        tokenizer: Tokenizer,
        *,
        token_ids: bool,
        prompt_logprobs: int | None,
        echo: str = "",
        echo_logprobs: int | None = None,
    ) -> None:
        self.fields: dict[str, JsonList] = {}  # vLLM's
        self.echo = echo
        self.echo_lists = {} if echo_logprobs is None else {key: JsonList() for key in LOGPROB_LISTS}
        self._scorer, self._tokenizer = scorer, tokenizer
        self._prompt_logprobs, self._echo_logprobs = prompt_logprobs, echo_logprobs
        self._ids = scorer.tokens[: scorer.num_prompt_tokens]
        self._offsets = _offsets_in(echo, self._ids, tokenizer)
        self._num_scored = len(self._ids) if scorer.params.prompt_logprobs is None else 1  # nothing predicts the first
        token_bytes = 0
        if prompt_logprobs is not None:
            token_bytes += (prompt_logprobs + 1) * RANKED_LOGPROB_BYTES
            self.fields["prompt_logprobs"] = JsonList([None])
        if token_ids:
            token_bytes += TOKEN_ID_BYTES
            self.fields["prompt_token_ids"] = JsonList(self._ids.tolist())
        if echo_logprobs is not None:
            token_bytes += (echo_logprobs + 2) * LOGPROB_BYTES
            self._echo([(self._ids[0], None)])
        self.estimated_bytes = len(echo.encode(errors="replace")) + len(self._ids) * token_bytes

    @property
    def field_bytes(self) -> int:
        return sum(items.nbytes for items in self.fields.values())

    def catch_up(self) -> bool:
        """Encode the prompt log-probabilities that have arrived, and return whether they are complete."""
        if new := self._scorer.prompt_logprobs[:]:
            del self._scorer.prompt_logprobs[: len(new)]  # the engine only appends
            if self._prompt_logprobs is not None:
                entries = [self._ranked(scored, at) for at, scored in enumerate(new, self._num_scored)]
                self.fields["prompt_logprobs"].extend(entries)
            if self._echo_logprobs is not None:
                self._echo([(scored.token_id, scored.with_top(self._echo_logprobs)) for scored in new])
            self._num_scored += len(new)
        return self._num_scored == len(self._ids)

    def _echo(self, tokens: list[tuple[int, Logprob | None]]) -> None:
        rows = [logprob_row(self._tokenizer, *token, next(self._offsets)) for token in tokens]
        for encoded, items in zip(self.echo_lists.values(), zip(*rows, strict=True), strict=True):
            encoded.extend(list(items))

    def _ranked(self, scored: Logprob, position: int) -> dict[int, Json]:
        """By token id, the prompt's own token and then the likeliest."""
        top = scored.with_top(self._prompt_logprobs or 0).top
        ranked = {scored.token_id: (scored.logprob, scored.rank)}
        ranked |= {token_id: (logprob, rank) for rank, (token_id, logprob) in enumerate(top.items(), 1)}
        return {
            token_id: {"logprob": logprob, "rank": rank, "decoded_token": self._decoded(token_id, position)}
            for token_id, (logprob, rank) in ranked.items()
        }

    def _decoded(self, token_id: int, position: int) -> str:
        """As in vLLM, a token that ends within a character is empty, and the one that completes it has all of it."""
        data = self._tokenizer.token_bytes(token_id)
        for start in range(position, max(position - _LOOK_BACK, 0) - 1, -1):
            if start < position:
                data = self._tokenizer.token_bytes(self._ids[start]) + data
            if not (text := data.decode(errors="replace")).endswith(_REPLACEMENT):
                return text
        return ""


def _offsets_in(prompt: str, ids: Iterable[int], tokenizer: Tokenizer) -> Iterator[int]:
    """Where each token starts. The tokenizer may have added a special token or a space that the text does not have."""
    pieces, at = Detokenizer(tokenizer, skip_special_tokens=False), 0
    for token_id in ids:
        yield min(at, len(prompt))
        piece = pieces.push(token_id)
        if not prompt.startswith(piece, at):
            piece = "" if token_id in tokenizer.special_ids else piece.removeprefix(" ")
        at += len(piece)
