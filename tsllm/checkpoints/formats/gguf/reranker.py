"""A reranker that answers yes or no, as llama.cpp's converter writes Qwen3-Reranker."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import PoolingType

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.labels import HEAD_TOKENS

_HEAD, _PROMPT = "cls.output.weight", "tokenizer.chat_template.rerank"
_ANSWERS = ["yes", "no"]
_SLOT = re.compile(r"(\{query\}|\{document\}|(?<=<Instruct>: )[^\n{]+(?=\n))")


def take_answer_head(
    metadata: Mapping[str, Any], keys: MetadataKeys, tensors: dict[str, Tensor], folder: Path
) -> dict[str, Any]:
    """Make its two rows the LM head, and write its prompt as a chat template.

    Returns what config.json must say of that, which for any other kind of model is nothing.
    """
    is_reranker = keys.get("pooling_type") == PoolingType.RANK and _HEAD in tensors and _PROMPT in metadata
    if not is_reranker or keys.get("classifier.output_labels") != _ANSWERS:
        return {}
    tensors["output.weight"] = tensors.pop(_HEAD)
    (folder / "chat_template.jinja").write_text(_as_template(metadata[_PROMPT]), encoding="utf-8")
    return {HEAD_TOKENS: _ANSWERS}


def _as_template(prompt: str) -> str:
    """The instruction that the converter wrote in becomes the default for a request's own."""
    parts = []
    for index, text in enumerate(_SLOT.split(prompt)):
        literal = json.dumps(text, ensure_ascii=False)
        role = text[1:-1] if text.startswith("{") else "system"
        content = f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first'
        parts.append(f"{content} | default({literal})" if index % 2 else literal)
    return "".join(f"{{{{ {part} }}}}" for part in parts)
