"""tsllm upgrade"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tsllm.cli.output import printable
from tsllm.errors import SettingsError, TsllmError


def upgrade(
    paths: Annotated[list[Path], typer.Argument(metavar="ARCHIVE...", help="Each a .mar, or an archive's folder.")],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here instead: a .mar, or else a folder.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an archive at --output.")] = False,
) -> None:
    """Give archives the installed engine. Their weights, settings and handlers stay as they are."""
    from tsllm.archive.upgrade import upgrade as upgrade_one

    if output and len(paths) > 1:
        raise SettingsError(f"--output takes one archive, and {len(paths)} were given.")
    has_failed = False
    for path in paths:  # one that is refused does not stop the others
        try:
            outcome = upgrade_one(path.expanduser(), output and output.expanduser(), force=force)
        except (TsllmError, OSError) as error:
            print(printable(f"Error: {path} was not upgraded. {error}"), file=sys.stderr, flush=True)
            has_failed = True
            continue
        if outcome.change:
            line = f"{output or path} now has {outcome.change}."
        else:
            line = f"{path} is up to date{f', and {output} is the same' if output else ''}."
        print(printable("\n  ".join([line, *outcome.notes])), flush=True)
    raise typer.Exit(has_failed)
