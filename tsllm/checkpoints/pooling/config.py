"""Reads the pooling config from sentence-transformers' files: how a text's hidden states become one vector."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tsllm.checkpoints.folder import SMALL_FILES, Checkpoint
from tsllm.checkpoints.labels import HEAD_TOKENS
from tsllm.checkpoints.pooling.inputs import InputOptions, options_file, read_input_options
from tsllm.checkpoints.pooling.keys import ConfigKeys
from tsllm.checkpoints.pooling.layers import Layer, followed_by, normalize, read_dense, read_layer_norm, torch_class
from tsllm.errors import ModelError, shown
from tsllm.utils.files import read_json, read_json_value

MODULES_FILE, MODEL_FILE = "modules.json", "config_sentence_transformers.json"
SENTENCE_FILES = tuple(name for name in SMALL_FILES if name.startswith((MODULES_FILE, MODEL_FILE, "sentence_", "[")))

# Each mode, with the flag that older files have for it, in the order in which those are joined.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TASKS = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}  # by model_type
# Increasing functions, which keep the order of the scores.
_RISING = ("Identity", "Sigmoid", "Tanh", "Softplus", "LogSigmoid")
_TOKENS, _POOLED, _SCORE = "token_embeddings", "sentence_embedding", "scores"  # what modules pass on


@dataclass(frozen=True)
class PoolingConfig:
    """Everything before and after the transformer.

    The defaults are for a model without sentence-transformers' files.
    """

    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()  # that follow the pooling
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    dimensions: int | None = None  # that are kept, unless a request says otherwise
    inputs: InputOptions = field(default_factory=InputOptions)
    # A padding token within a text is no ordinary token to some models.
    unnumbered_token: int | None = None  # RoBERTa gives it no position
    unscored_token: int | None = None  # a decoder's score is that of the last token that is not this one
    # Of a reranker or a classifier.
    labels: tuple[str, ...] = ()
    problem_type: str = ""  # in transformers' words
    width: int = 0  # of the result, before `dimensions`


def saved_task(folder: Path) -> str | None:
    """The task that sentence-transformers saved the model for, if it did."""
    if not (folder / MODULES_FILE).exists():
        return None
    kind = str(read_json(folder / MODEL_FILE, optional=True).get("model_type") or "SentenceTransformer")
    if kind not in _TASKS:
        raise ModelError(f"In {MODEL_FILE}, model_type is {shown(kind)}, and tsllm runs only {' and '.join(_TASKS)}.")
    return _TASKS[kind]


def has_pooling(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def is_saved_for(folder: Path, task: str) -> bool:
    """A CrossEncoder with several labels is a classifier."""
    return saved_task(folder) == ("rerank" if task == "classify" else task)


def logit_score_tokens(folder: Path) -> list[int]:
    """The ids in a LogitScore module: the token for a relevant document, and then any for an irrelevant one."""
    place = next((place for kind, place in _modules(folder) if kind == "LogitScore"), None)
    if not place or not (place / "config.json").exists():
        return []
    keys = ConfigKeys.of(folder, f"{place.name}/config.json", is_strict=True)
    true, false = keys.take("true_token_id", int), keys.take("false_token_id", int)
    for key, token in ("true_token_id", true), ("false_token_id", false or 0):
        if token is None or token < 0:
            raise keys.error(key, token, "not a token's id")
    keys.require("module_input_name", "causal_logits")
    keys.check_all_read()
    return [token for token in (true, false) if token is not None]


def length_limit(checkpoint: Checkpoint) -> int | None:
    """The most tokens of a text that the model is meant for, if its files say."""
    folder = checkpoint.folder
    keys = ConfigKeys.of(folder, options_file(folder), is_strict=False)
    saved = keys.unread.get("transformer_task")
    head = {"sequence-classification": "classify", "text-generation": "tokens"}.get(str(saved), "embed")
    if head == "tokens" and HEAD_TOKENS not in checkpoint.config:  # a model that is put to another task
        keys.unread.clear()
    lengths = read_input_options(folder, keys, head).lengths
    return max(lengths.values()) if None in lengths else None


def read_pooling_config(folder: Path, task: str, head: str, width: int, *, is_strict: bool = True) -> PoolingConfig:
    """`head` is the transformer's, and `width` the size of what it gives for a token or as scores.

    As in sentence-transformers, files that were saved for another task do not count.
    """
    if saved_task(folder) and not is_saved_for(folder, task):
        return PoolingConfig(width=width)
    inputs = read_input_options(folder, ConfigKeys.of(folder, options_file(folder), is_strict=is_strict), head)
    model, size = _read_modules(folder, task, head, width, is_strict)
    keys = ConfigKeys.of(folder, MODEL_FILE, is_strict=is_strict)
    keys.ignore("model_type", "__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules")
    keys.ignore("max_seq_length")  # which some files have here too, where it is never read
    activation = keys.take("activation_fn", str)
    check_activation(None if task == "classify" else activation, MODEL_FILE)
    prompts, default = keys.take("prompts", dict) or {}, keys.take("default_prompt_name", str)
    if not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise keys.error("prompts", prompts, "not texts by name")
    if default not in (None, *prompts):
        raise ModelError(f"In {MODEL_FILE}, no prompt has the default name {shown(default)}.")
    dimensions = keys.take("truncate_dim", int) or 0
    keys.check_all_read()
    texts, kept = (
        {name: prompt or "" for name, prompt in prompts.items()},
        dimensions if 0 < dimensions < size else None,
    )
    return replace(model, prompts=texts, default_prompt=default, dimensions=kept, inputs=inputs, width=size)


def check_activation(path: Any, place: str) -> None:
    """relevance_score is the sigmoid of a score, which is right only where the model's own function keeps the order."""
    if path is not None and torch_class(str(path)) not in _RISING:
        raise ModelError(
            f"In {place}, the activation of the scores is {shown(path)}, which may give them another order. "
            f"tsllm runs only torch's {', '.join(_RISING)}."
        )


def _read_modules(folder: Path, task: str, head: str, size: int, is_strict: bool) -> tuple[PoolingConfig, int]:
    """The pooling and the layers after it, and the size of their result."""
    model = PoolingConfig()
    passed = _SCORE if head != "embed" else _TOKENS if has_pooling(folder) else _POOLED
    for kind, place in _modules(folder):
        if kind == "Dropout" or (kind, place) == ("Transformer", folder) or (kind, head) == ("LogitScore", "tokens"):
            continue
        follows = {"Pooling": (_TOKENS,), "LayerNorm": (_POOLED,)} | dict.fromkeys(
            ("Dense", "Normalize"), (_POOLED, _SCORE)
        )
        if passed not in follows.get(kind, ()) or place == folder:
            raise ModelError(
                f"{MODULES_FILE} has a {shown(kind)} in {shown(place.name)}. tsllm runs sentence-transformers' own "
                "Transformer in the model's folder, then Pooling or LogitScore, then Dense, LayerNorm and Normalize."
            )
        keys = ConfigKeys.of(folder, f"{place.name}/config.json", is_strict=is_strict, optional=kind == "Normalize")
        if kind == "Pooling":
            model = _read_pooling(keys)
            passed, size = _POOLED, size * len(model.modes)
        else:
            if (taken := keys.take("module_input_name", str) or _POOLED) != passed:
                raise keys.error("module_input_name", taken, f"and the module before gives {shown(passed)}")
            passed = keys.require("module_output_name", passed, *[_SCORE] * (task != "embed"))
            layer: Layer = normalize
            if kind == "Dense":
                layer, size = read_dense(place, keys, size)
            elif kind == "LayerNorm":
                layer = read_layer_norm(place, keys, size)
            model = replace(model, layers=followed_by(model.layers, layer))
        keys.check_all_read()
    if task != "embed" and passed != _SCORE:
        raise ModelError(
            f"The model's task is {task}, and the last of {MODULES_FILE} gives {shown(passed)}, not scores."
        )
    if task == "rerank" and size != 1:
        raise ModelError(f"A reranker gives one score, and this model gives {size}. Add --set task=classify.")
    return model, size


def _modules(folder: Path) -> Iterator[tuple[str, Path]]:
    """The name of each one's class, and its folder. The class of another package keeps its whole path."""
    listed = read_json_value(folder / MODULES_FILE) if (folder / MODULES_FILE).exists() else []
    for module in listed if isinstance(listed, list) else [listed]:
        kind, place = (module.get(key) if isinstance(module, dict) else None for key in ("type", "path"))
        if not isinstance(kind, str) or not isinstance(place, str) or "/" in place or place == "..":
            raise ModelError(f"{MODULES_FILE} has {shown(module)}, not a module with a type and a folder beside it.")
        yield kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else f"class {kind}", folder / place


def _read_pooling(keys: ConfigKeys) -> PoolingConfig:
    keys.ignore("embedding_dimension", "word_embedding_dimension")
    flagged = [mode for mode, flag in MODES.items() if keys.take(flag, bool)]
    given = keys.unread.pop("pooling_mode", None) or flagged or "mean"
    modes = tuple(map(str, given if isinstance(given, list) else [given]))
    if unknown := set(modes) - MODES.keys():
        raise ModelError(f"The pooling mode {shown(min(unknown))} is not one of {', '.join(MODES)}.")
    return PoolingConfig(modes, keys.take("include_prompt", bool) is not False)
