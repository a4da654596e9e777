"""Writes a GGUF embedding model's pooling_type as a pooling config, in sentence-transformers' files."""

import json
from pathlib import Path

from gguf import PoolingType

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys

_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_UNSPECIFIED = (-1, 0xFFFFFFFF)
# llama.cpp's server gives vectors of unit length.
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def write_pooling(keys: MetadataKeys, folder: Path) -> None:
    """A model that pools nothing gets no files, and so generates."""
    kind = keys.get("pooling_type", PoolingType.NONE)
    if kind == PoolingType.RANK:
        raise keys.refusal(
            "pooling_type", "which is a reranker's that does not answer yes or no. Build that from its original files"
        )
    keys.require("pooling_type", PoolingType.NONE, *_UNSPECIFIED, *_MODES)
    if kind in _MODES:
        modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in _MODULES.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (place := folder / _MODULES["Pooling"]).mkdir()
        (place / "config.json").write_text(json.dumps({"pooling_mode": _MODES[kind]}))
