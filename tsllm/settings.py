"""The one schema behind `--config`, `--set`, an archive's YAML and `LLM(...)`. docs/settings.md explains each key."""

import difflib
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from tsllm.errors import SettingsError, shown
from tsllm.utils.sizes import parse_size

_ALIASES = {"quantize": "quantization"}  # the flag's spelling

FLAG_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
MAX_HANDLER_CHARACTERS = 1_000_000
MAX_LORAS = 1024
MAX_IMAGES = 256  # the most that limit_mm_per_prompt may allow
DESCRIBED_RUNNERS = ("native", "reference")  # which run a description
TOOL_CALL_PARSERS = (  # described in text/parsers/dialects.py
    *("command", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "gemma4", "glm45", "glm47", "granite"),
    *("hermes", "kimi_k2", "lfm2", "llama3_json", "minimax_m2", "mistral", "mistral_v11", "nemotron_json", "openai"),
    *("phi4_mini_json", "qwen3_xml", "seed_oss"),
)


def canonical(key: str) -> str:
    return _ALIASES.get(key, key)


def _setting(default: Any, expected: str, parse: Callable[[Any], Any]) -> Any:
    """`parse` takes a typed value or its text, and raises ValueError, TypeError or KeyError for a wrong one."""
    return field(default=default, metadata={"expected": expected, "parse": parse})


def _within(value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | str) or not low <= int(value) <= high:
        raise ValueError(value)
    return int(value)


def _integer(default: int | None, low: int, high: int) -> Any:
    return _setting(default, f"a whole number from {low} to {high}", lambda value: _within(value, low, high))


def _size() -> Any:
    return _setting(None, "a size such as 4GiB", lambda value: _within(parse_size(str(value)), 0, 1 << 46))


def _choice(default: str | None, *names: str) -> Any:
    values = {name: name for name in names} | ({"none": None} if default is None else {})
    return _setting(default, "one of " + ", ".join(values), lambda value: values[str(value).strip().lower()])


def _flag(default: bool) -> Any:
    return _setting(default, "true or false", lambda value: FLAG_WORDS[str(value).strip().lower()])


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(value)
    return value


def _fim_template(value: Any) -> str:
    if not _text(value).count("{prefix}") == value.count("{suffix}") == 1:
        raise ValueError(value)
    return str(value)


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name := str(value).strip().lower()):
        raise ValueError(value)
    return name


def _fraction(value: Any) -> float:
    if isinstance(value, bool) or not 0 < float(value) <= 1:
        raise ValueError(value)
    return float(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, str):
        listed = value.strip()
        listed = listed[1:-1] if listed.startswith("[") and listed.endswith("]") else listed
        return [text.strip().strip("'\"") for text in listed.split(",")]
    if not isinstance(value, list | tuple):
        raise TypeError(value)
    return [str(text) if type(text) is int else _text(text) for text in value]


def _labels(value: Any, least: int = 2) -> list[str]:
    labels = [_text(label) for label in _texts(value)]
    if not least <= len(set(labels)) == len(labels) <= 256:
        raise ValueError(value)
    return labels


def _mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        import yaml

        try:
            value = yaml.safe_load(value)
        except yaml.YAMLError as error:
            raise ValueError(value) from error
    if not isinstance(value, Mapping):
        raise TypeError(value)
    return dict(value)


def _json_mapping(value: Any) -> dict[str, Any]:
    """The manifest stores it as JSON. YAML's aliases could make a small file a huge value."""
    size, mapping = 0, _mapping(value)
    for piece in json.JSONEncoder(default=str).iterencode(mapping):
        if (size := size + len(piece)) > MAX_HANDLER_CHARACTERS:
            raise ValueError(value)
    return mapping


def _loras(value: Any) -> dict[str, str]:
    loras = {str(name): _text(os.fspath(place)) for name, place in _mapping(value).items()}
    if not all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) for name in loras):
        raise ValueError(value)
    return loras


def _image_limit(value: Any) -> int:
    """vLLM's form is a mapping by kind of input."""
    is_mapping = isinstance(value, Mapping) or (isinstance(value, str) and ":" in value)
    return _within(_mapping(value)["image"] if is_mapping else value, 0, MAX_IMAGES)


def _hosts(value: Any) -> list[str]:
    hosts = [host.lower() for host in _texts(value) if host]
    if not all(re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", host) for host in hosts):
        raise ValueError(value)
    return hosts


@dataclass(frozen=True)
class Settings:
    """Make one with `parse`, which checks the values. None means that the engine decides."""

    quantization: str | None = _choice(None, "int8", "int4")
    runner: str = _choice("auto", "auto", "native", "reference", "packed", "sequential")
    trust_remote_code: bool = _flag(False)
    device: str = _setting("auto", "auto, cpu, cuda or cuda:N", _device)
    dtype: str = _choice("auto", "auto", "bfloat16", "float16", "float32")
    gpu_memory_utilization: float = _setting(0.9, "a number above 0 and at most 1", _fraction)
    enforce_eager: bool = _flag(False)
    tensor_parallel_size: int = _integer(1, 1, 64)
    max_model_len: int | None = _integer(None, 2, 1 << 24)
    max_num_seqs: int = _integer(64, 1, 4096)
    max_num_batched_tokens: int | None = _integer(None, 1, 1 << 16)
    kv_cache_memory_bytes: int | None = _size()
    kv_cache_dtype: str = _choice("auto", "auto", "float32", "float16", "int16", "int8")
    enable_prefix_caching: bool = _flag(True)
    prefix_cache_bytes: int | None = _size()
    prefix_cache_dir: str | None = _setting(None, "the path of a folder", lambda value: _text(os.fspath(value)))
    prefix_cache_dir_bytes: int | None = _size()
    speculation: str = _choice("auto", "auto", "none", "ngram", "draft")
    num_speculative_tokens: int = _integer(11, 1, 64)
    num_threads: int | None = _integer(None, 1, 1024)
    instruction_set: str = _choice(
        "auto", "auto", "amx", "avx512_vnni", "avx512", "avx_vnni", "avx2", "neon_i8mm", "neon_dotprod", "portable"
    )
    chat_template: str | None = _setting(None, "a Jinja template or the path of one", _text)
    fim_template: str | None = _setting(None, "a text with {prefix} and {suffix} in it, once each", _fim_template)
    override_generation_config: dict[str, Any] | None = _setting(None, "a mapping such as {temperature: 0}", _mapping)
    tool_call_parser: str = _choice("auto", "auto", *TOOL_CALL_PARSERS)
    prompt_template: str | None = _setting(None, "a text with {content} in it", _text)
    labels: list[str] | None = _setting(None, "a list of 2 to 256 different texts, such as safe,unsafe", _labels)
    handler: dict[str, Any] | None = _setting(None, "a mapping of up to a million characters", _json_mapping)
    served_model_name: str | None = _setting(None, "a name", _text)
    job_queue_size: int = _integer(1000, 1, 1 << 20)
    startup_timeout: int = _integer(1200, 1, 1 << 20)
    speculative_model: str | None = _setting(
        None, "a hub id or the path of a model", lambda value: _text(os.fspath(value))
    )
    numa_node: int | None = _integer(None, 0, 1023)
    task: str = _choice("auto", "auto", "generate", "embed", "rerank", "classify")
    pooling: str | None = _choice(None, "mean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens", "weightedmean")
    classifier_from_token: list[str] | None = _setting(
        None, "a list of 1 to 256 different tokens, such as no,yes", lambda value: _labels(value, least=1)
    )
    lora_modules: dict[str, str] | None = _setting(
        None, "a mapping from names, of letters, digits and '_.-', to adapters' folders or hub ids", _loras
    )
    limit_mm_per_prompt: int = _setting(8, f"a number of images from 0 to {MAX_IMAGES}", _image_limit)
    allowed_media_domains: list[str] | None = _setting(None, "a list of hosts, each with or without a port", _hosts)
    mm_processor_kwargs: dict[str, Any] | None = _setting(None, "a mapping of the processor's options", _json_mapping)
    mm_encoder_dtype: str = _choice("auto", "auto", "float32", "bfloat16", "int16", "int8")
    mmproj: str | None = _setting(
        None, "the path of a GGUF file, or its name beside the model", lambda value: _text(os.fspath(value))
    )
    image_cache_bytes: int | None = _size()
    allow_fallbacks: bool = _flag(True)

    @classmethod
    def parse(cls, *sources: Mapping[str, Any]) -> "Settings":
        """Later sources win. A value of None is the default."""
        schema = {setting.name: setting.metadata for setting in fields(cls)}
        merged = {canonical(key): value for source in sources for key, value in source.items()}
        values = {}
        for key, value in merged.items():
            if key not in schema:
                close = difflib.get_close_matches(str(key).lower(), schema, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(schema)}."
                raise SettingsError(f"There is no setting {shown(key)}. {hint}")
            if value is None:
                continue
            try:
                values[key] = schema[key]["parse"](value)
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                raise SettingsError(f"{key} must be {schema[key]['expected']}, not {shown(value)}.") from None
        if "speculative_model" in values and values.get("speculation", "auto") == "auto":
            values["speculation"] = "draft"
        if "speculative_model" in values and values["speculation"] == "ngram":
            raise SettingsError("speculation is ngram, which has no use for a draft model. Ask for one of the two.")
        return cls(**values)

    def check_for_classifier(self) -> None:
        if not self.labels:
            raise SettingsError("The classifier needs the labels setting, for example --set labels=safe,unsafe.")
        if self.prompt_template and "{content}" not in self.prompt_template:
            raise SettingsError("prompt_template must have {content} in it, where the text to classify goes.")

    @property
    def demands_speculation(self) -> bool:
        """Unlike "auto", which is off wherever it does not suit."""
        return self.speculation in ("ngram", "draft")

    @property
    def wanted_device(self) -> str:
        """The reference and draft models run only on a CPU, so for them "auto" means that."""
        needs_cpu = self.runner == "reference" or (self.runner == "native" and self.speculation == "draft")
        return "cpu" if needs_cpu and self.device == "auto" else self.device

    def changed(self) -> dict[str, Any]:
        """The values that differ from the defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}


KEYS = frozenset({*(setting.name for setting in fields(Settings)), *_ALIASES})
