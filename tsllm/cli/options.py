"""The options that several commands share."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tsllm.errors import SettingsError, shown
from tsllm.settings import Settings, canonical


class Quantization(StrEnum):
    int8 = "int8"
    int4 = "int4"


Name = Annotated[str | None, typer.Option(help="The model's name in URLs. Default: the last part of MODEL.")]
Store = Annotated[Path, typer.Option(help="The folder for archives; made if it is missing.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an archive of the same name.")]
Quantize = Annotated[Quantization | None, typer.Option(case_sensitive=False, help="Default: the checkpoint's weights.")]
Handler = Annotated[
    str,
    typer.Option(
        metavar="NAME|FILE", help="text, embedding, classifier, or a file with your own. Default: by the model."
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the hub model.")]
Adapter = Annotated[list[str] | None, typer.Option(metavar="HUB_ID|FOLDER", help="A PEFT LoRA adapter to merge in.")]
Lora = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=ADAPTER", help="A LoRA adapter that a request's model chooses. Repeatable."),
]
Draft = Annotated[str | None, typer.Option(metavar="MODEL", help="A small model that drafts tokens, for speed.")]
Calibration = Annotated[
    str | None, typer.Option(metavar="FILE|none", help="The text that int4 is fitted to. Default: tsllm's own.")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the Python files that the model brings.")]
ExtraFiles = Annotated[
    list[str] | None, typer.Option(metavar="PATH[,PATH]", help="Files or folders for your handler; paths are kept.")
]
ApiKey = Annotated[str | None, typer.Option(envvar="TSLLM_API_KEY", help="What clients send as a bearer token.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Port = Annotated[int, typer.Option(min=1, max=65535, envvar=["TSLLM_PORT", "AIP_HTTP_PORT"], help="The gateway's.")]
Replicas = Annotated[int, typer.Option(min=1, max=64, help="Workers for each model, which divide the cores or GPUs.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Settings, as flat keys.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting; wins over --config.")]


def split_paths(given: list[str] | None) -> tuple[str, ...]:
    """Commas separate paths, as for torch-model-archiver, unless the whole is a path."""
    # Path.exists would raise for a list that is longer than a name may be.
    lists = ([text] if os.path.lexists(text) else text.split(",") for text in given or ())
    return tuple(part for parts in lists for part in parts if part)


def one_adapter(given: list[str] | None) -> str | None:
    if given and len(given) > 1:
        raise SettingsError(f"--adapter was given {len(given)} times, and one adapter can be merged into a model.")
    return given[0] if given else None


def _named(loras: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for lora in loras:
        name, _, place = lora.partition("=")
        if not (name and place):
            raise SettingsError(f"--lora takes NAME=ADAPTER, not {shown(lora)}.")
        if name in named:
            raise SettingsError(f"--lora names {shown(name)} twice.")
        named[name] = place
    return named


def read_settings(
    config: Path | None,
    assignments: list[str] | None,
    quantize: Quantization | None,
    trust: bool = False,
    draft: str | None = None,
    loras: list[str] | None = None,
) -> Settings:
    from tsllm.archive.overrides import merged

    return Settings.parse(merged({}, given_settings(config, assignments, quantize, trust, draft, loras)))


def given_settings(
    config: Path | None,
    assignments: list[str] | None,
    quantize: Quantization | None,
    trust: bool = False,
    draft: str | None = None,
    loras: list[str] | None = None,
) -> dict[str, Any]:
    """What the command line sets, even to a default. A key such as handler.style sets one value of that section."""
    from tsllm.cli.settings_file import read_settings_file

    given = read_settings_file(config) if config else {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, not {shown(assignment)}.")
        given[key.strip()] = value
    flags = {"quantization": quantize and quantize.value, "trust_remote_code": trust, "speculative_model": draft}
    if loras:
        given["lora_modules"] = (
            Settings.parse({"lora_modules": given.get("lora_modules")}).lora_modules or {}
        ) | _named(loras)
    return {canonical(key): value for key, value in given.items()} | {key: on for key, on in flags.items() if on}
