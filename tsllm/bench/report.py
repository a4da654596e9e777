"""Timings to figures, a table and a chart."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from tsllm.bench.client import Timing
from tsllm.bench.workloads import WORKLOADS

Result = dict[str, Any]

UNITS = {"output_tokens_per_s": "output tokens/s", "prompt_tokens_per_s": "prompt tokens/s"}
UNITS["requests_per_s"] = "requests/s"


def percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    """The usual percentiles, in milliseconds."""
    return {f"p{p}": round(float(np.percentile(seconds, p)) * 1000, 2) for p in (50, 90, 99)} if seconds else None


def gaps(timing: Timing) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(timing.arrivals)]


def summarize(target: str, workload: str, rounds: list[list[Timing]]) -> Result:
    """Rates are the median of the rounds; percentiles are over all of their requests."""
    rates: dict[str, list[float]] = {key: [] for key in UNITS}
    for timings in rounds:
        seconds = max(t.finished for t in timings) - min(t.sent for t in timings)
        rates["output_tokens_per_s"].append(sum(t.output_tokens for t in timings) / seconds)
        rates["prompt_tokens_per_s"].append(sum(t.prompt_tokens for t in timings) / seconds)
        rates["requests_per_s"].append(len(timings) / seconds)
    every = [timing for timings in rounds for timing in timings]
    streamed = [timing for timing in every if timing.arrivals]
    return {
        "target": target,
        "workload": workload,
        **{key: round(statistics.median(values), 2) for key, values in rates.items()},
        "rounds": [round(value, 2) for value in rates[WORKLOADS[workload].headline]],
        "time_to_first_token_ms": percentiles([t.arrivals[0] - t.sent for t in streamed]),
        # A server may send several tokens at once, so a request's mean gap is given as well.
        "time_between_tokens_ms": percentiles([gap for t in streamed for gap in gaps(t)]),
        "time_per_output_token_ms": percentiles([statistics.mean(gaps(t)) for t in streamed if gaps(t)]),
        "request_ms": percentiles([t.finished - t.sent for t in every]),
    }


def headline(result: Result) -> float:
    return float(result[WORKLOADS[result["workload"]].headline])


def table(results: list[Result]) -> Table:
    out = Table(caption="Times are in ms, as median / 99th percentile.", box=None, pad_edge=False)
    for title in ("workload", "server", "throughput", "ratio", "first token", "between tokens"):
        out.add_column(title, overflow="fold")
    firsts: dict[str, float] = {}
    for result in results:
        name, value = result["workload"], headline(result)
        times = (result[key] for key in ("time_to_first_token_ms", "time_between_tokens_ms"))
        out.add_row(
            name,
            Text(result["target"]),
            f"{value:,.1f} {UNITS[WORKLOADS[name].headline]}",
            f"{value / (firsts.setdefault(name, value) or 1):.2f}x",
            *(f"{time['p50']:.0f} / {time['p99']:.0f}" if time else "-" for time in times),
        )
    return out


def draw_chart(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(result["workload"] for result in results))
    targets = list(dict.fromkeys(result["target"] for result in results))
    figure = Figure(figsize=(1.8 + 2.4 * len(workloads), 1.1 + 0.36 * len(targets)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True):
        values = {targets.index(r["target"]): headline(r) for r in results if r["workload"] == name}
        bars = axes.barh(list(values), list(values.values()), color=[f"C{row}" for row in values])
        axes.bar_label(bars, [f"{v:,.0f}" if v >= 100 else f"{v:.1f}" for v in values.values()], padding=3)
        axes.set_title(f"{name}\n{UNITS[WORKLOADS[name].headline]}", fontsize=10)
        axes.set_yticks(range(len(targets)), targets, parse_math=False)
        axes.set(xticks=[], xlim=(0, 1.3 * max(values.values()) or 1), ylim=(len(targets) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
