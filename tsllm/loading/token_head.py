"""Cuts a language model's LM head down to the tokens that it answers with, such as a reranker's "yes" and "no".

The rows that are left stay unquantized, and a text costs a few dot products in place of a product with the vocabulary.
"""

import copy

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor, tensor_of
from tsllm.checkpoints.labels import HEAD_TOKENS
from tsllm.checkpoints.pooling.config import logit_score_tokens
from tsllm.checkpoints.tasks import head_of, task_of
from tsllm.errors import ModelError, SettingsError, shown
from tsllm.settings import Settings
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer

_HEAD, _BIAS = "lm_head.weight", "lm_head.bias"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")


def cut_lm_head(checkpoint: Checkpoint, settings: Settings) -> None:
    """Changes the checkpoint's tensors, and records the tokens in its config. Any other kind of model is left alone."""
    if head_of(checkpoint, settings) != "tokens":
        return
    tokens, kept = _tokens(checkpoint, settings), checkpoint.config.get(HEAD_TOKENS)
    if kept:
        if settings.classifier_from_token and tokens != kept:
            raise SettingsError(
                f"These weights keep the LM head's rows only for {shown(kept)}, so classifier_from_token cannot "
                "change. Build the model again from its original files."
            )
        return
    tensors, ids = checkpoint.tensors, _ids(tokens, checkpoint, settings)
    heads = {ending: name for name in tensors for ending in (_HEAD, _BIAS) if name.endswith(ending)}
    rows = {ending: tensors[name] for ending, name in heads.items()}
    rows[_HEAD] = rows.get(_HEAD) or _tied_embedding(checkpoint)
    cut = {name: _rows(tensor, ids) for name, tensor in rows.items()}
    checkpoint.tensors = {name: tensor for name, tensor in tensors.items() if name not in heads.values()} | cut
    checkpoint.config[HEAD_TOKENS] = tokens


def as_if_cut(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """A checkpoint with the config that `cut_lm_head` would leave, for a caller that has no weights."""
    if HEAD_TOKENS in checkpoint.config or head_of(checkpoint, settings) != "tokens":
        return checkpoint
    cut = copy.copy(checkpoint)
    cut.config = checkpoint.config | {HEAD_TOKENS: _tokens(checkpoint, settings)}
    return cut


def _tokens(checkpoint: Checkpoint, settings: Settings) -> list[str] | list[int]:
    """A reranker's token for a relevant document comes first. The setting has vLLM's order, in which it is last."""
    given, is_reranker = settings.classifier_from_token, task_of(checkpoint, settings) == "rerank"
    if given and is_reranker and len(given) > 2:
        raise SettingsError(
            f"classifier_from_token has {len(given)} tokens, and a reranker takes one or two. "
            "For a classifier, add --set task=classify."
        )
    if given:
        return given[::-1] if is_reranker else given
    if not is_reranker and HEAD_TOKENS not in checkpoint.config:
        raise SettingsError(
            "This model has no classification head. If it answers with one token, list its answers, "
            "as in --set classifier_from_token=safe,unsafe."
        )
    return logit_score_tokens(checkpoint.folder) or ["yes", "no"]


def _ids(tokens: list[str] | list[int], checkpoint: Checkpoint, settings: Settings) -> list[int]:
    if numbers := [token for token in tokens if isinstance(token, int)]:
        return numbers
    vocabulary = load_tokenizer(checkpoint, trust_remote_code=settings.trust_remote_code).backend
    ids = [vocabulary.token_to_id(str(token)) for token in tokens]
    if None in ids:
        raise SettingsError(
            f"The model's vocabulary has no token {shown(tokens[ids.index(None)])}. Set classifier_from_token to the "
            "tokens that it answers with, spelled as in its tokenizer.json."
        )
    return [index for index in ids if index is not None]


def _tied_embedding(checkpoint: Checkpoint) -> Tensor:
    found = [tensor for name, tensor in checkpoint.tensors.items() if name.endswith(_EMBEDDINGS)]
    if len(found) != 1 or checkpoint.config.get("tie_word_embeddings") is False:
        raise ModelError(f"The weights have no {_HEAD}, from which the score of an answer comes.")
    return found[0]


def _rows(tensor: Tensor, ids: list[int]) -> Tensor:
    if tensor.dtype not in FLOAT_FORMATS:
        raise ModelError("This model's LM head is quantized for generation. Build it again from its original files.")
    if (last := max(ids)) >= tensor.num_rows:
        raise ModelError(f"The model is to answer with token {last}, and its LM head has {tensor.num_rows} rows.")
    return tensor_of(np.concatenate([tensor.read_floats(index, index + 1) for index in ids]))
