"""What the gateway changes in TorchServe's config, so that models can come and go."""

from dataclasses import replace
from pathlib import Path

import yaml

from tsllm.errors import SettingsError, shown
from tsllm.protocols.http.body import MAX_IMAGE_BODY_BYTES
from tsllm.torchserve.config import ServerConfig, unescaped
from tsllm.torchserve.process import torchserve_home
from tsllm.utils.files import read_text

_DEFAULTS = {
    "max_request_size": str(MAX_IMAGE_BODY_BYTES),  # the gateway keeps each model's own limit
    "max_response_size": str(MAX_IMAGE_BODY_BYTES),  # a larger reply ends an ordinary archive's worker
}
_METRICS_FILE = "metrics.yaml"


def for_gateway(config: ServerConfig, folder: Path) -> ServerConfig:
    """Writes a metrics config to the folder that the JVM will run in."""
    properties = _DEFAULTS | config.properties | {"enable_model_api": "true"}
    if not properties["max_request_size"].isdecimal():
        raise SettingsError(f"max_request_size must be a number of bytes, not {shown(properties['max_request_size'])}.")
    given = properties.get("metrics_config")
    source = Path(unescaped(given)) if given else torchserve_home() / "ts" / "configs" / "metrics.yaml"
    (folder / _METRICS_FILE).write_text(_without_series_by_worker(source))
    properties["metrics_config"] = str(folder / _METRICS_FILE).replace("\\", "\\\\")
    return replace(config, properties=properties)


def _without_series_by_worker(path: Path) -> str:
    """WorkerLoadTime has a series for each worker that was ever started, and the JVM keeps them all."""
    try:
        metrics = yaml.safe_load(read_text(path, SettingsError))
        for group in (metrics.get("ts_metrics") or {}).values():
            if group:
                group[:] = [metric for metric in group if metric.get("name") != "WorkerLoadTime"]
    except (yaml.YAMLError, AttributeError, TypeError):
        raise SettingsError(f"The metrics_config {path} is not a YAML file of TorchServe's metrics.") from None
    return yaml.safe_dump(metrics, sort_keys=False)
