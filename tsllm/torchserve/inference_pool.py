"""The objects that put a Deployment's pods behind a gateway of the Gateway API Inference Extension.

An HTTPRoute sends the gateway's requests to an InferencePool, and llm-d's endpoint picker chooses the pod for each.
"""

import yaml

from tsllm.torchserve.kubernetes import PORT, RESTRICTED, Json, PodPlan

_EXT_PROC_PORT, _HEALTH_PORT = 9002, 9003
_POOL_GROUP = "inference.networking.k8s.io"
_RBAC_GROUP = "rbac.authorization.k8s.io"
_SCORER_WEIGHTS = {
    "queue-scorer": 2,
    "kv-cache-utilization-scorer": 2,
    "prefix-cache-scorer": 3,
    "lora-affinity-scorer": 1,
}
_PICKER_READS = {  # by API group
    "": ["pods"],
    _POOL_GROUP: ["inferencepools"],
    "llm-d.ai": ["inferenceobjectives", "inferencemodelrewrites"],
    "inference.networking.x-k8s.io": ["inferenceobjectives", "inferencemodelrewrites"],
}


def inference_pool_objects(workload: PodPlan, gateway: str, picker_image: str) -> list[Json]:
    """`gateway` is the name of a Gateway in the same namespace."""
    name, picker = workload.name, f"{workload.name}-picker"
    pool = {
        "selector": {"matchLabels": workload.labels},
        "targetPorts": [{"number": PORT}],
        # While the picker restarts, the gateway chooses a pod itself.
        "endpointPickerRef": {"name": picker, "port": {"number": _EXT_PROC_PORT}, "failureMode": "FailOpen"},
    }
    rule = {
        "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],  # so that /metrics stays inside the cluster
        "backendRefs": [{"group": _POOL_GROUP, "kind": "InferencePool", "name": name}],
        "timeouts": {"request": "0s"},  # none, since a gateway's own would cut long replies
    }
    route = {"parentRefs": [{"name": gateway}], "rules": [rule]}
    metadata = {"name": name, "labels": workload.labels}
    return [
        *_picker_objects(picker, name, picker_image),
        {"apiVersion": f"{_POOL_GROUP}/v1", "kind": "InferencePool", "metadata": metadata, "spec": pool},
        {"apiVersion": "gateway.networking.k8s.io/v1", "kind": "HTTPRoute", "metadata": metadata, "spec": route},
    ]


def _picker_objects(name: str, pool: str, image: str) -> list[Json]:
    labels = {"app.kubernetes.io/name": "tsllm-picker", "app.kubernetes.io/instance": pool}
    pod = {
        "serviceAccountName": name,
        "containers": [_picker_container(pool, image)],
        "volumes": [{"name": "config", "configMap": {"name": name}}],
    }
    port = {"name": "grpc-ext-proc", "port": _EXT_PROC_PORT, "appProtocol": "kubernetes.io/h2c"}
    bodies: dict[tuple[str, str], Json] = {
        ("v1", "ServiceAccount"): {},
        (f"{_RBAC_GROUP}/v1", "Role"): {
            "rules": [
                {"apiGroups": [group], "resources": resources, "verbs": ["get", "list", "watch"]}
                for group, resources in _PICKER_READS.items()
            ]
        },
        (f"{_RBAC_GROUP}/v1", "RoleBinding"): {
            "subjects": [{"kind": "ServiceAccount", "name": name}],
            "roleRef": {"apiGroup": _RBAC_GROUP, "kind": "Role", "name": name},
        },
        ("v1", "ConfigMap"): {"data": {"picker.yaml": yaml.safe_dump(_picker_config(), sort_keys=False)}},
        ("apps/v1", "Deployment"): {
            "spec": {
                "replicas": 1,  # it keeps its record of the pods' prefixes in memory
                "strategy": {"type": "Recreate"},
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            }
        },
        ("v1", "Service"): {"spec": {"selector": labels, "ports": [port]}},
    }
    metadata = {"name": name, "labels": labels}
    return [{"apiVersion": api, "kind": kind, "metadata": metadata, **body} for (api, kind), body in bodies.items()]


def _picker_container(pool: str, image: str) -> Json:
    health = {"grpc": {"port": _HEALTH_PORT, "service": "inference-extension"}}
    return {
        "name": "picker",
        "image": image,
        "args": [
            f"--pool-name={pool}",
            "--pool-namespace=$(NAMESPACE)",
            "--config-file=/config/picker.yaml",
            "--zap-encoder=json",
            "--tracing=false",
            "--enable-pprof=false",
            "--metrics-endpoint-auth=false",  # which would need a ClusterRole
        ],
        "env": [
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
            for name, path in (("NAMESPACE", "metadata.namespace"), ("POD_NAME", "metadata.name"))
        ],
        "ports": [{"containerPort": _EXT_PROC_PORT}, {"containerPort": _HEALTH_PORT}],
        "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
        "readinessProbe": health | {"periodSeconds": 2},
        "livenessProbe": health | {"initialDelaySeconds": 5, "periodSeconds": 10},
        "securityContext": RESTRICTED,
        "volumeMounts": [{"name": "config", "mountPath": "/config", "readOnly": True}],
    }


def _picker_config() -> Json:
    """It scrapes each pod 20 times a second, and so gets the path that has only its own series."""
    source = {"type": "metrics-data-source", "parameters": {"path": "/metrics/pod"}}
    scorers = [{"pluginRef": name, "weight": weight} for name, weight in _SCORER_WEIGHTS.items()]
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [*({"type": name} for name in _SCORER_WEIGHTS), source, {"type": "core-metrics-extractor"}],
        "schedulingProfiles": [{"name": "default", "plugins": scorers}],
    }
