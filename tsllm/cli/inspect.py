"""tsllm inspect and tsllm verify"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import ModelError, shown
from tsllm.settings import Settings
from tsllm.utils.sizes import format_size

ArchivePath = Annotated[Path, typer.Argument(metavar="ARCHIVE", help="A .mar, or an archive's folder.")]


def inspect(path: ArchivePath, as_json: options.Json = False) -> None:
    """Show what an archive is, and what memory it needs. Runs none of its code."""
    from tsllm.archive.memory import describe_caches
    from tsllm.archive.reader import Archive
    from tsllm.loading.estimate import full_length_bytes
    from tsllm.loading.memory import model_length

    archive = Archive(path)
    manifest, settings = archive.manifest, Settings.parse(archive.settings)
    size = manifest.footprint
    length, needed = model_length(settings, size.max_positions), full_length_bytes(size, settings)
    if as_json:
        summary = {"name": archive.name, "version": archive.version, "max_model_len": length, "worker_bytes": needed}
        summary["loras"] = archive.lora_names
        print(json.dumps(summary | asdict(manifest), indent=2, default=str))
        return
    cache = describe_caches(size, length)
    made = f"version {manifest.format_version}, by tsllm {manifest.tsllm_version}"
    rows = {
        "Model": f"{archive.name} {archive.version}: {manifest.architecture}, {manifest.weights} weights",
        "Source": f"{manifest.source}{f' at {manifest.revision}' if manifest.revision else ''}",
        "Adapter": manifest.adapter,
        "LoRA": ", ".join(archive.lora_names),
        "Handler": manifest.handler,
        "Format": "torch-model-archiver's, which runs on the installed tsllm" if archive.is_stock else made,
        "Files": f"{len(archive.files.sizes)}, {format_size(sum(archive.files.sizes.values()))}",
        "Settings": ", ".join(f"{key}={shown(value)}" for key, value in settings.changed().items()) or "the defaults",
        "Needs": ", ".join(map(str, manifest.requirements)),
        "Memory": f"{format_size(needed)} for a worker on a CPU, with one request of {length} tokens",
        "": f"weights {format_size(size.weight_bytes)}, working memory {format_size(size.working_bytes)}, {cache}",
    }
    for label, text in rows.items():
        if text:
            print(printable(f"{label:<10}{text}"))


def verify(path: ArchivePath) -> None:
    """Compare every file of an archive with its recorded hash. Runs none of its code."""
    from tsllm.archive.verify import damage_in

    if damage := list(damage_in(path)):
        raise ModelError("\n  ".join([f"{path} is damaged. Build or copy it again.", *damage]))
    print(f"{path} is whole.")
