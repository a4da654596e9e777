"""The `tsllm` command. Each module holds one subcommand, and imports what it needs only when it runs."""

import io
import signal
import sys
from typing import Annotated

import typer

import tsllm
from tsllm.cli.batch import batch
from tsllm.cli.bench import bench
from tsllm.cli.build import build
from tsllm.cli.chat import chat
from tsllm.cli.doctor import doctor
from tsllm.cli.export import export
from tsllm.cli.inspect import inspect, verify
from tsllm.cli.listing import list_archives
from tsllm.cli.output import printable
from tsllm.cli.serve import serve
from tsllm.cli.swap import swap
from tsllm.cli.upgrade import upgrade
from tsllm.errors import TsllmError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (build, serve, upgrade, swap, chat, batch, bench, inspect, verify, doctor, export):
    app.command()(command)
app.command("list")(list_archives)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tsllm {tsllm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serve large language models on TorchServe."""


def main(arguments: list[str] | None = None) -> None:
    # Unwind as for Ctrl-C, so that partial files and child processes are cleaned up.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is meant
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that is not in UTF-8
    try:
        app(arguments, prog_name="tsllm")
    except TsllmError as error:
        sys.exit(printable(f"Error: {error}"))
    except OSError as error:
        sys.exit(printable(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}."))
