"""The text that is calibrated on, as sequences of tokens."""

from pathlib import Path

from tsllm.errors import SettingsError
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.files import read_text

OWN_TEXT = Path(__file__).with_name("text.txt")  # model-written: prose, chats, code, sums and nine more languages
LEAST_TOKENS, MOST_TOKENS = 512, 8192
_SEQUENCE_TOKENS = 512
_PASSAGES, _PASSAGE_CHARACTERS = 128, 2048  # that are taken from a longer text, at even distances


def read_samples(path: Path, tokenizer: Tokenizer, chat_opening: list[int], max_length: int) -> list[list[int]]:
    """Every other sequence goes on from `chat_opening`, as a reply would. The rest start as a plain prompt does."""
    text = read_text(path, SettingsError)
    if (distance := len(text) // _PASSAGES) > _PASSAGE_CHARACTERS:
        text = "\n\n".join(text[i * distance : i * distance + _PASSAGE_CHARACTERS] for i in range(_PASSAGES))
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if len(tokens) < LEAST_TOKENS:
        raise SettingsError(f"{path} has {len(tokens)} tokens, and calibration needs at least {LEAST_TOKENS}.")
    length = min(_SEQUENCE_TOKENS, max_length)
    count = min(-(-len(tokens) // length), MOST_TOKENS // length)
    openings = tokenizer.encode(""), chat_opening[: length // 4]
    starts = (i * len(tokens) // count for i in range(count))
    return [(openings[i % 2] + tokens[start : start + length])[:length] for i, start in enumerate(starts)]
