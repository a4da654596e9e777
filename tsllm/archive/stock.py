"""A manifest for an archive of torch-model-archiver, which has none of ours, worked out from the model's files."""

from collections.abc import Mapping
from typing import Any

import tsllm
from tsllm.archive import layout
from tsllm.archive.manifest import Manifest, known_prompt
from tsllm.archive.memory import stored_footprint
from tsllm.checkpoints.folder import Checkpoint
from tsllm.loading.estimate import estimate_footprint
from tsllm.loading.selection import open_weights
from tsllm.settings import Settings
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer


def stock_manifest(checkpoint: Checkpoint, stored: Mapping[str, Any], handler: str) -> Manifest:
    settings = Settings.parse(stored, {"trust_remote_code": False})  # to look at an archive runs none of its code
    weights, tokenizer = open_weights(checkpoint, settings, None), load_tokenizer(checkpoint)
    return Manifest(
        format_version=0,
        tsllm_version=tsllm.__version__,
        source="the files in the archive",
        revision=None,
        adapter=None,
        architecture=str((checkpoint.config.get("architectures") or [checkpoint.config["model_type"]])[0]),
        weights=weights.layer_format,
        handler=handler,
        settings={},
        requirements=list(layout.REQUIREMENTS),
        known_prompt=known_prompt(tokenizer, ChatTemplate(checkpoint.folder, tokenizer)),
        memory=stored_footprint(estimate_footprint(weights, settings)),
        recipe="",
        engine="",
        files={},
        task=weights.task,
    )
