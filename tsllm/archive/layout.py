"""What an archive holds, and where. docs/archive.md describes the format."""

import re
from collections.abc import Mapping
from typing import Any

from tsllm.errors import ModelError, SettingsError, shown
from tsllm.settings import KEYS, Settings

FORMAT_VERSION = 3

TORCHSERVE_MANIFEST = "MAR-INF/MANIFEST.json"
MANIFEST = "tsllm.json"
MODEL_YAML = "model-config.yaml"
MODEL_FOLDER = "model"
REQUIREMENTS_FILE = "requirements.txt"
ENTRY = "tsllm_entry.py"
PIN = "tsllm.pin"  # beside a served folder, not in an archive: a link whose target is the manifest's fingerprint
USER_HANDLER = "tsllm_user_handler.py"
RENDEZVOUS = "tsllm"  # torchrun's backend for ranks, which listens on loopback alone

# What a worker imports. Its host has TorchServe, which needs torch and PyYAML without saying so.
REQUIREMENTS = (
    "jinja2>=3.1.6",
    "llguidance>=1.9,<2",
    "numpy>=1.26",
    "packaging>=23",
    "pydantic>=2.8,<3",
    "pyyaml>=6",
    "regex>=2024.4.16",
    "tokenizers>=0.22",
    "torch>=2.11",
    "transformers>=5.17,<6",
)
IMAGE_REQUIREMENTS = ("pillow>=10.1",)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9})?")


def check_name_and_version(name: str, version: str) -> None:
    if not _NAME.fullmatch(name) or ".." in name:
        raise SettingsError(
            f"TorchServe cannot use the name {shown(name)}. Give up to 100 letters, digits, '_', '-' and single dots, "
            "starting with a letter or digit."
        )
    if name.startswith("token"):
        raise SettingsError(f"TorchServe takes a path with /token for a key rotation, so {name} needs another name.")
    if not _VERSION.fullmatch(version):
        raise SettingsError(f"The version must be a number such as 1.0, not {shown(version)}.")


def check_entry_name(name: str) -> None:
    if re.search(r"[\x00-\x1f\\]|^[A-Za-z]:", name) or {"", ".", ".."} & set(name.split("/")):
        raise ModelError(f"The archive has an entry that could point outside it: {shown(name)}.")


def model_yaml(settings: Settings) -> dict[str, Any]:
    """TorchServe's keys, in camelCase, and ours, in snake_case."""
    return frontend_keys(settings) | settings.changed()


def frontend_keys(settings: Settings) -> dict[str, Any]:
    frontend: dict[str, Any] = {
        "continuousBatching": True,
        "minWorkers": 1,  # two workers of one name stall each other's streams
        "maxWorkers": 1,
        "batchSize": settings.max_num_seqs,
        "maxBatchDelay": 1,  # 0 would mean 100 ms
        "jobQueueSize": settings.job_queue_size,
        "responseTimeout": 120,  # for one call of the handler, not one request
        "startupTimeout": settings.startup_timeout,
    }
    if (ranks := settings.tensor_parallel_size) > 1:
        frontend |= {"parallelType": "tp", "torchrun": {"nproc-per-node": ranks, "rdzv-backend": RENDEZVOUS}}
    if settings.device == "cpu":
        frontend["deviceType"] = "cpu"
    return frontend


def settings_in(yaml: Mapping[str, Any], *, is_stock: bool) -> dict[str, Any]:
    """Our keys of a model YAML. In one written for torch-model-archiver they may also stand under `handler`."""
    ours = {key: value for key, value in yaml.items() if str(key).islower() and key != "torchrun"}
    section = yaml.get("handler")
    if not isinstance(section, dict):
        return {key: value for key, value in ours.items() if key != "handler"}
    return ours | {key: value for key, value in section.items() if is_stock and key in KEYS - {"handler"}}
