"""How OpenAI's replies spell tokens and their log-probabilities."""

from typing import Any

from tsllm.sampling.logprobs import Logprob
from tsllm.text.tokenizer.tokenizer import Tokenizer

LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")  # of a completion


def logprob_row(tokenizer: Tokenizer, token_id: int, scored: Logprob | None, offset: int) -> tuple[Any, ...]:
    """A token's item in each of LOGPROB_LISTS."""

    def spell(token_id: int) -> str:
        return token_text(tokenizer.token_bytes(token_id))

    top = scored and {spell(i): logprob for i, logprob in (scored.top | {token_id: scored.logprob}).items()}
    return spell(token_id), scored and scored.logprob, top, offset


def token_text(data: bytes) -> str:
    """OpenAI's spelling of a token, which may be part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
