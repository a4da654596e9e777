"""The model YAML that one worker of `tsllm serve` is registered with."""

from collections.abc import Mapping
from typing import Any

from tsllm.archive import layout

_JOB_QUEUE_SIZE = 100  # TorchServe's default
_FIXED = {
    "minWorkers": 1,
    "maxWorkers": 1,
    # TorchServe's own restart keeps what the dead worker left behind: a reply, which puts every later one out of
    # step, or jobs that never end. The gateway makes a new worker instead.
    "maxRetryTimeoutInSec": 0,
    "clientTimeoutInMills": 0,  # past which TorchServe would never answer, and the request would keep its slot
    "useJobTicket": False,  # which would refuse requests that the gateway has given a slot
    "useVenv": False,  # see requirements.py
}


def for_ours(yaml: Mapping[str, Any], share: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The batch has a spare row, so that a health check never waits for a request to end."""
    return _common({**yaml, **share, "served_model_name": name, "batchSize": batch_size(yaml) + 1}, batch_size(yaml))


def for_ordinary(
    yaml: Mapping[str, Any], share: Mapping[str, Any], properties: Mapping[str, str], *, has_file: bool
) -> dict[str, Any]:
    """A YAML brings time limits that beat the server's, so an archive without one is given the server's."""
    limits = {"responseTimeout": "default_response_timeout", "startupTimeout": "default_startup_timeout"}
    values = {key: int(properties[own]) for key, own in limits.items() if properties.get(own, "").isdecimal()}
    values = dict(yaml) if has_file else values | dict(yaml)
    gpus = {"deviceIds": list(share["deviceIds"])} if "deviceIds" in share else {}
    return _common(values | gpus, ordinary_slots(yaml))


def batch_size(yaml: Mapping[str, Any]) -> int:
    return _count(yaml, "batchSize", 1)


def ordinary_slots(yaml: Mapping[str, Any]) -> int:
    """One batch runs while the next waits in TorchServe. An asynchronous handler takes all that come."""
    if yaml.get("asyncCommunication") is True:
        return _count(yaml, "jobQueueSize", _JOB_QUEUE_SIZE)
    if yaml.get("continuousBatching") is True:
        return batch_size(yaml)
    return 2 * max(batch_size(yaml), _count(yaml, "maxNumSequence", 1))


def _common(values: dict[str, Any], slots: int) -> dict[str, Any]:
    values |= _FIXED | {"jobQueueSize": max(_count(values, "jobQueueSize", _JOB_QUEUE_SIZE), 2 * slots + 1)}
    if isinstance(values.get("torchrun"), dict):  # torchrun's own backends listen on every interface
        values["torchrun"] = values["torchrun"] | {"rdzv-backend": layout.RENDEZVOUS}
    return values


def _count(yaml: Mapping[str, Any], key: str, default: int) -> int:
    """As TorchServe reads it: any other value than a positive int counts as none."""
    value = yaml.get(key)
    return value if type(value) is int and 0 < value < 1 << 29 else default
