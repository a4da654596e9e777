"""The options that `build` and `serve` share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tsllm.errors import SettingsError, shown
from tsllm.files import read_text
from tsllm.settings import Settings


class Quantization(StrEnum):
    int8 = "int8"
    int4 = "int4"


Name = Annotated[str | None, typer.Option(help="The model's name in URLs. Default: the last part of MODEL.")]
Store = Annotated[Path, typer.Option(help="The folder for archives; made if it is missing.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an archive of the same name.")]
Quantize = Annotated[Quantization | None, typer.Option(case_sensitive=False, help="Default: the checkpoint's weights.")]
Handler = Annotated[str, typer.Option(metavar="NAME|FILE", help="text, classifier, or a file with your subclass.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the hub model.")]
Adapter = Annotated[str | None, typer.Option(metavar="HUB_ID|FOLDER", help="A PEFT LoRA adapter to merge in.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the Python files that the model brings.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="Settings, as flat keys.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting; wins over --config.")]


def read_settings(
    config: Path | None, assignments: list[str] | None, quantize: Quantization | None, trust: bool = False
) -> Settings:
    assigned = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set takes KEY=VALUE, not {shown(assignment)}.")
        assigned[key.strip()] = value
    flags = {"quantization": quantize and quantize.value, "trust_remote_code": trust}
    return Settings.parse(_read_yaml(config) if config else {}, assigned, {key: on for key, on in flags.items() if on})


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Leaves yes, no, on and off as words: they are labels as often as they are flags."""

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    def boolean(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> bool | str:
        return {"true": True, "false": False}.get(node.value.lower(), str(node.value))

    Loader.add_constructor("tag:yaml.org,2002:bool", boolean)
    try:
        values = yaml.load(read_text(path, SettingsError), Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingsError(f"{path}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path} is not YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise SettingsError(f"{path} must have lines of the form `key: value`, not {shown(values)}.")
    return values or {}
