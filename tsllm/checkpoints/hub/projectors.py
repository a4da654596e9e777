"""Finds the mmproj files that may belong to a GGUF model: beside it, in its repository, or as the setting names one."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from tsllm.checkpoints.formats.gguf.mmproj import Candidate
from tsllm.errors import ModelError, shown

# What a file's name says of its format, and not of its model.
_OF_THE_FORMAT = re.compile(
    r"""
    (?<![a-z0-9])
    ( mmproj | model | ggml | gguf | [0-9]{5}-of-[0-9]{5}
    | (ud-)?([it]?q[1-8](_(k|xxs|xs|s|m|l|xl|nl|[0-9]))* | b?fp?(16|32) | mxfp4(_moe)?) )
    (?![a-z0-9])
    """,
    re.VERBOSE,
)
_PRECISIONS = ("bf16", "f16", "f32")  # in order of preference. Most towers are trained in the first.


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def beside(model: Path, setting: str) -> list[Candidate]:
    """A name in the setting is a path, or else a file in the model's folder."""
    if setting != "auto":
        path = next((each for each in (Path(setting).expanduser(), model.parent / setting) if each.is_file()), None)
        if not path:
            raise ModelError(f"mmproj is {shown(setting)}, and there is no such file, here or beside {model}.")
        return [Candidate(path.name, functools.partial(Path, path), "named")]
    names = [path.name for path in model.parent.glob("*") if is_projector(path.name) and path != model]
    return _ranked(model.name, names, model.parent.joinpath)


def in_repository(
    hub_id: str, model: str, files: Sequence[str], setting: str, fetch: Callable[[str], Path]
) -> list[Candidate]:
    """At most one, since each costs a download. A name in the setting is one of `files`, or else a path."""
    names = list(filter(is_projector, files))
    if setting in files:
        return [Candidate(setting, functools.partial(fetch, setting), "named")]
    if setting != "auto":
        if not (path := Path(setting).expanduser()).is_file():
            choices = f" {hub_id} has {', '.join(names)}." if names else ""
            raise ModelError(f"mmproj is {shown(setting)}, and there is no such file, here or in {hub_id}.{choices}")
        return beside(path, setting)
    models = {_identity(name) for name in files if name.endswith(".gguf") and not is_projector(name)}
    is_alone = len(models) == len({_identity(name) for name in names}) == 1  # so the publisher has paired them
    return [each for each in _ranked(model, names, fetch, is_alone=is_alone) if each.evidence != "other"][:1]


def _ranked(
    model: str, names: Sequence[str], fetch: Callable[[str], Path], *, is_alone: bool = False
) -> list[Candidate]:
    own, folder = _identity(model), PurePosixPath(model).parent

    def evidence(name: str) -> Literal["paired", "possible", "other"]:
        theirs = _identity(name)
        return (
            "paired" if is_alone or (theirs and theirs == own) else "possible" if set(theirs) <= set(own) else "other"
        )

    def rank(name: str) -> tuple[int, bool, int, str]:
        words = re.split(r"[^a-z0-9]+", name.lower())
        precision = next((i for i, each in enumerate(_PRECISIONS) if each in words), len(_PRECISIONS))
        closeness = ("paired", "possible", "other").index(evidence(name))
        return closeness, PurePosixPath(name).parent != folder, precision, name

    return [Candidate(name, functools.partial(fetch, name), evidence(name)) for name in sorted(names, key=rank)]


def _identity(name: str) -> tuple[str, ...]:
    """The words of a file's name that tell one model from another."""
    return tuple(re.findall(r"[^\W_]+", _OF_THE_FORMAT.sub("", PurePosixPath(name).name.lower())))
