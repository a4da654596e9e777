"""A model's version as TorchServe's `GET /models/NAME` describes it."""

from datetime import UTC, datetime
from typing import Any

from tsllm.archive.ordinary import OrdinaryArchive
from tsllm.gateway.control.replica import Replica
from tsllm.gateway.control.version import ModelVersion
from tsllm.protocols.http.fields import Json


def describe(version: ModelVersion, max_workers: int, max_waiting: int) -> Json:
    """The fields are in TorchServe's order, and what the archive's YAML leaves out has TorchServe's default."""
    archive = version.archive
    given: dict[str, Any] = archive.yaml
    manifest = archive.torchserve_manifest if isinstance(archive, OrdinaryArchive) else {}
    torchrun = given.get("torchrun")
    ranks = torchrun.get("nproc-per-node", 0) if isinstance(torchrun, dict) else given.get("parallelLevel", 0)

    def own(**defaults: Any) -> Json:
        """TorchServe passes over a value of the wrong type."""
        return {key: given[key] if type(given.get(key)) is type(usual) else usual for key, usual in defaults.items()}

    return {
        "modelName": version.name,
        "modelVersion": version.version,
        "modelUrl": version.url,
        "runtime": manifest.get("runtime", "python"),
        "minWorkers": version.workers,
        "maxWorkers": max_workers,
        **own(batchSize=1, maxBatchDelay=100, responseTimeout=120, startupTimeout=120),
        **own(maxRetryTimeoutInSec=300, clientTimeoutInMills=0, parallelType=""),
        "parallelLevel": ranks if given.get("parallelType") else 0,
        "deviceType": "gpu" if any(replica.is_on_gpu for replica in version.replicas) else "cpu",
        **own(continuousBatching=False, useJobTicket=False, useVenv=False),
        "stateful": given.get("sequenceBatching") is True,
        **own(sequenceMaxIdleMSec=0, sequenceTimeoutMSec=0, maxNumSequence=0, maxSequenceJobQueueSize=0),
        "loadedAtStartup": version.is_from_startup,
        "workers": [_worker(replica) for replica in version.replicas],
        "jobQueueStatus": {
            "remainingCapacity": max(0, max_waiting - version.num_waiting),
            "pendingRequests": version.num_waiting,
        },
    }


def _worker(replica: Replica) -> Json:
    started = datetime.fromtimestamp(replica.started_at, UTC).isoformat(timespec="milliseconds")
    return {
        "id": replica.name,
        "startTime": started.replace("+00:00", "Z"),
        "status": "READY" if replica.ready else "UNLOADING",  # which TorchServe also calls a worker that is loading
        "memoryUsage": replica.worker.memory_bytes() if replica.ready else 0,
        "pid": replica.pid or -1,
        "gpu": replica.is_on_gpu,
        "gpuUsage": "N/A",
    }
