"""What lies around the runner in an embedder or a reranker: from its files, its head and the settings."""

from dataclasses import replace

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.pooling.config import MODES, PoolingConfig, check_activation, read_pooling_config, saved_task
from tsllm.checkpoints.pooling.inputs import MessageOptions
from tsllm.checkpoints.tasks import head_of
from tsllm.errors import ModelError, SettingsError
from tsllm.models.encoders import ENCODERS
from tsllm.settings import Settings
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.templates.message_frame import MessageFrame, format_of
from tsllm.text.tokenizer.tokenizer import Tokenizer


def open_pooling_config(
    checkpoint: Checkpoint, task: str, width: int, tokenizer: Tokenizer, settings: Settings, adapters: list[Adapter]
) -> PoolingConfig:
    """`width` is that of the runner's rows, or 1 for a classifier's score."""
    head, config = head_of(checkpoint, settings), checkpoint.config
    model = read_pooling_config(checkpoint.folder, task, head, width, is_strict=not _is_built(checkpoint))
    if head == "embed":
        model = replace(model, modes=_modes(checkpoint, model, settings))
    elif settings.pooling:
        raise SettingsError("pooling is for an embedder, and this model is a classifier, which has its own.")
    for adapter in adapters:
        if saved_task(adapter.folder) == task:
            _check_alike(model, read_pooling_config(adapter.folder, task, head, width), width, adapter)
    if head == "rerank":
        own = config.get("sentence_transformers")
        check_activation(own.get("activation_fn") if isinstance(own, dict) else None, "config.json")
        check_activation(config.get("sbert_ce_default_activation_function"), "config.json")
    if ENCODERS.get(str(config.get("model_type"))) == "roberta.":
        model = replace(model, unnumbered_token=config.get("pad_token_id", 1))
    messages = _messages(checkpoint, model, tokenizer, settings, task)
    lengths = {} if settings.max_model_len else model.inputs.lengths
    return replace(model, inputs=replace(model.inputs, messages=messages, lengths=lengths))


def _is_built(checkpoint: Checkpoint) -> bool:
    """Whether it is an archive's. Its build has checked it, unless that was before these checks: it opens as it did."""
    return checkpoint.has_final_tokenizer and type(checkpoint) is Checkpoint


def _modes(checkpoint: Checkpoint, model: PoolingConfig, settings: Settings) -> tuple[str, ...]:
    if settings.pooling and len(model.modes) > 1 and model.layers:
        raise SettingsError(f"pooling is {settings.pooling}, and the model's layers take {' and '.join(model.modes)}.")
    if modes := (settings.pooling,) if settings.pooling else model.modes:
        return modes
    config = checkpoint.config
    is_decoder = str((config.get("architectures") or [""])[0]).endswith("ForCausalLM")
    looks_ahead = config.get("is_causal") is False or config.get("use_bidirectional_attention")
    if _is_built(checkpoint):
        return ("lasttoken" if is_decoder else "mean",)
    if is_decoder and not looks_ahead:  # only its last token has seen the whole text
        return ("lasttoken",)
    raise SettingsError(
        "The model has no files of sentence-transformers that say how its hidden states become one vector. Its model "
        f"card should: give that with --set pooling=MODE, where MODE is one of {', '.join(MODES)}."
    )


def _messages(
    checkpoint: Checkpoint, model: PoolingConfig, tokenizer: Tokenizer, settings: Settings, task: str
) -> MessageOptions | None:
    """A reranker without sentence-transformers' files takes its template too, as there, if that can carry a pair."""
    asked = model.inputs.messages
    if not asked and (task == "embed" or saved_task(checkpoint.folder) == task):
        return None
    source = ChatTemplate(checkpoint.folder, tokenizer, settings.chat_template).source()
    fault: str | None = "it has no chat template"
    if source:
        options = asked or MessageOptions()
        form = format_of(source, str(checkpoint.config.get("model_type")), options.format)
        options = replace(options, source=source, format=form)
        if not (fault := MessageFrame(tokenizer, options, 2 if task == "rerank" else 1).fault()):
            return options
    if asked:
        raise ModelError(
            f"The model's modality_config sends its texts through a chat template, but {fault}. "
            "Give the right one with --set chat_template=FILE."
        )
    return None


def _check_alike(model: PoolingConfig, tuned: PoolingConfig, width: int, adapter: Adapter) -> None:
    """sentence-transformers saves its own files beside an adapter, and training may have changed them."""

    def parts(each: PoolingConfig) -> dict[str, object]:
        vector = np.sin(np.arange(1, width * max(1, len(each.modes)) + 1, dtype=np.float32))
        for layer in each.layers:
            vector = layer(vector)
        return {
            "pooling": (each.modes, each.pools_prompt),
            "layers after the pooling": (vector.tolist(), each.dimensions),
            "prompts": ({name: text for name, text in each.prompts.items() if text}, each.default_prompt),
            "input options": (each.inputs.lowers_case, each.inputs.messages),
        }

    theirs = parts(tuned)
    if other := [name for name, part in parts(model).items() if part != theirs[name]]:
        raise ModelError(
            f"The adapter in {adapter.folder} was saved with other {other[0]} than this model has. Copy its "
            "modules.json, its modules' folders and its two configs of sentence-transformers into the model's folder."
        )
