"""Writes EmbeddingGemma's two linear layers, which follow its pooling, as modules of sentence-transformers."""

import json
from pathlib import Path

from tsllm.checkpoints.folder import WEIGHTS
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.safetensors import Tensor, TensorType, encode_header
from tsllm.checkpoints.pooling.config import MODULES_FILE
from tsllm.errors import ModelError


def take_dense_modules(keys: MetadataKeys, tensors: dict[str, Tensor], folder: Path) -> None:
    """Move them from `tensors` into the folder, and list them before the last module there, which normalizes."""
    for number in (2, 3):
        if not (tensor := tensors.pop(f"dense_{number}.weight", None)):
            continue
        if not (folder / MODULES_FILE).exists():
            raise ModelError(f"The GGUF file has a layer dense_{number} to follow its pooling, and no pooling_type.")
        outputs, inputs = tensor.shape
        keys.require(f"dense_{number}_feat_in", inputs)
        keys.require(f"dense_{number}_feat_out", outputs)
        (place := folder / f"{number}_Dense").mkdir()
        config = {"out_features": outputs, "bias": False, "activation_function": "torch.nn.Identity"}
        (place / "config.json").write_text(json.dumps(config | {"in_features": inputs}))
        header = encode_header({"linear.weight": TensorType("F32", tensor.shape)})
        (place / WEIGHTS).write_bytes(header + tensor.read_floats().tobytes())
        *modules, last = json.loads((folder / MODULES_FILE).read_text())
        dense = {"type": "sentence_transformers.models.Dense", "path": place.name}
        (folder / MODULES_FILE).write_text(json.dumps([*modules, dense, last]))
