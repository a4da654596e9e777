"""What a request gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from tsllm.sampling.logprobs import Logprob


class Update(NamedTuple):
    """One generated token, and the text that is now certain. Only a last update can lack the token."""

    token_id: int | None
    text: str
    logprob: Logprob | None = None
    finish_reason: str | None = None  # on the last: "stop", "length", "abort" or "error"


@dataclass(frozen=True)
class Output:
    """A whole result. `token_ids` includes a token that ended it, and `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[Logprob]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob]
    num_cached_tokens: int
