"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

import re
from collections.abc import Sequence

from tsllm.text.templates.control import control_tokens
from tsllm.text.tokenizer.tokenizer import Tokenizer

_PREFIX, _SUFFIX = "{prefix}", "{suffix}"
_SPACED_PREFIX = "▁{prefix}"  # it keeps the space that SentencePiece puts before a text
_SLOT = re.compile(r"(\{prefix\}|\{suffix\})")

# A model has the first of these whose tokens are all in its vocabulary.
_LAYOUTS = (
    "<|fim_prefix|> {prefix} <|fim_suffix|> {suffix} <|fim_middle|>",  # Qwen, CodeGemma, Granite 4
    "<fim_prefix> {prefix} <fim_suffix> {suffix} <fim_middle>",  # StarCoder, Granite 3
    "<fim-prefix> {prefix} <fim-suffix> {suffix} <fim-middle>",  # SantaCoder
    "<｜fim▁begin｜> {prefix} <｜fim▁hole｜> {suffix} <｜fim▁end｜>",  # DeepSeek
    "<|code_prefix|> {prefix} <|code_suffix|> {suffix} <|code_middle|>",  # GLM
    "▁<PRE> ▁{prefix} ▁<SUF> {suffix} ▁<MID>",  # Code Llama
    "[SUFFIX] {suffix} [PREFIX] ▁{prefix}",  # Codestral
    "<[fim-suffix]> {suffix} <[fim-prefix]> {prefix} <[fim-middle]>",  # Seed-Coder
)
# A middle ends as its file did in training, which is often not with the end-of-sequence token of a chat.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>"),
    *("<|filename|>", "<|reponame|>", "<|file_separator|>", "<eos>", "<end_of_turn>"),
    *("<fim_pad>", "<fim-pad>", "<file_sep>", "<filename>", "<repo_name>", "<reponame>"),
    *("<｜end▁of▁sentence｜>", "<|EOT|>", "▁<EOT>", "[MIDDLE]"),
)


class FimFormat:
    """One model's layout. `pieces` are token ids and the places of the two texts."""

    def __init__(self, tokenizer: Tokenizer, pieces: Sequence[int | str], markers: Sequence[int]) -> None:
        self._tokenizer, self._pieces = tokenizer, pieces
        ends = (tokenizer.backend.token_to_id(token) for token in _ENDS)
        self.end_ids = frozenset(markers).union(token_id for token_id in ends if token_id is not None)
        self._control_ids = self.end_ids.union(tokenizer.added_ids[token] for token in control_tokens(tokenizer, ""))

    @classmethod
    def find(cls, tokenizer: Tokenizer, template: str | None = None) -> "FimFormat | None":
        """None for a model without such tokens. `template` is the setting fim_template."""
        if template:
            return cls._of_template(tokenizer, template)
        layouts = [layout.split() for layout in _LAYOUTS]
        match tokenizer.config.get("fim_tokens"):  # a GGUF file's keys, which name the tokens but not their order
            case [str(prefix), str(suffix), str(middle)]:
                layouts.append([prefix, _PREFIX, suffix, _SUFFIX, middle])
        for layout in layouts:
            found = (word if _SLOT.search(word) else tokenizer.backend.token_to_id(word) for word in layout)
            if len(pieces := [piece for piece in found if piece is not None]) == len(layout):
                return cls(tokenizer, pieces, [piece for piece in pieces if isinstance(piece, int)])
        return None

    @classmethod
    def _of_template(cls, tokenizer: Tokenizer, template: str) -> "FimFormat":
        pieces: list[int | str] = []
        for part in _SLOT.split(template):
            pieces += [part] if part in (_PREFIX, _SUFFIX) else tokenizer.encode_continuation(part)
        markers = {tokenizer.added_ids[token] for token in control_tokens(tokenizer, template)}
        return cls(tokenizer, pieces, [piece for piece in markers if piece in pieces])

    def encode(self, text: str) -> list[int]:
        """A user's text, in which the spelling of a control token stays text."""
        return self._tokenizer.encode_continuation(text, self._control_ids)

    def prompt(self, prefix: str, suffix_ids: Sequence[int], *, add_special_tokens: bool = True) -> list[int]:
        """`suffix_ids` are from `encode`, since many prompts may share them."""
        ids = list(self._tokenizer.leading_ids) if add_special_tokens else []
        for piece in self._pieces:
            if isinstance(piece, int):
                ids.append(piece)
            elif piece == _SUFFIX:
                ids += suffix_ids
            elif prefix:
                ids += self.encode(" " * (piece == _SPACED_PREFIX and self._tokenizer.adds_space) + prefix)
        return ids
