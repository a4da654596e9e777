"""tsllm list"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import TsllmError
from tsllm.utils.findings import enforce
from tsllm.utils.sizes import format_size

if TYPE_CHECKING:
    from tsllm.archive.ordinary import AnyArchive

_KEYS = ("file", "name", "version", "kind", "task", "architecture", "weights", "handler", "loras", "bytes", "engine")


def list_archives(
    store: Annotated[Path, typer.Option(help="The folder of archives.")] = Path("model_store"),
    as_json: options.Json = False,
) -> None:
    """Show the archives in a store. Reads no weights, and runs none of their code."""
    from tsllm.archive.ordinary import store_paths

    rows = [_row(path) for path in store_paths(store)]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    if not rows:
        print(printable(f"{store} has no archives. `tsllm build MODEL` makes one."))
        return
    table = [["FILE", "NAME", "VERSION", "MODEL", "SIZE", "ENGINE"], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip())
    for row in rows:
        if row["error"]:
            print(f"\n{_one_line(row['file'])}: {_one_line(row['error'])}")
    if any(row["engine_state"] in ("older", "different") for row in rows):
        print("\n`tsllm upgrade ARCHIVE...` gives older and different archives the installed engine.")


def _row(path: Path) -> dict[str, Any]:
    """Every row has every key, with None for what does not apply."""
    from tsllm.archive.ordinary import open_archive

    row = dict.fromkeys((*_KEYS, "engine_state", "error")) | {"file": path.name}
    try:
        return row | _facts(open_archive(path, reads_model=False))
    except TsllmError as error:
        return row | {"kind": "broken", "error": str(error)}


def _facts(archive: "AnyArchive") -> dict[str, Any]:
    from tsllm.archive.checks import check_model_files
    from tsllm.archive.engine import engine_state
    from tsllm.archive.ordinary import OrdinaryArchive
    from tsllm.archive.stock import new_handler

    facts: dict[str, Any] = {"name": archive.name, "version": archive.version, "loras": archive.lora_names}
    facts |= {"bytes": sum(archive.files.sizes.values())}
    if isinstance(archive, OrdinaryArchive):
        return facts | {"kind": "ordinary", "task": "predict", "handler": archive.model["handler"]}
    if archive.is_stock:
        state = "older" if new_handler(archive.files, archive.handler_file) else None
        return facts | {"kind": "tsllm-handler", "handler": archive.handler_file, "engine_state": state}
    manifest = archive.manifest
    enforce(check_model_files(manifest, archive.files.sizes.get))
    facts |= {key: getattr(manifest, key) for key in ("task", "architecture", "weights", "handler")}
    return facts | {"kind": "tsllm", "engine": manifest.tsllm_version, "engine_state": engine_state(manifest)}


def _cells(row: dict[str, Any]) -> list[str]:
    model = {
        "tsllm": f"{row['architecture']}, {row['weights']}, {row['task']}",
        "tsllm-handler": f"a tsllm handler, {row['handler']}",
        "ordinary": f"ordinary, {row['handler']}",
        "broken": "broken",
    }[row["kind"]]
    state = row["engine_state"] if row["engine_state"] != "current" else None
    engine = " ".join(filter(None, [row["engine"], state and f"({state})"]))
    size = row["bytes"] and format_size(row["bytes"])
    return [_one_line(cell or "-") for cell in (row["file"], row["name"], row["version"], model, size, engine)]


def _one_line(text: object) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")
