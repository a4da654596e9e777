"""The options of sentence-transformers' Transformer module, which say how a text becomes the model's input."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tsllm.checkpoints.pooling.keys import ConfigKeys
from tsllm.errors import ModelError
from tsllm.utils.files import read_json

# By the transformer's head: its task in these files, the model's output, and the name that the module gives that.
_HEADS = {
    "embed": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "classify": ("sequence-classification", "logits", "scores"),
    "tokens": ("text-generation", "logits", "causal_logits"),
}
_MEDIA = ("image", "audio", "video")  # which no request has
_LOADING = ("trust_remote_code", "use_fast")
_PADDING = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "return_attention_mask")


@dataclass(frozen=True)
class MessageOptions:
    """How a model's texts go through its chat template."""

    source: str = ""  # of the template, once the tokenizer's files have given it
    format: str = "auto"  # flat: a message's content is a text; structured: a list of parts
    variables: Mapping[str, Any] = field(default_factory=dict)
    restores_suffix: bool = True  # a text that is cut keeps what the template writes after it
    has_processor: bool = False  # which, unlike a tokenizer, adds special tokens to a template's text


@dataclass(frozen=True)
class InputOptions:
    lengths: Mapping[str | None, int] = field(default_factory=dict)  # the most tokens: of a query, a document, or else
    lowers_case: bool = False
    messages: MessageOptions | None = None


def options_file(folder: Path) -> str:
    """Its name was once that of the model's family."""
    names = sorted(path.name for path in folder.glob("sentence_*_config.json"))
    return names[0] if names and "sentence_bert_config.json" not in names else "sentence_bert_config.json"


def read_input_options(folder: Path, keys: ConfigKeys, head: str) -> InputOptions:
    """`keys` are those of the options' file, and `head` is the transformer's."""
    task, output, output_name = _HEADS[head]
    keys.require("transformer_task", task)
    keys.require("module_output_name", output_name)
    keys.require("query_expansion", None)
    keys.require("tokenizer_name_or_path", None)
    keys.ignore("unpad_inputs", "backend")
    tokenizer = ConfigKeys(
        read_json(folder / "tokenizer_config.json", optional=True), "tokenizer_config.json", is_strict=False
    )
    length = keys.length("max_seq_length") or tokenizer.length("model_max_length")
    length = _read_loading(keys) or length
    processing = keys.section("processing_kwargs")
    processing.ignore(*_MEDIA)
    text, common = (_read_tokenizing(processing.section(name)) for name in ("text", "common"))
    message_format, has_processor = _read_modalities(keys.section("modality_config"), output)

    messages, fixed = None, common or text
    if message_format:
        template = processing.section("chat_template")
        fixed = _read_tokenizing(template) or text or common
        template.require("chat_template", None)
        template.require("continue_final_message", False)
        restores_suffix = template.take("restore_suffix", bool) is not False
        messages = MessageOptions("", message_format, dict(template.unread), restores_suffix, has_processor)
        template.unread.clear()
    processing.ignore("chat_template")

    own = {None: None, "query": keys.length("query_length"), "document": keys.length("document_length")}
    lengths = {kind: most for kind, given in own.items() if (most := fixed or given or length)}
    lowers_case = bool(keys.take("do_lower_case", bool))
    keys.check_all_read()
    return InputOptions(lengths, lowers_case, messages)


def _read_loading(keys: ConfigKeys) -> int | None:
    """What goes to transformers' from_pretrained, under the old names and the new. Returns the tokenizer's limit."""
    for name in ("model_args", "model_kwargs"):
        keys.section(name).ignore(*_LOADING, "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
    for name in ("config_args", "config_kwargs"):
        keys.section(name).ignore(*_LOADING, "use_cache")
    old, new = keys.section("tokenizer_args"), keys.section("processor_kwargs")
    for section in (old, new):
        section.ignore(*_LOADING, "padding_side")
    lengths = old.length("model_max_length"), new.length("model_max_length")
    return lengths[0] or lengths[1]


def _read_tokenizing(keys: ConfigKeys) -> int | None:
    """What goes to each call of the tokenizer. Returns its max_length. A request decides whether a text is cut."""
    keys.ignore(*_PADDING)
    keys.require("truncation", "longest_first", True, False, "do_not_truncate")
    keys.require("add_special_tokens", True)
    return keys.length("max_length")


def _read_modalities(keys: ConfigKeys, output: str) -> tuple[str | None, bool]:
    """The format of messages, if texts are sent as those, and whether the model takes more than text."""
    media = [name for name in keys.unread if any(part in _MEDIA for part in name.split("+"))]
    keys.ignore(*media)
    used = "message" if "message" in keys.unread else "text"
    if media and used not in keys.unread:
        raise ModelError(f"The model's modality_config has {', '.join(media)}, and tsllm embeds only text.")
    options = keys.section(used)
    keys.ignore("text")  # beside message, it is never used
    options.require("method", "forward")
    options.require("method_output_name", output, [output])
    message_format: str = options.require("format", "auto", "flat", "structured")
    return message_format if used == "message" else None, bool(media)
