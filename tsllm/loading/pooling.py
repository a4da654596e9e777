"""What lies around the runner in an embedder, a reranker or a classifier: from its files, its head and the settings."""

from dataclasses import replace

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.labels import HEAD_TOKENS, count_labels, label_names, problem_type
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.pooling.config import MODES, PoolingConfig, check_activation, is_saved_for, read_pooling_config
from tsllm.checkpoints.pooling.inputs import MessageOptions
from tsllm.checkpoints.pooling.layers import log_odds
from tsllm.checkpoints.tasks import head_of, is_built
from tsllm.errors import ModelError, SettingsError
from tsllm.models.encoders import unnumbered_token
from tsllm.settings import Settings
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.templates.message_frame import MessageFrame, format_of
from tsllm.text.tokenizer.tokenizer import Tokenizer


def open_pooling_config(
    checkpoint: Checkpoint, task: str, hidden: int, tokenizer: Tokenizer, settings: Settings, adapters: list[Adapter]
) -> PoolingConfig:
    """`hidden` is the width of the transformer's hidden states."""
    head, config = head_of(checkpoint, settings), checkpoint.config
    outputs = hidden if head == "embed" else len(config[HEAD_TOKENS]) if head == "tokens" else count_labels(config)
    compares = (task, head, outputs) == ("rerank", "tokens", 2)
    width = 1 if compares else outputs
    model = read_pooling_config(checkpoint.folder, task, head, width, is_strict=not is_built(checkpoint))
    if head == "embed":
        model = replace(model, modes=_modes(checkpoint, model, settings))
    elif settings.pooling:
        raise SettingsError("pooling is for an embedder, and this model is a classifier, which has its own.")
    for adapter in adapters:
        if is_saved_for(adapter.folder, task):
            _check_alike(model, read_pooling_config(adapter.folder, task, head, width), width, adapter)
    if compares:
        model = replace(model, layers=(log_odds, *model.layers))
    if task != "embed":
        labels = ("LABEL_0",) if compares else label_names(config, model.width)
        model = replace(model, labels=labels, problem_type=problem_type(config, model.width))
    if (task, head) == ("rerank", "classify"):
        own = config.get("sentence_transformers")
        check_activation(own.get("activation_fn") if isinstance(own, dict) else None, "config.json")
        check_activation(config.get("sbert_ce_default_activation_function"), "config.json")
    model = replace(model, unnumbered_token=unnumbered_token(config))
    messages = _messages(checkpoint, model, tokenizer, settings, task)
    lengths = {} if settings.max_model_len else model.inputs.lengths
    return replace(model, inputs=replace(model.inputs, messages=messages, lengths=lengths))


def _modes(checkpoint: Checkpoint, model: PoolingConfig, settings: Settings) -> tuple[str, ...]:
    if settings.pooling and len(model.modes) > 1 and model.layers:
        raise SettingsError(f"pooling is {settings.pooling}, and the model's layers take {' and '.join(model.modes)}.")
    if modes := (settings.pooling,) if settings.pooling else model.modes:
        return modes
    config = checkpoint.config
    is_decoder = str((config.get("architectures") or [""])[0]).endswith("ForCausalLM")
    looks_ahead = config.get("is_causal") is False or config.get("use_bidirectional_attention")
    if is_built(checkpoint):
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
    """A reranker without sentence-transformers' files takes its template too, as there, if that can carry a pair.

    A model that answers with a token needs its prompt, and the prompt's whole ending, to answer at all.
    """
    asked, is_saved = model.inputs.messages, is_saved_for(checkpoint.folder, task)
    if answers := HEAD_TOKENS in checkpoint.config:
        if not asked and (settings.chat_template or not is_saved):
            asked = MessageOptions(variables={"add_generation_prompt": True})
        asked = asked and replace(asked, restores_suffix=True)
    if not asked and (task != "rerank" or is_saved):
        return None
    takes_pairs = task == "rerank" or (task == "classify" and is_saved)
    source = ChatTemplate(checkpoint.folder, tokenizer, settings.chat_template).source()
    fault: str | None = "it has no chat template"
    if source:
        options = asked or MessageOptions()
        form = format_of(source, str(checkpoint.config.get("model_type")), options.format)
        options = replace(options, source=source, format=form)
        if not (fault := MessageFrame(tokenizer, options, 2 if takes_pairs else 1).fault()):
            return options
    if asked:
        need = "The model's modality_config sends its texts through a chat template"
        need = "A model that answers with a token needs the prompt that it was trained with" if answers else need
        raise ModelError(f"{need}, but {fault}. Give the right one with --set chat_template=FILE.")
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
