"""Settings that are laid over an archive's own when it is served, from the command line or the environment."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from tsllm.errors import SettingsError, about, shown
from tsllm.settings import KEYS, Settings, canonical

# TorchServe reads these from the YAML before there is a worker to look at its environment.
_FRONTEND_KEYS = ("tensor_parallel_size", "job_queue_size", "startup_timeout")
# Where to write is for the user to say, and not for an archive. Stock TorchServe runs the archive's own engine anyway.
_DISK_KEYS = ("prefix_cache_dir", "prefix_cache_dir_bytes")
_SECTIONS = "models"
_KEY_OF_ONE = re.compile(r"(?!handler\.)(.+?)\.(handler\..+|[^.]+)")  # a name may have dots in it
_VARIABLE = re.compile(rf"TSLLM_(?:(\w+)__)?({'|'.join(key.upper() for key in KEYS)})")


def is_setting(variable: str) -> bool:
    return bool(_VARIABLE.fullmatch(variable))


def from_environment(model_name: str, *, in_worker: bool = True) -> dict[str, str]:
    """TSLLM_KEY sets a key for every model, and TSLLM_NAME__KEY for one."""
    own = re.sub(r"\W", "_", model_name.upper())
    found = [(match, value) for name, value in os.environ.items() if (match := _VARIABLE.fullmatch(name)) and value]
    for name in os.environ:
        if name.startswith(prefix := f"TSLLM_{own}__") and "__" not in name[len(prefix) :] and not is_setting(name):
            with about(name):
                Settings.parse({name.removeprefix(prefix).lower(): None})  # which names the nearest key
                raise SettingsError("A setting's variable is written in capitals.")
    given = {canonical(match[2].lower()): value for name in (None, own) for match, value in found if match[1] == name}
    if in_worker and (fixed := [key for key in _FRONTEND_KEYS if key in given]):
        raise SettingsError(
            f"{fixed[0]} cannot come from the environment: TorchServe reads it from the archive's YAML."
        )
    return given


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The settings for every model, and by name those for one: its keys NAME.KEY, over its section under `models`."""
    sections = given.get(_SECTIONS) or {}
    if not isinstance(sections, Mapping) or not all(isinstance(each, Mapping) for each in sections.values()):
        raise SettingsError(f"{_SECTIONS} must have a section of settings for each name, not {shown(sections)}.")
    common: dict[str, Any] = {}
    own = {str(name): {canonical(str(k)): v for k, v in section.items()} for name, section in sections.items()}
    for key, value in given.items():
        if match := _KEY_OF_ONE.fullmatch(str(key)):
            own.setdefault(match[1], {})[canonical(match[2])] = value
        elif key != _SECTIONS:
            common[key] = value
    return common, own


def for_model(given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """What the command line sets for one model. Its own settings win over those for every model."""
    common, own = split(given)
    mine = own.get(name, {})
    if "handler" not in mine:
        return common | mine
    section = merged(merged({}, common), mine).get("handler")
    return {key: value for key, value in (common | mine).items() if not key.startswith("handler.")} | {
        "handler": section
    }


def check(key: str, value: Any) -> None:
    """One entry of a settings file. A model's own section is checked with its archive, which decides its keys."""
    Settings.parse(split({key: value})[0])


def merged(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `handler` sections are merged key by key, and handler.KEY stands for one of their values."""
    single = {key.removeprefix("handler."): value for key, value in given.items() if key.startswith("handler.")}
    others = {key: value for key, value in given.items() if not key.startswith("handler.")}
    section: dict[str, Any] = {}
    for source in (stored, others):
        section |= Settings.parse({"handler": source.get("handler")}).handler or {}
    section |= {key: _typed(value) for key, value in single.items()}
    values = {canonical(key): value for key, value in stored.items()} | others | {"handler": section}
    return {key: value for key, value in values.items() if key != "handler" or section}


def applied(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """Raises SettingsError for a setting that would change the weights."""
    before, after = Settings.parse(stored), Settings.parse(merged(stored, given))
    for key in ("quantization", "speculative_model", "mmproj"):
        if getattr(after, key) != getattr(before, key):
            raise SettingsError(f"{key} changes the weights, so it cannot be set for an archive. Build it again.")
    return after


def disk_settings(stored: Mapping[str, Any], given: Mapping[str, Any], warn: Callable[[str], object]) -> dict[str, Any]:
    """What to lay over an archive's settings, so that only the given ones decide where prefixes are written."""
    settings = Settings.parse({key: given.get(key) for key in _DISK_KEYS})
    folder = settings.prefix_cache_dir
    if stored.get("prefix_cache_dir") and not folder:
        warn("The archive's prefix_cache_dir counts only on stock TorchServe. To keep prefixes on disk, set your own.")
    # A relative path means nothing in a worker's folder.
    if folder and not folder.startswith("~"):
        folder = str(Path(folder).absolute())
    return {"prefix_cache_dir": folder, "prefix_cache_dir_bytes": settings.prefix_cache_dir_bytes}


def _typed(text: str) -> Any:
    """A number or a flag as YAML would have it. All else is text."""
    with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
        value = yaml.safe_load(text)
        if isinstance(value, int | float) and str(value).lower() == text.lower():
            return value
    return text
