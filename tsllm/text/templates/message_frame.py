"""Renders the texts of an embedding model or a reranker with its chat template, as sentence-transformers 6 does.

Only the template can produce special tokens. If a text contains the spelling of one, that is tokenized as ordinary
text.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tsllm.checkpoints.pooling.inputs import MessageOptions
from tsllm.errors import RequestError
from tsllm.text.templates.guard import Guard
from tsllm.text.templates.jinja import compile_template
from tsllm.text.tokenizer.frames import Cuts, Framed, chunks_of, shortened
from tsllm.text.tokenizer.plain import unmarked
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.work.lanes import tokenizing

_FLAT_FAMILIES = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_READS_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_PROBES = ("alpha", "bravo")


def format_of(source: str, model_type: str, stated: str) -> str:
    """The format of a message's content.

    If the files state none, infer it from the template as sentence-transformers does.
    """
    if stated != "auto":
        return stated
    return "structured" if model_type not in _FLAT_FAMILIES and any(sign in source for sign in _READS_PARTS) else "flat"


class MessageFrame:
    """Has the methods of a SpecialTokenFrame. A prompt is a system message, and is pooled with the rest."""

    def __init__(self, tokenizer: Tokenizer, options: MessageOptions, count: int) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._roles = ("query", "document") if count == 2 else ("user",)
        self._guard = Guard.of_template(options.source, tokenizer)

    @property
    def size(self) -> int:
        return self.size_with("")

    def size_with(self, prompt: str) -> int:
        return len(self._encode([""] * len(self._roles), prompt))

    def user_prompt(self, text: str) -> str | None:
        """A request's own text as a prompt, in which it stays text. None if the template leaves prompts out."""
        probes = _PROBES[: len(self._roles)]
        return self._guard.field(text) if self._render(probes, "one") != self._render(probes, "other") else None

    def fault(self) -> str | None:
        """Why the template is unusable, as a clause for an error message, or None if it works."""
        probes = _PROBES[: len(self._roles)]
        try:
            whole = self._render(probes, "")
            for index, role in enumerate(self._roles):
                if self._render([*probes[:index], "other", *probes[index + 1 :]], "") == whole:
                    return f"its template leaves out a message with the role {role}"
        except RequestError as error:
            return f"its template fails ({error})"
        return None

    def texts(self, texts: Sequence[str], prompt: str, input_type: str | None, limit: int) -> Iterator[Framed]:
        for text in texts:
            yield Framed(self._encode([text], prompt, input_type, limit))

    def pairs(self, query: str, documents: Sequence[str], prompt: str, cuts: Cuts) -> Iterator[list[Framed]]:
        if not cuts.limit:
            yield from ([Framed(self._encode([query, document], prompt))] for document in documents)
            return
        query_places, room = self._places(query), max(1, cuts.limit - self.size_with(prompt))
        probe = self._render(_PROBES, prompt and "prompt")
        is_document_last = probe.rfind(_PROBES[0]) < probe.find(_PROBES[1])
        for document in documents:
            places = self._places(document)
            length = min(len(places) - 1, cuts.document_tokens or len(places))
            kept, chunks = chunks_of(len(query_places) - 1, length, room, cuts.chunks)
            # sentence-transformers cuts the end of the whole input, which is right only if that is the document's.
            if cuts.chunks == 1 and is_document_last and kept == len(query_places) - 1:
                chunks = [slice(0, length)]
            pairs = ([query[: query_places[kept]], document[places[part.start] : places[part.stop]]] for part in chunks)
            yield [Framed(self._encode(pair, prompt, limit=cuts.limit)) for pair in pairs]

    def _places(self, text: str) -> list[int]:
        """The character at which each of a text's tokens starts, and then its end."""
        with tokenizing(len(text)):
            (encoding,) = self._tokenizer.backend.encode_batch([text], add_special_tokens=False)
        return [0, *(start for start, _ in encoding.offsets[1:]), len(text)]

    def _encode(self, texts: Sequence[str], prompt: str, input_type: str | None = None, limit: int = 0) -> list[int]:
        rendered = self._guard.resolve(self._render(list(map(self._guard.field, texts)), prompt, input_type))
        first = self._tokenizer.named_tokens.get("bos_token")
        adds_tokens = self._options.has_processor and not (first and rendered.startswith(first))
        ids = self._tokenizer.encode(rendered, add_special_tokens=adds_tokens)
        if not limit or len(ids) <= limit:
            return ids
        suffix = self._suffix(prompt, input_type)[-limit:] if self._options.restores_suffix else []
        return shortened(ids, limit, self._tokenizer)[: limit - len(suffix)] + suffix

    def _suffix(self, prompt: str, input_type: str | None) -> list[int]:
        """The tokens that end the input whatever its texts are."""
        one, other = (self._encode([text] * len(self._roles), prompt, input_type) for text in ("0", "1 2 3 4"))
        pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
        return one[len(one) - next((count for count, (left, right) in pairs if left != right), 0) :]

    def _render(self, texts: Sequence[str], prompt: str, input_type: str | None = None) -> str:
        turns = [*[("system", prompt)] * bool(prompt), *zip(self._roles, texts, strict=True)]
        is_flat = self._options.format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]} for role, text in turns
        ]
        variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
        variables |= self._tokenizer.named_tokens | ({"task": input_type} if input_type else {})
        try:
            return compile_template(self._options.source).render(
                {**variables, **self._options.variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The model's template refused the text: {unmarked(str(error)[:500])}") from None
