"""The entries of an archive."""

import ast
import json
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

import tsllm
from tsllm.archive import layout
from tsllm.archive.writer import Chunk, Entry
from tsllm.checkpoints.folder import WEIGHTS, Checkpoint
from tsllm.checkpoints.formats.safetensors import encode_header
from tsllm.checkpoints.labels import HEAD_TOKENS
from tsllm.checkpoints.parameters import Weights
from tsllm.checkpoints.quantization import LEVELS_SUFFIX, Weight, quantization_config
from tsllm.checkpoints.quantized.scheme_options import MODELOPT_FILE
from tsllm.errors import SettingsError, shown
from tsllm.loading.loras import LORA_FOLDER, Lora
from tsllm.native.runtime import Runtime
from tsllm.settings import Settings
from tsllm.text.tokenizer.auto_tokenizer import stored_files
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.files import read_text

HANDLERS = ("text", "classifier", "embedding")


def handler_entries(handler: str) -> tuple[str, list[Entry]]:
    """The module that defines the handler, and its file if it is the user's. The file is parsed, never run."""
    if handler in HANDLERS:
        return f"tsllm.handlers.{handler}", []
    path = Path(handler).expanduser()
    if not path.is_file():
        raise SettingsError(
            f"--handler takes {', '.join(HANDLERS)} or a Python file, and there is no {shown(handler)}."
        )
    source = read_text(path, SettingsError)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise SettingsError(f"{path} is not valid Python: {error}.") from None
    if not any(isinstance(node, ast.ClassDef) and node.bases for node in ast.walk(tree)):
        raise SettingsError(f"{path} must define a subclass of tsllm.handlers.GenerationHandler or TextHandler.")
    return Path(layout.USER_HANDLER).stem, [Entry.of_text(layout.USER_HANDLER, source)]


def metadata_entries(
    name: str, version: str, settings: Settings, requirements: Sequence[str] = layout.REQUIREMENTS
) -> list[Entry]:
    model = {"modelName": name, "modelVersion": version, "handler": layout.ENTRY, "configFile": layout.MODEL_YAML}
    model["requirementsFile"] = layout.REQUIREMENTS_FILE
    return [
        _json(layout.TORCHSERVE_MANIFEST, {"runtime": "python", "archiverVersion": "0.12.0", "model": model}),
        Entry.of_text(layout.MODEL_YAML, yaml.safe_dump(layout.model_yaml(settings), sort_keys=False)),
        Entry.of_text(layout.REQUIREMENTS_FILE, "\n".join(requirements) + "\n"),
        *(Entry.of_text(*each) for each in rendezvous_files().items() if settings.tensor_parallel_size > 1),
    ]


def rendezvous_files() -> dict[str, str]:
    """A package that torchrun finds as a plugin, because TorchServe puts a model's folder on its path."""
    module = "tsllm_rendezvous"
    return {
        f"{module}.py": (Path(tsllm.__file__).parent / "runners" / "rendezvous.py").read_text(),
        f"{module}-1.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n",
        f"{module}-1.dist-info/entry_points.txt": f"[torchrun.handlers]\n{layout.RENDEZVOUS} = {module}:plugin\n",
    }


def model_entries(
    checkpoint: Checkpoint,
    weights: Weights,
    tokenizer: Tokenizer,
    *,
    merged: bool,
    code: bool,
    place: str = layout.MODEL_FOLDER,
    tower: Sequence[Weight] = (),
) -> list[Entry]:
    """The weight files go in as they are, unless something has changed them. A vision `tower` is never quantized."""
    folder, texts = checkpoint.folder, stored_files(tokenizer)
    paths = [path for path in checkpoint.small_files(code=code) if path.name not in (*texts, MODELOPT_FILE)]
    made = [Entry.of_text(f"{place}/{name}", text) for name, text in texts.items()]
    is_changed = merged or HEAD_TOKENS in checkpoint.config
    if is_changed or not checkpoint.is_safetensors or weights.quantization != weights.stored_quantization:
        paths.remove(folder / "config.json")
        stored, changes = weights.for_archive()
        if weights.quantization:
            changes["quantization_config"] = quantization_config(weights.quantization)
        made += [
            _json(f"{place}/config.json", _unmarked(checkpoint.config) | changes),
            _weights_entry([*stored, *tower], place),
        ]
    else:
        paths += [folder / name for name in dict.fromkeys([checkpoint.weight_file, *checkpoint.shard_names()])]
    return [Entry.of_file(f"{place}/{path.relative_to(folder)}", path) for path in paths] + made


def lora_entries(loras: Sequence[Lora]) -> list[Entry]:
    place = f"{layout.MODEL_FOLDER}/{LORA_FOLDER}"
    return [Entry.of_file(f"{place}/{lora.name}/{path.name}", path) for lora in loras for path in lora.adapter.files]


def _unmarked(config: dict[str, Any]) -> dict[str, Any]:
    """The config without the keys of another program's quantization."""
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "quantization")}
    return kept | ({"text_config": _unmarked(text)} if isinstance(text := kept.get("text_config"), dict) else {})


def _weights_entry(weights: list[Weight], place: str) -> Entry:
    types = {name: kind for weight in weights for name, kind in weight.types.items()}
    header = encode_header(types)

    def chunks() -> Iterator[Chunk]:
        runtime = Runtime()
        yield header
        for weight in weights:
            all_scales = []
            for _, values, scales in weight.rows(runtime):
                yield values.reshape(-1).view("u1").data
                if scales is not None:
                    all_scales.append(scales.tobytes())
            yield from all_scales
            if weight.name + LEVELS_SUFFIX in types:
                yield array("b", weight.levels).tobytes()

    return Entry(f"{place}/{WEIGHTS}", len(header) + sum(kind.nbytes for kind in types.values()), chunks)


def _json(name: str, value: object) -> Entry:
    return Entry.of_text(name, json.dumps(value, indent=2) + "\n")
