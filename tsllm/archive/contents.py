"""The entries of an archive."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path

import yaml

import tsllm
from tsllm.archive import layout
from tsllm.archive.writer import Chunk, Entry
from tsllm.checkpoints.folder import WEIGHTS, WEIGHTS_INDEX, Checkpoint
from tsllm.checkpoints.quantization import quantization_config
from tsllm.checkpoints.tensors import encode_header
from tsllm.checkpoints.weights import Weights
from tsllm.errors import SettingsError, shown
from tsllm.files import read_text
from tsllm.native.abi import LIBRARY, library_path
from tsllm.native.runtime import Runtime
from tsllm.settings import Settings

HANDLERS = ("text", "classifier")
_NOT_FOR_WORKERS = ("cli", "server", "bench")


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
        raise SettingsError(f"{path} must define a subclass of tsllm.handlers.TextHandler.")
    return Path(layout.USER_HANDLER).stem, [Entry.of_text(layout.USER_HANDLER, source)]


def metadata_entries(name: str, version: str, settings: Settings, manifest: dict[str, object]) -> list[Entry]:
    model = {"modelName": name, "modelVersion": version, "handler": layout.ENTRY, "configFile": layout.MODEL_YAML}
    model["requirementsFile"] = layout.REQUIREMENTS_FILE
    manifest = {"format_version": layout.FORMAT_VERSION, "tsllm_version": tsllm.__version__, **manifest}
    return [
        _json(layout.TORCHSERVE_MANIFEST, {"runtime": "python", "archiverVersion": "0.12.0", "model": model}),
        _json(layout.MANIFEST, manifest),
        Entry.of_text(layout.MODEL_YAML, yaml.safe_dump(layout.model_yaml(settings), sort_keys=False)),
        Entry.of_text(layout.REQUIREMENTS_FILE, "\n".join(layout.REQUIREMENTS) + "\n"),
    ]


def engine_entries() -> list[Entry]:
    package = Path(tsllm.__file__).parent
    parts = [part for part in package.iterdir() if part.name not in _NOT_FOR_WORKERS]
    # Part by part, because handlers is a link in a checkout, and rglob does not follow links.
    paths = sorted(path for part in parts for path in (part.rglob("*.py") if part.is_dir() else [part]))
    return [
        Entry.of_file(layout.ENTRY, package / "archive" / "entry.py"),
        *(Entry.of_file(f"tsllm/{path.relative_to(package)}", path) for path in paths if path.suffix == ".py"),
        Entry.of_file(f"tsllm/{LIBRARY}", library_path()),
    ]


def model_entries(checkpoint: Checkpoint, weights: Weights) -> list[Entry]:
    folder, paths = checkpoint.folder, checkpoint.small_files()
    made = []
    if weights.quantization and not weights.stored_quantization:
        paths.remove(folder / "config.json")
        config = checkpoint.config | {"quantization_config": quantization_config(weights.quantization)}
        config["tie_word_embeddings"] = weights.shape.tied
        made = [_json(f"{layout.MODEL_FOLDER}/config.json", config), _quantized_weights(weights)]
    else:
        shards = checkpoint.shard_names()
        paths += [folder / name for name in (shards if shards == [WEIGHTS] else [WEIGHTS_INDEX, *shards])]
    return [Entry.of_file(f"{layout.MODEL_FOLDER}/{path.relative_to(folder)}", path) for path in paths] + made


def _quantized_weights(weights: Weights) -> Entry:
    types = {name: kind for p in weights.parameters for name, kind in weights.types(p, quantized=True).items()}
    header = encode_header(types)

    def chunks() -> Iterator[Chunk]:
        runtime = Runtime()
        yield header
        for parameter in weights.parameters:
            if len(parameter.shape) == 1:
                yield weights.tensors[parameter.name].read().tobytes()
                continue
            all_scales = []
            for _, values, scales in weights.rows(parameter, runtime):
                assert scales is not None
                yield values.data.cast("B")
                all_scales.append(scales.tobytes())
            yield from all_scales

    return Entry(f"{layout.MODEL_FOLDER}/{WEIGHTS}", len(header) + sum(kind.nbytes for kind in types.values()), chunks)


def _json(name: str, value: object) -> Entry:
    return Entry.of_text(name, json.dumps(value, indent=2) + "\n")
