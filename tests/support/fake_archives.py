"""Archives and adapters without weights, for workers that never load a model."""

import json
import zipfile

import numpy as np
import yaml
from safetensors.numpy import save_file

import tsllm
from tsllm.archive import layout
from tsllm.archive.manifest import Manifest
from tsllm.archive.ordinary import open_archive
from tsllm.settings import Settings

GB = 10**9


def fake_archive(
    folder, name, version="1.0", *, file=None, task="generate", weights=GB, token_bytes=1000, loras=(), **settings
):
    """Our manifest and YAML, with no model. Its footprint has these weights, and a context of 4,096 tokens."""
    memory = {"weight_bytes": weights, "working_bytes": 0, "block_bytes": 16 * token_bytes, "block_size": 16}
    texts = dict.fromkeys(("source", "architecture", "handler", "recipe", "engine"), "fake")
    manifest = Manifest(
        **texts,
        format_version=layout.FORMAT_VERSION,
        tsllm_version=tsllm.__version__,
        revision=None,
        adapter=None,
        weights="bfloat16",
        settings=settings,
        requirements=[],
        known_prompt={},
        memory=memory | {"max_positions": 4096},
        files={},
        task=task,
    )
    files = {
        layout.MANIFEST: manifest.to_json(),
        **{f"model/tsllm_loras/{lora}/adapter_config.json": "{}" for lora in loras},
    }
    return _write(
        folder / (file or f"{name}.mar"),
        name,
        version,
        layout.ENTRY,
        layout.model_yaml(Settings.parse(settings)),
        files,
    )


def fake_ordinary_archive(folder, name, version="1.0", *, file=None, **model_yaml):
    return _write(folder / (file or f"{name}.mar"), name, version, "handler.py", model_yaml, {"handler.py": ""})


def _write(path, name, version, handler, model_yaml, files):
    model = {"modelName": name, "modelVersion": version, "handler": handler, "configFile": layout.MODEL_YAML}
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(draft := path.with_name(".draft"), "w") as archive:
        archive.writestr(layout.TORCHSERVE_MANIFEST, json.dumps({"runtime": "python", "model": model}))
        archive.writestr(layout.MODEL_YAML, yaml.safe_dump(model_yaml))
        for entry, text in files.items():
            archive.writestr(entry, text)
    draft.replace(path)
    return open_archive(path)


def fake_adapter(folder, value=1.0):
    """A PEFT adapter that changes one matrix."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1}))
    tensors = {f"base_model.model.q_proj.lora_{part}.weight": np.full((1, 1), value, np.float32) for part in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
