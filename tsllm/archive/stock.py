"""Archives that torch-model-archiver made around one of our handlers. They have no engine and no tsllm.json."""

import hashlib
from collections.abc import Mapping
from typing import Any

import tsllm
from tsllm.archive import layout
from tsllm.archive.files import Files
from tsllm.archive.manifest import Manifest, known_prompt
from tsllm.archive.memory import stored_footprint
from tsllm.checkpoints.folder import Checkpoint
from tsllm.loading.additions import Additions
from tsllm.loading.backends.opening import open_for_build
from tsllm.settings import Settings
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer

# The files in handlers/ of earlier releases, by the start of their SHA-256. They import modules that have moved.
_EARLIER_HANDLERS = {
    "8fcc0765f016b8e1": "text",
    "a4872ac6cd017f65": "text",
    "04691825cfee45e0": "classifier",
    "cdb2e0115cba48f7": "embedding",
}


def earlier_handler(source: bytes) -> str | None:
    """The module of tsllm.handlers, such as "text", if the source is an unedited copy of it from an earlier release."""
    return _EARLIER_HANDLERS.get(hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16])


def new_handler(files: Files, name: str) -> str | None:
    """The source to put in place of such a copy. It has only documented names, so later releases can run it too."""
    module = earlier_handler(files.read(name)) if name in files.sizes else None
    return module and f"import tsllm.handlers\n\n\nclass Handler(tsllm.handlers.{module.title()}Handler):\n    pass\n"


def stock_manifest(checkpoint: Checkpoint, stored: Mapping[str, Any], handler: str) -> Manifest:
    """What tsllm.json would say, worked out from the model's files."""
    settings = Settings.parse(stored, {"trust_remote_code": False})  # to look at an archive runs none of its code
    backend, tokenizer = open_for_build(checkpoint, settings), load_tokenizer(checkpoint)
    return Manifest(
        format_version=0,
        tsllm_version=tsllm.__version__,
        source="the files in the archive",
        revision=None,
        adapter=None,
        architecture=str((checkpoint.config.get("architectures") or [checkpoint.config["model_type"]])[0]),
        weights=backend.weights.layer_format,
        handler=handler,
        settings={},
        requirements=list(layout.REQUIREMENTS),
        known_prompt=known_prompt(tokenizer, ChatTemplate(checkpoint.folder, tokenizer)),
        memory=stored_footprint(backend.estimate(Additions())),
        recipe="",
        engine="",
        files={},
        task=backend.weights.task,
    )
