"""Reads the mmproj file that belongs to a GGUF model, and makes a vision-language checkpoint of the two."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gguf import TokenType

from tsllm.checkpoints.formats.gguf.header import StoredTensor, read_header
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.projector import Tensors, TowerSource, Wrapping, tower_tensor
from tsllm.checkpoints.formats.gguf.projectors import clip, gemma4, qwen
from tsllm.checkpoints.formats.gguf.source import Json
from tsllm.errors import ModelError, shown
from tsllm.utils.files import read_json

PROJECTORS = clip.PROJECTORS | gemma4.PROJECTORS | qwen.PROJECTORS
_HARMLESS = re.compile(
    r"""
      has_\w+ | audio\..*
    # The tensors say the same, or the tower takes an image of any size.
    | vision\.(projection_dim|feed_forward_length|image_size)
    """,
    re.VERBOSE,
)
_OF_SOUND = ("a.", "mm.a.")
# Tokens that no text makes, of which one can stand for an image's. Its own embedding is never used.
_SPARE = re.compile(r"\[PAD[0-9]+\]|<unused[0-9]+>|<\|reserved_special_token_[0-9]+\|>|<unk>")
_TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"


@dataclass(frozen=True)
class Candidate:
    """An mmproj file, and what speaks for it being the model's.

    It is `named` by the user, `paired` with the model by its file name or its repository, or has a file name that is
    `possible` for the model, or `other`.
    """

    name: str
    fetch: Callable[[], Path]
    evidence: Literal["named", "paired", "possible", "other"]


@dataclass(frozen=True)
class Mmproj:
    """One that fits a decoder."""

    name: str
    wrapping: Wrapping
    image_token_id: int

    def vocabulary(self, metadata: Mapping[str, Any]) -> Json:
        """The model's metadata, with the token for images under its usual name."""
        tokens = list(metadata[_TOKENS])
        types = list(metadata.get(_TYPES) or [TokenType.NORMAL] * len(tokens))
        tokens[self.image_token_id] = self.wrapping.tokens["image_token"]
        for token in self.wrapping.tokens.values():
            types[tokens.index(token)] = TokenType.CONTROL
        return {**metadata, _TOKENS: tokens, _TYPES: types}

    def around(self, text: Json, decoder: Tensors) -> tuple[Json, Tensors]:
        """The whole model's config.json and tensors."""
        own = self.wrapping
        config = {key: text[key] for key in ("tie_word_embeddings", "eos_token_id", "pad_token_id")}
        token = "image_token_index" if own.config["model_type"] in ("gemma3", "llava") else "image_token_id"
        config |= own.config | {"text_config": text | own.text_changes, token: self.image_token_id}
        tensors = {re.sub(r"^model\.", own.decoder_prefix, name): tensor for name, tensor in decoder.items()}
        return config, tensors | own.tensors

    def write_processor(self, folder: Path) -> None:
        """The tokenizer's files must be there."""
        own, tokenizer = self.wrapping, folder / "tokenizer_config.json"
        (folder / "preprocessor_config.json").write_text(json.dumps(own.image_processor, indent=2))
        (folder / "processor_config.json").write_text(json.dumps(own.processor))
        tokenizer.write_text(json.dumps({**read_json(tokenizer), **own.tokens}))


def choose(candidates: Sequence[Candidate], metadata: Mapping[str, Any], text: Json) -> tuple[Mmproj | None, str]:
    """The first that belongs to the model and fits it. Or else the reason, if one comes close.

    A file of the same shapes may be another fine-tune's, so fitting is not enough.
    """
    reason, name = "", metadata.get("general.name")
    is_possible = any(metadata["general.architecture"] in each.architectures for each in PROJECTORS.values())
    for candidate in candidates:
        belongs, is_named = candidate.evidence in ("named", "paired"), candidate.evidence == "named"
        path = candidate.fetch() if is_possible else None  # a download that fails is always an error
        try:
            if not path:
                raise ModelError(f"tsllm reads none for the architecture {shown(metadata['general.architecture'])}.")
            own, stored = read_header(path)
            belongs = belongs or (candidate.evidence == "possible" and bool(name) and own.get("general.name") == name)
            found = _fitted(candidate.name, own, stored, metadata, text)
        except ModelError as error:
            if is_named:
                raise ModelError(f"{candidate.name} cannot be this model's mmproj. {error}") from None
            if belongs:
                reason = f"its mmproj, {candidate.name}, cannot be used. {str(error).rstrip('.')}"
            continue
        if belongs:
            return found, ""
        reason = reason or f"{candidate.name} fits it, but may be another model's. To use it, set mmproj to that file"
    return None, reason


def _fitted(name: str, own: Json, stored: list[StoredTensor], metadata: Mapping[str, Any], text: Json) -> Mmproj:
    keys, architecture = MetadataKeys(own, "clip."), metadata["general.architecture"]
    if not keys.get("has_vision_encoder"):
        raise ModelError("It has no vision tower.")
    # The first converter wrote no type. A file that also has a tower for sound has one for each.
    kind = keys.get("vision.projector_type", keys.get("projector_type", "mlp"))
    if not isinstance(kind, str) or kind not in PROJECTORS:
        raise ModelError(f"Its projector is of the type {shown(kind)}, and tsllm reads {', '.join(PROJECTORS)}.")
    if architecture not in PROJECTORS[kind].architectures:
        raise ModelError(f"Its projector is of the type {kind}, and the model of the architecture {architecture}.")
    try:
        tensors = {each.name: tower_tensor(each) for each in stored if not each.name.startswith(_OF_SOUND)}
        wrapping = PROJECTORS[kind].read(TowerSource(keys, tensors, text, MetadataKeys(metadata, f"{architecture}.")))
        token_id = _image_token_id(wrapping.tokens, metadata[_TOKENS])
    except ModelError:
        raise
    except KeyError as error:
        raise ModelError(f"There is no {error}, which a tower of the type {kind} needs.") from None
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise ModelError(f"It has values that do not fit together: {error}.") from None
    keys.check_unread(_HARMLESS)
    if wrapping.outputs != text["hidden_size"]:
        raise ModelError(f"Its embeddings have {wrapping.outputs} values, and the model's {text['hidden_size']}.")
    return Mmproj(name, wrapping, token_id)


def _image_token_id(named: Mapping[str, str], tokens: list[str]) -> int:
    """llama.cpp needs no token for an image's embeddings, so the files of Gemma 3 and of LLaVA often lack it."""
    if missing := [token for key, token in named.items() if key != "image_token" and token not in tokens]:
        raise ModelError(f"The model's vocabulary has no {missing[0]}.")
    if named["image_token"] in tokens:
        return tokens.index(named["image_token"])
    spare = next((index for index in reversed(range(len(tokens))) if _SPARE.fullmatch(tokens[index])), None)
    if spare is None:
        raise ModelError(
            f"The model's vocabulary has no {named['image_token']}, and no unused token to take its place."
        )
    return spare
