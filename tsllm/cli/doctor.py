"""tsllm doctor"""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tsllm.cli import options
from tsllm.cli.output import printable
from tsllm.errors import TsllmError
from tsllm.utils.files import MAX_TEXT_FILE_BYTES, text_encoding


def doctor(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL|ARCHIVE]", help="Default: only the host.")] = None,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Explain a TorchServe log instead.")] = None,
    as_json: options.Json = False,
    ts_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="TorchServe properties to change, as for serve.")
    ] = None,
    stock: Annotated[
        bool, typer.Option("--stock", help="Check --ts-config by itself, as stock torchserve reads it.")
    ] = False,
    port: options.Port = 8000,
    replicas: options.Replicas = 1,
    quantize: options.Quantize = None,
    trust_remote_code: options.Trust = False,
    config: options.Config = None,
    assignments: options.Set = None,
) -> None:
    """Say what is wrong, and how to mend it, without loading weights. Exits with 1 on an error."""
    if log:
        raise typer.Exit(_tell_story(log, as_json=as_json))
    from tsllm.doctor.examination import Examination, examine_server

    examination = Examination(
        model, lambda: options.given_settings(config, assignments, quantize, trust_remote_code), replicas
    )
    findings = [*examination.findings(), *examine_server(ts_config, port, is_stock=stock)]
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        known = examination.forecast
        report: dict[str, object] = {
            "ok": healthy,
            "runner": known and known.runner,
            "runner_reason": known and known.reason,
        }
        report["task"] = known and known.task
        report |= {"memory": known.memory() if known else {}, "findings": [asdict(finding) for finding in findings]}
        print(json.dumps(report, indent=2))
    else:
        for finding in findings:
            print(printable(f"{finding.level:<8}{finding.check:<10}{finding.message}"))
            if finding.fix:
                print(textwrap.indent(printable(f"Fix: {finding.fix}"), " " * 18))
    raise typer.Exit(not healthy)


def _tell_story(path: Path, *, as_json: bool) -> bool:
    """Returns whether the log shows a failure."""
    from tsllm.torchserve.log import LogState, records

    with path.open("rb") as file:
        data = file.read(MAX_TEXT_FILE_BYTES + 1)
    if len(data) > MAX_TEXT_FILE_BYTES:
        raise TsllmError(f"{path} is over the limit of {MAX_TEXT_FILE_BYTES >> 20} MiB. Give its start or its end.")
    log_state = LogState()
    for record in records(data.decode(text_encoding(data), errors="replace")):
        log_state.read(record)
    if not log_state.num_records:
        raise TsllmError(f"{path} has no TorchServe log records. Give logs/ts_log.log, or torchserve's own output.")
    failure = log_state.failure
    if as_json:
        workers = {name: asdict(worker) for name, worker in log_state.workers.items()}
        told = {"workers": workers, "requests": log_state.statuses, "harmless_records": log_state.noise}
        print(json.dumps(told | {"failure": failure and asdict(failure) | {"fix": failure.fix}}, indent=2))
        return failure is not None
    for name, worker in log_state.workers.items():
        loaded = "never loaded" if worker.load_seconds is None else f"loaded in {worker.load_seconds:.1f} s"
        print(printable(f"Worker {name}: {worker.state}; {loaded}; stops: {worker.stops}."))
    counts = ", ".join(f"{count} with status {status}" for status, count in sorted(log_state.statuses.items()))
    print(f"Requests: {counts or 'none'}.")
    if log_state.noise:
        print(f"Harmless records that look alarming, such as those about metrics: {log_state.noise}.")
    if failure:
        print(printable(f"First failure, at {failure.time} in {failure.worker or 'the frontend'}: {failure.cause}"))
    print(f"Fix: {failure.fix}" if failure else "Nothing failed.")
    return failure is not None
