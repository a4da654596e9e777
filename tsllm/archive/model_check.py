"""Finds what would stop a model from loading, without reading its weights. For build, upgrade and doctor."""

from dataclasses import replace
from typing import Any, NamedTuple

from tsllm.archive.manifest import known_prompt
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.lora import Adapter
from tsllm.engine.defaults import Defaults
from tsllm.errors import OTHER_MODELS, ModelError
from tsllm.loading.additions import Additions
from tsllm.loading.backends.base import Backend
from tsllm.loading.backends.opening import open_for_build
from tsllm.loading.memory import model_length
from tsllm.settings import Settings
from tsllm.text.templates.chat_format import ChatFormat
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import Finding


class CheckedModel(NamedTuple):
    backend: Backend  # its weights are not read yet
    additions: Additions
    known_prompt: dict[str, Any]
    findings: list[Finding]


def check_model(
    checkpoint: Checkpoint,
    settings: Settings,
    tokenizer: Tokenizer,
    adapter: Adapter | None = None,
    *,
    keeps_fp8: bool = False,
) -> CheckedModel:
    """Raises for whatever would stop a load."""
    backend = open_for_build(checkpoint, settings, adapter, keeps_fp8=keeps_fp8)
    weights = backend.weights
    model_length(settings, weights.max_positions)
    chat = ChatFormat.load(checkpoint.folder, tokenizer, settings)
    Defaults.read(checkpoint, tokenizer, settings.override_generation_config, weights.vocab_size, weights.task)
    additions = backend.open_additions(tokenizer, adapter)
    findings = [*chat.findings()] if weights.task == "generate" else []
    return CheckedModel(backend, additions, known_prompt(tokenizer, chat.template), findings + additions.warnings)


def checked_tokenizer(checkpoint: Checkpoint, settings: Settings, *, trust_remote_code: bool = False) -> Tokenizer:
    """An image or speech model has no tokenizer that we can read. Its kind is the more useful reason to give."""
    try:
        return load_tokenizer(checkpoint, trust_remote_code=trust_remote_code)
    except ModelError:
        try:
            open_for_build(checkpoint, replace(settings, trust_remote_code=trust_remote_code))
        except ModelError as error:
            if OTHER_MODELS in str(error):
                raise error from None
        raise
