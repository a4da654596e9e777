"""tsllm batch"""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import SettingsError


def batch(
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_ARCHIVE", help="A hub id, a folder, a file or an archive.")],
    input_path: Annotated[Path, typer.Option("--input", "-i", metavar="IN.jsonl", help="OpenAI's batch file.")],
    output_path: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="Made, or continued.")],
    quantize: options.Quantize = None,
    revision: options.Revision = None,
    lora: options.Lora = None,
    draft: options.Draft = None,
    trust_remote_code: options.Trust = False,
    config: options.Config = None,
    assignments: options.Set = None,
    ignore_handler: Annotated[
        bool, typer.Option("--ignore-handler", help="Run an archive's model without its own handler.")
    ] = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT|auto", help="Run on this Ray cluster, from one of its nodes.")
    ] = None,
    ray_actors: Annotated[int | None, typer.Option(min=1, help="Engines. Default: as many as fit the cluster.")] = None,
    ray_cpus: Annotated[
        int | None, typer.Option(min=1, help="For each engine. Default: those of a node, or a GPU's share of them.")
    ] = None,
) -> None:
    """Answer a file of requests without a server. Run it again to resume."""
    from tsllm.batch.job import open_job
    from tsllm.batch.model_source import ModelSource
    from tsllm.batch.progress import Meter
    from tsllm.batch.runner import BatchRunner
    from tsllm.platform.collector import calm_the_collector

    if ray_address is None and (ray_actors or ray_cpus):
        raise SettingsError("--ray-actors and --ray-cpus need --ray-address.")
    settings = options.given_settings(config, assignments, quantize, trust_remote_code, draft, lora)
    source = ModelSource(model, revision, settings, ignore_handler)
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(open_job(source, input_path, output_path))
        done, count = job.output.num_done, job.input.count
        if not job.num_left:
            _say(f"{output_path} has all {count:,} lines already, of which {job.output.num_failed:,} failed.")
            return
        if done:
            _say(f"Resuming: {output_path} has {done:,} of {count:,} lines.")
        if ray_address is None:
            runner = stack.enter_context(contextlib.closing(BatchRunner(source)))
            calm_the_collector()
            results = runner.run(job.lines_left())
        else:
            from tsllm.batch.cluster import connected, run_on_ray

            stack.enter_context(connected(ray_address))
            results = run_on_ray(job, ray_actors, ray_cpus, _say)
        meter = Meter(job)
        try:
            meter.follow(job.record(results))
        except KeyboardInterrupt:
            _say(f"Stopped with {job.num_left:,} lines left. The same command resumes.")
            raise
        _say(meter.summary())


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
