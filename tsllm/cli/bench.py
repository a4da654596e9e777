"""tsllm bench"""

import importlib.util
import json
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tsllm.bench.workloads import STANDARD, WORKLOADS
from tsllm.errors import SettingsError, TsllmError, shown

if TYPE_CHECKING:
    from tsllm.bench.client import Target

_TARGET = re.compile(r"(?:([^=/]+)=)?(https?://.+)")
_EACH = "Give one for all servers, or one for each in order."


def bench(
    urls: Annotated[list[str], typer.Argument(metavar="[NAME=]URL...", help="Base URLs, which end in /v1.")],
    workload: Annotated[
        list[str] | None, typer.Option(help=f"Of {', '.join(WORKLOADS)}. Default: the first four.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help=f"Default: the server's first. {_EACH}")] = None,
    api_key: Annotated[list[str] | None, typer.Option(help=_EACH)] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="The servers take turns; the median counts.")] = 1,
    stream: Annotated[bool, typer.Option(help="Token times need streaming.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw throughput, as .png, .svg or .pdf.")] = None,
) -> None:
    """Measure OpenAI-style servers side by side."""
    from rich.console import Console
    from rich.progress import Progress

    from tsllm.bench import report
    from tsllm.bench.client import Timing, run_jobs

    targets, names = _targets(urls, model or [], api_key or []), list(dict.fromkeys(workload or STANDARD))
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise SettingsError(f"There is no workload {shown(unknown[0])}. Choose from {', '.join(WORKLOADS)}.")
    if chart and (chart.suffix not in (".png", ".svg", ".pdf") or not chart.parent.is_dir()):
        raise SettingsError(
            f"--chart takes a .png, .svg or .pdf file in a folder that exists, not {shown(str(chart))}."
        )
    if chart and not importlib.util.find_spec("matplotlib"):
        raise TsllmError("--chart needs matplotlib: pip install matplotlib")

    results = []
    with Progress(console=Console(stderr=True), refresh_per_second=2) as progress:
        for name in names:
            load = WORKLOADS[name]
            bar = progress.add_task(name, total=rounds * len(targets) * load.requests)

            def advance(bar: int = bar) -> None:
                progress.advance(bar)  # type: ignore[arg-type]

            timings: list[list[list[Timing]]] = [[] for _ in targets]
            for _ in range(rounds):
                for target, own in zip(targets, timings, strict=True):
                    # Fresh words for each, in case two URLs lead to one cache.
                    jobs = load.jobs(secrets.randbits(64))
                    own.append(run_jobs(target, jobs, load.clients, stream=stream, on_reply=advance))
            results += [report.summarize(target.name, name, own) for target, own in zip(targets, timings, strict=True)]
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(report.table(results))
    if chart:
        report.draw_chart(results, chart)


def _targets(urls: list[str], models: list[str], keys: list[str]) -> list["Target"]:
    from tsllm.bench.client import Target

    for option, values in (("--model", models), ("--api-key", keys)):
        if len(values) not in (0, 1, len(urls)):
            raise SettingsError(f"{option} was given {len(values)} times for {len(urls)} servers. {_EACH}")
    targets = []
    for index, url in enumerate(urls):
        if not (match := _TARGET.fullmatch(url)):
            raise SettingsError(f"A server is a URL such as http://127.0.0.1:8080/v1, or NAME=URL, not {shown(url)}.")
        model, key = (values[index % len(values)] if values else None for values in (models, keys))
        targets.append(Target(match[1] or match[2], match[2], model, key))
    return targets
