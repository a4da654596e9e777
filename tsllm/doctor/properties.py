"""Lines of config.properties that are unsafe, or that defeat a model server."""

import ipaddress
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tsllm.errors import shown
from tsllm.torchserve.config import ServerConfig, property_lines, read_properties
from tsllm.utils.files import text_encoding
from tsllm.utils.findings import Finding

_LEAST_RESPONSE_BYTES = 4 << 20  # a gRPC reply, which is the largest frame
_LISTENERS = (
    "inference_address",
    "management_address",
    "metrics_address",
    "grpc_inference_address",
    "grpc_management_address",
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_file(path: Path, served: ServerConfig | None = None) -> Iterator[Finding]:
    """Check what `tsllm serve` has made of a file, or else the file alone, as stock torchserve reads it."""
    lines, problems = list(property_lines(path)), []
    with path.open("rb") as file:
        if not served and text_encoding(file.read(4)) != "utf-8":
            problems.append(
                _warn(f"{path}, line 1, has a byte-order mark, which Java reads as text.", "Save it as ASCII.")
            )
    for number, key, value in lines:
        where = f"{path}, line {number}: {shown(key)}"
        if later := [other for other, same, _ in lines if same == key and other > number]:
            problems.append(_warn(f"{where} is set again on line {later[0]}, which wins.", "Remove one of them."))
        elif not served and value != value.strip(" \t\"'"):
            problems.append(_warn(f"{where} has quotes or trailing spaces, which Java keeps.", "Remove them."))
    numbers = {key: f"{path}, line {number}: " for number, key, _ in lines}
    problems += check_values(served.properties if served else read_properties(path), numbers)
    how = "laid over the shipped file by `tsllm serve`" if served else "as stock torchserve reads it"
    yield from problems or [Finding("config", "ok", f"{path}, {how}, has nothing unsafe or self-defeating.")]


def check_values(values: dict[str, str], places: dict[str, str]) -> Iterator[Finding]:
    """`places` says where each key was set."""

    def warn(key: str, problem: str, fix: str) -> Finding:
        return _warn(f"{places.get(key, '')}{key} {problem}.", fix)

    for key in _LISTENERS:
        host = re.sub(r"^\w+://|:\d+/?$", "", values.get(key, "127.0.0.1").replace("\\", ""))
        if not is_loopback(host) and not host.startswith("unix:"):
            fix = "Use 127.0.0.1, and reach it through `tsllm serve --host` or a proxy."
            yield warn(key, "is beyond loopback, and TorchServe's network code gets no more fixes", fix)
    if values.get("disable_token_authorization") == "true":
        yield warn("disable_token_authorization", "lets any local program run code as a model", "Remove the line.")
    if re.search(r"://\.[*+]|^\.[*+]|\|\.[*+]", values.get("allowed_urls", ".*")):
        yield warn("allowed_urls", "lets TorchServe fetch and run an archive from anywhere", "Set allowed_urls=(?!)")
    if values.get("cors_allowed_origin") == "*":
        yield warn("cors_allowed_origin", "lets any web page call the server", "Name the origin, or remove the line.")
    if values.get("service_envelope"):
        message = f"{places.get('service_envelope', '')}service_envelope breaks continuous batching."
        yield Finding("config", "error", message, "Remove it: the handler speaks KServe itself.")
    for key, pattern in (
        ("default_workers_per_model", r"^(\d{1,9})$"),
        ("models", r'"m(?:in|ax)Workers"\s*:\s*(\d{1,9})'),
    ):
        if any(int(count) > 1 for count in re.findall(pattern, values.get(key, ""))):
            yield warn(key, "asks for several workers of one name, which stall each other", "Use 1, and --replicas.")
    if (size := values.get("max_response_size", "")).isdecimal() and int(size[:18]) < _LEAST_RESPONSE_BYTES:
        yield warn("max_response_size", "is so small that a long reply restarts the worker", "Remove the line.")
    if values.get("install_py_dep_per_model") == "true":
        yield warn(
            "install_py_dep_per_model", "runs pip at every load", "Install the requirements once, and remove it."
        )
    for key, wanted in (("metrics_mode", "prometheus"), ("model_metrics_auto_detect", "true")):
        if values.get(key, "").lower() != wanted:
            yield warn(
                key, f"is not {wanted}, so the model's metrics never reach the metrics port", f"Set {key}={wanted}"
            )


def check_served(config: ServerConfig) -> Iterator[Finding]:
    """What `tsllm serve` will run."""
    return check_values(config.properties, {})


def check_surroundings() -> Iterator[Finding]:
    """What silently beats the file when stock torchserve starts in this folder."""
    snapshots = Path(os.environ.get("LOG_LOCATION", "logs"), "config")
    if any(snapshots.glob("*.cfg")):
        message = f"{snapshots} has a snapshot, which torchserve prefers to its config."
        yield Finding("snapshot", "warning", message, "Always pass --ncs, or delete that folder.")
    else:
        yield Finding("snapshot", "ok", "There is no stale snapshot.")
    for name, effect in (
        ("TS_SERVICE_ENVELOPE", "can break continuous batching"),
        ("TS_CONFIG_FILE", "beats --ts-config"),
    ):
        if os.environ.get(name):
            yield _warn(f"{name} is set, and {effect}.", "Unset it.")


def _warn(message: str, fix: str) -> Finding:
    return Finding("config", "warning", message, fix)
