"""The objects that run an archive on Kubernetes, with and without KServe."""

import math
import re
from dataclasses import dataclass
from typing import Any

from tsllm.archive.reader import Archive
from tsllm.loading.estimate import PROCESS_BYTES, worker_bytes
from tsllm.loading.memory import model_length
from tsllm.scheduling.cache_specs import USUAL_REQUEST_TOKENS
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB

MOUNT = "/mnt/models"  # where KServe puts a model, and so where we do
PORT = 8080
_GRACE_SECONDS = 30
_UNLISTING_SECONDS = 5  # for a Service to stop sending to a pod that is ending
_JVM_AND_GATEWAY_BYTES = 768 * MIB
_GPU_HOST_BYTES = 6144 * MIB  # of each rank, for CUDA's libraries and the tensor that is being loaded
_SHARED_BYTES = 1024 * MIB  # of each rank; they count as the pod's memory
_USUAL_TOKENS = 16384  # in the KV cache at once

Json = dict[str, Any]

# What the restricted pod policy asks of a container, and a read-only root.
RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@dataclass(frozen=True)
class PodPlan:
    """What a pod needs to serve an archive."""

    archive: Archive
    image: str
    cpus: int
    gpus: int

    @property
    def name(self) -> str:
        """A DNS label, short enough for the suffixes that KServe adds."""
        label = re.sub(r"[^a-z0-9]+", "-", self.archive.name.lower())
        return (label if label[0].isalpha() else f"llm-{label}")[:40].rstrip("-")

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "tsllm", "app.kubernetes.io/instance": self.name}

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.archive.settings)

    @property
    def memory_mib(self) -> int:
        size, settings = self.archive.manifest.footprint, self.settings
        ranks = settings.tensor_parallel_size
        if self.gpus:
            return math.ceil((ranks * _GPU_HOST_BYTES + _JVM_AND_GATEWAY_BYTES + self._shared_bytes) / MIB)
        length = model_length(settings, size.max_positions)
        # A worker gives its cache half of what is left, or more only to fit one request.
        tokens = max(2 * min(_USUAL_TOKENS, settings.max_num_seqs * length), length * 5 // 4)
        # Windows and states are for each request, so those tokens are counted as requests of a usual length too.
        usual = min(length, USUAL_REQUEST_TOKENS)
        requests = 2 * min(_USUAL_TOKENS // usual, settings.max_num_seqs)
        cache = max(size.cache_bytes(tokens), size.cache_bytes(length) * 5 // 4, requests * size.cache_bytes(usual))
        needed = worker_bytes(size, 0) + (settings.kv_cache_memory_bytes or cache)
        return math.ceil((needed + (ranks - 1) * PROCESS_BYTES + _JVM_AND_GATEWAY_BYTES + self._shared_bytes) / MIB)

    @property
    def _scratch(self) -> dict[str, tuple[str, Json]]:
        """Empty volumes by name. A container's own /dev/shm has 64 MiB, too little for NCCL between ranks."""
        shared = {"shm": ("/dev/shm", {"medium": "Memory", "sizeLimit": f"{self._shared_bytes // MIB}Mi"})}
        return {"tmp": ("/tmp", {}), **(shared if self._shared_bytes else {})}

    @property
    def _shared_bytes(self) -> int:
        ranks = self.settings.tensor_parallel_size
        return ranks * _SHARED_BYTES if ranks > 1 else 0

    def container(self, name: str) -> Json:
        resources = {"cpu": str(self.cpus), "memory": f"{self.memory_mib}Mi"}
        resources |= {"nvidia.com/gpu": str(self.gpus)} if self.gpus else {}

        def probe(path: str, period: int, failures: int) -> Json:
            return {
                "httpGet": {"path": path, "port": PORT},
                "periodSeconds": period,
                "timeoutSeconds": 3,
                "failureThreshold": failures,
            }

        key = {"secretKeyRef": {"name": f"{self.name}-api-key", "key": "key"}}
        return {
            "name": name,
            "image": self.image,
            "command": ["tsllm", "serve", MOUNT],
            "args": ["--host=0.0.0.0", f"--port={PORT}", f"--grace-period={_GRACE_SECONDS}", "--log-format=json"],
            "env": [{"name": "TSLLM_API_KEY", "valueFrom": key}],
            "ports": [{"containerPort": PORT, "protocol": "TCP"}],
            "resources": {"requests": resources, "limits": dict(resources)},
            "startupProbe": probe("/ready", 5, math.ceil(self.settings.startup_timeout / 5)),
            "readinessProbe": probe("/ready", 2, 1),
            "livenessProbe": probe("/v2/health/live", 10, 3),
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_SECONDS)]}}},
            "securityContext": RESTRICTED,
            "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in self._scratch.items()],
        }

    def pod(self, container: Json) -> Json:
        return {
            "containers": [container],
            "volumes": [{"name": name, "emptyDir": kind} for name, (_, kind) in self._scratch.items()],
            "terminationGracePeriodSeconds": _UNLISTING_SECONDS + _GRACE_SECONDS + 10,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named tsllm would set TSLLM_PORT
        }


_SCRAPE = {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORT), "prometheus.io/path": "/metrics"}


def kubernetes_objects(workload: PodPlan) -> list[Json]:
    name, labels = workload.name, workload.labels
    container = workload.container("tsllm")
    container["volumeMounts"].append({"name": "model", "mountPath": MOUNT, "readOnly": True})
    pod = workload.pod(container)
    pod["volumes"].append({"name": "model", "persistentVolumeClaim": {"claimName": f"{name}-model", "readOnly": True}})
    waiting = {
        "metric": {"name": "tsllm_num_requests_waiting"},
        "target": {"type": "AverageValue", "averageValue": "4"},
    }
    specs = {
        ("apps/v1", "Deployment"): {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels, "annotations": _SCRAPE}, "spec": pod},
        },
        ("v1", "Service"): {"selector": labels, "ports": [{"name": "http", "port": 80, "targetPort": PORT}]},
        ("autoscaling/v2", "HorizontalPodAutoscaler"): {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
            "minReplicas": 1,
            "maxReplicas": 4,
            "metrics": [{"type": "Pods", "pods": waiting}],
            # Nothing waits in a fleet that is just large enough, so it shrinks slowly.
            "behavior": {
                "scaleDown": {
                    "stabilizationWindowSeconds": 600,
                    "policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}],
                }
            },
        },
    }
    metadata = {"name": name, "labels": labels}
    return [
        {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec} for (api, kind), spec in specs.items()
    ]


def kserve_objects(workload: PodPlan, storage_uri: str | None) -> list[Json]:
    container = workload.container("kserve-container")
    container["env"].append({"name": "STORAGE_URI", "value": storage_uri or f"pvc://{workload.name}-model"})
    del container["lifecycle"]  # KServe manages a container's end itself
    annotations = {"serving.kserve.io/deploymentMode": "RawDeployment"} | _SCRAPE  # 0.16 reads it as Standard
    metadata = {"name": workload.name, "annotations": annotations}
    spec = {"predictor": {"minReplicas": 1, **workload.pod(container)}}
    return [{"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "metadata": metadata, "spec": spec}]
