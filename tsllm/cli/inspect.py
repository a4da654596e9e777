"""tsllm inspect and tsllm verify"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tsllm
from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import ModelError, shown
from tsllm.settings import Settings
from tsllm.utils.sizes import format_size

if TYPE_CHECKING:
    from tsllm.archive.ordinary import AnyArchive, OrdinaryArchive
    from tsllm.archive.reader import Archive

Rows = list[tuple[str, str | None]]  # labels and texts; a row without a text is left out
ArchivePath = Annotated[Path, typer.Argument(metavar="ARCHIVE", help="A .mar, or an archive's folder.")]


def inspect(path: ArchivePath, as_json: options.Json = False) -> None:
    """Show what an archive is, and what memory it needs. Runs none of its code."""
    from tsllm.archive.ordinary import OrdinaryArchive, open_archive

    archive = open_archive(path)
    facts, rows = _ordinary(archive) if isinstance(archive, OrdinaryArchive) else _ours(archive)
    if as_json:
        print(json.dumps({"name": archive.name, "version": archive.version} | facts, indent=2, default=str))
        return
    for label, text in rows:
        if text:
            print(printable(f"{label:<10}{text}"))


def _ordinary(archive: "OrdinaryArchive") -> tuple[dict[str, Any], Rows]:
    model, sizes = archive.model, archive.files.sizes
    facts = {"kind": "ordinary", "task": "predict", "handler": model["handler"], "model": model}
    facts |= {"settings": _torchserve_keys(archive), "files": {name: {"size": n} for name, n in sizes.items()}}
    return facts, [
        ("Model", f"{archive.name} {archive.version}: an ordinary TorchServe archive, with no engine of tsllm"),
        ("Handler", model["handler"]),
        ("Weights", model.get("serializedFile")),
        ("Class", model.get("modelFile")),
        ("Files", _files(archive)),
        ("Settings", _listed(archive.yaml) or "TorchServe's defaults"),
        ("Needs", model.get("requirementsFile") and f"the packages in its {model['requirementsFile']}"),
        ("Serving", f"`tsllm serve` and stock TorchServe answer at /predictions/{archive.name}"),
    ]


def _ours(archive: "Archive") -> tuple[dict[str, Any], Rows]:
    from tsllm.archive.engine import engine_state
    from tsllm.archive.engine_check import check_engine
    from tsllm.archive.memory import describe_caches
    from tsllm.loading.estimate import full_length_bytes
    from tsllm.loading.memory import model_length

    manifest, settings = archive.manifest, Settings.parse(archive.settings)
    size = manifest.footprint
    length, needed = model_length(settings, size.max_positions), full_length_bytes(size, settings)
    engine = check_engine(archive)
    facts: dict[str, Any] = {"kind": "tsllm-handler" if archive.is_stock else "tsllm", "loras": archive.lora_names}
    facts |= {"max_model_len": length, "worker_bytes": needed, "installed_version": tsllm.__version__}
    facts["engine_state"] = ("older" if engine.fix else None) if archive.is_stock else engine_state(manifest)
    parts = f"weights {format_size(size.weight_bytes)}, working memory {format_size(size.working_bytes)}"
    return facts | asdict(manifest), [
        ("Model", f"{archive.name} {archive.version}: {manifest.architecture}, {manifest.weights} weights"),
        ("Task", manifest.task),
        ("Source", f"{manifest.source}{f' at {manifest.revision}' if manifest.revision else ''}"),
        ("Adapter", manifest.adapter),
        ("LoRA", ", ".join(archive.lora_names)),
        ("Handler", manifest.handler),
        ("Format", "torch-model-archiver's" if archive.is_stock else f"version {manifest.format_version}"),
        ("Engine", engine.message),
        ("", engine.fix),
        ("Files", _files(archive)),
        ("Settings", _listed(settings.changed()) or "the defaults"),
        ("Needs", ", ".join(map(str, manifest.requirements))),
        ("Memory", f"{format_size(needed)} for a worker on a CPU, with one request of {length} tokens"),
        ("", f"{parts}, {describe_caches(size, length)}"),
    ]


def _torchserve_keys(archive: "OrdinaryArchive") -> dict[str, Any]:
    """The YAML's plain values. Its sections are the handler's, and may hold what JSON cannot."""
    return {str(key): value for key, value in archive.yaml.items() if isinstance(value, str | int | float)}


def _files(archive: "AnyArchive") -> str:
    return f"{len(archive.files.sizes)}, {format_size(sum(archive.files.sizes.values()))}"


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in settings.items())


def verify(path: ArchivePath) -> None:
    """Compare every file of an archive with its recorded hash. Runs none of its code."""
    from tsllm.archive.verify import damage_in

    if damage := list(damage_in(path)):
        raise ModelError("\n  ".join([f"{path} is damaged. Build or copy it again.", *damage]))
    print(f"{path} is whole.")
