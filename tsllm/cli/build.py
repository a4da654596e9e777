"""tsllm build"""

import gc
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.utils.findings import enforce
from tsllm.utils.sizes import format_size

if TYPE_CHECKING:
    from tsllm.archive.builder import Build
    from tsllm.checkpoints.folder import Checkpoint
    from tsllm.settings import Settings

_MOST_MEASURED_BYTES = 2 << 30  # of int4 weights: about 3 billion parameters


class Format(StrEnum):
    mar = "mar"
    dir = "dir"


def build(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a model folder, or a GGUF or llama2.c file.")
    ],
    name: options.Name = None,
    version: Annotated[str, typer.Option(help="The model's version in URLs.")] = "1.0",
    store: options.Store = Path("model_store"),
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: STORE/NAME.mar.")] = None,
    form: Annotated[
        Format, typer.Option("--format", help="One file, or a folder that needs no unpacking.")
    ] = Format.mar,
    force: options.Force = False,
    quantize: options.Quantize = None,
    handler: options.Handler = "text",
    extra_files: options.ExtraFiles = None,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    trust_remote_code: options.Trust = False,
    config: options.Config = None,
    assignments: options.Set = None,
    draft: options.Draft = None,
    calibration: options.Calibration = None,
    lora: options.Lora = None,
) -> None:
    """Turn a model into an archive that stock TorchServe serves."""
    gc.set_threshold(200_000)  # half of a small build is imports, which make many objects and no garbage
    from tsllm.archive.builder import Build, Recipe, default_name

    settings = options.read_settings(config, assignments, quantize, trust_remote_code, draft, lora)
    recipe = Recipe(
        model,
        name or default_name(model),
        version,
        store,
        form is Format.mar,
        handler,
        settings,
        revision,
        options.one_adapter(adapter),
        options.split_paths(extra_files),
        output,
        calibration,
    )
    recipe.check_target(force=force)
    write(Build(recipe, announce))
    gc.freeze()  # or the exit would search them all


def announce(checkpoint: "Checkpoint", settings: "Settings") -> None:
    from tsllm.loading.forecast import forecast

    for finding in forecast(checkpoint, settings).findings():
        print(printable(finding.message), flush=True)


def write(job: "Build") -> None:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

    from tsllm.archive.writer import Entry
    from tsllm.checkpoints.quantized.report import conversion_report

    def group(entry: Entry) -> str:
        return Path(entry.name).name if entry.name.endswith(".safetensors") else "engine, tokenizer and settings"

    enforce(job.findings, lambda warning: print(warning, file=sys.stderr))
    if job.layers_to_calibrate:
        with Progress(console=Console(stderr=True)) as layers:
            bar = layers.add_task("Calibrating int4 (--calibration none skips this)", total=job.layers_to_calibrate)
            job.calibrate(lambda: layers.advance(bar))
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(True), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bars = {
            name: progress.add_task(name, total=sum(entry.size for entry in job.entries if group(entry) == name))
            for name in dict.fromkeys(map(group, job.entries))
        }
        target = job.write(lambda entry, size: progress.advance(bars[group(entry)], size))
    size = format_size(sum(entry.size for entry in job.entries))
    print(f"Built {target} ({size}, {job.weights.layer_format} weights).", flush=True)
    if job.checkpoint.mmproj:
        print(f"Its vision tower is that of {job.checkpoint.mmproj}.", flush=True)
    if note := conversion_report(job.weights):
        print(note, flush=True)
    if job.weights.quantization == "int4" and not (job.weights.stored_quantization or job.weights.scheme):
        print(_int4_loss(job), flush=True)


def _int4_loss(job: "Build") -> str:
    from tsllm.bench.quality import quantization_loss
    from tsllm.errors import TsllmError

    if job.weights.nbytes > _MOST_MEASURED_BYTES:
        return "int4 loses some quality, less in a model of this size than in a small one. It was not measured here."
    if job.weights.task != "generate":
        return "int4 changes vectors and scores noticeably. Compare it with int8 on your own texts."
    if job.recipe.adapter:
        return "int4 loses quality, most in small models. It is not measured with an adapter."
    try:
        loss = quantization_loss(
            job.checkpoint, job.recipe.target, trust_remote_code=job.recipe.settings.trust_remote_code
        )
    except TsllmError as error:
        return f"int4 loses quality, most in small models. It could not be measured here: {error}"
    return (
        f"Quality lost to int4, on {loss.tokens} tokens of prose: mean KL divergence {loss.kl_divergence:.3f}, "
        f"perplexity {loss.perplexity_ratio - 1:+.0%}, and the likeliest token changes {1 - loss.agreement:.0%} of "
        "the time. Small models lose most; use int8 where it fits."
    )
