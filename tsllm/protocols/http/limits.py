"""The limits that bound what one request costs outside the KV cache. docs/api.md states them."""

from collections.abc import Sequence

from tsllm.engine.generation import Generation
from tsllm.errors import RequestError

MAX_SEQUENCES = 1024  # prompts times n, or contents times labels
MAX_PROMPT_TOKENS = 1 << 23  # of all its sequences, at four bytes each
MAX_OUTPUT_TOKENS = 1 << 19  # likewise, at about 200 bytes each until the reply has ended
MAX_WHOLE_REPLY_BYTES = 96 << 20  # which the JVM holds while the client reads
LOGPROB_BYTES = 32  # about what one takes in a completion's JSON
RANKED_LOGPROB_BYTES = 80  # and one of prompt_logprobs
TOKEN_ID_BYTES = 7


def check_count(sequences: int, param: str) -> None:
    if not 0 < sequences <= MAX_SEQUENCES:
        raise RequestError(f"{param} makes {sequences} sequences, and a request may have 1 to {MAX_SEQUENCES}.", param)


def check_prompt_tokens(count: int, param: str) -> None:
    if count > MAX_PROMPT_TOKENS:
        message = f"The request's sequences have over {MAX_PROMPT_TOKENS} prompt tokens in all, which is the limit."
        raise RequestError(f"{message} Send fewer at once.", param)


def check_reply_bytes(count: int) -> None:
    if count > MAX_WHOLE_REPLY_BYTES:
        raise RequestError(
            f"The reply would be over the limit of {MAX_WHOLE_REPLY_BYTES >> 20} MiB. "
            "Ask for fewer prompts, choices or logprobs at once.",
            code="reply_too_large",
        )


def least_output_tokens(generation: Generation) -> int:
    """The number of tokens that this generation is certain to produce."""
    may_stop = generation.stop_token_ids or generation.params.stop or generation.constraint
    return (generation.params.min_tokens or 0) if may_stop else generation.max_tokens


class OutputAllowance:
    """A budget of output tokens that a request's generations share.

    A request that is certain to exceed it is refused at once.
    """

    def __init__(self, generations: Sequence[Generation], limit: int) -> None:
        self._limit = self._left = limit
        if sum(map(least_output_tokens, generations)) > limit:
            raise self._exceeded()
        for generation in generations:
            generation.spend_token = self._spend

    def _spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise self._exceeded()

    def _exceeded(self) -> RequestError:
        message = f"The request's choices come to over {self._limit} tokens in all, which is the limit."
        return RequestError(f"{message} Ask for fewer or shorter ones at once.", "max_tokens", code="reply_too_large")
