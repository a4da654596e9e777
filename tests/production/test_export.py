"""The manifests against a real API server, and the container's command against the exported files."""

import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.commands import run_tsllm
from support.gateway import KEY, serving
from support.models import ROOT
from support.torchserve import free_port, wait_for
from tsllm.archive.reader import Archive
from tsllm.torchserve.kubernetes import PodPlan, kserve_objects

CRD = ROOT.parent / "shared/data/kserve-inferenceservice-crd.yaml"
# The published definitions of an InferencePool and an HTTPRoute. docs/contributing.md says where they come from.
DEFINITIONS = Path(os.environ.get("TSLLM_TEST_CRDS", CRD.parent))
POOL_CRDS = [DEFINITIONS / f"gateway-{kind}-crd.yaml" for kind in ("inferencepool", "httproute")]
TSLLM = Path(sys.executable).with_name("tsllm")


def export(platform, archive, folder, *options):
    result = run_tsllm("export", platform, archive, "--output", folder / platform, *options)
    assert result.returncode == 0, result.stderr
    path = folder / platform / f"{platform}.yaml"
    return list(yaml.safe_load_all(path.read_text())) if path.exists() else result.stdout


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    if not (shutil.which("kube-apiserver") and shutil.which("etcd")):
        pytest.skip("needs kube-apiserver and etcd on the PATH")
    folder, (client, peer, port) = tmp_path_factory.mktemp("kubernetes"), (free_port() for _ in range(3))
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    (folder / "key.pem").write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
    (folder / "tokens.csv").write_text("token,tester,1,system:masters\n")
    etcd = f"etcd --listen-client-urls=http://127.0.0.1:{client} --advertise-client-urls=http://127.0.0.1:{client}"
    etcd += f" --listen-peer-urls=http://127.0.0.1:{peer} --unsafe-no-fsync"
    api = f"kube-apiserver --etcd-servers=http://127.0.0.1:{client} --bind-address=127.0.0.1 --secure-port={port}"
    api += " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv"
    api += " --service-account-key-file=key.pem --service-account-signing-key-file=key.pem"
    api += " --service-account-issuer=tests --service-cluster-ip-range=10.0.0.0/24"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, api):
            stack.callback(stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stderr=log)).kill)
        wait_for((folder / "apiserver.key").exists)
        trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
        options = {"headers": {"Authorization": "Bearer token"}, "verify": trust, "trust_env": False, "timeout": 60}
        http = stack.enter_context(httpx.Client(base_url=f"https://127.0.0.1:{port}", **options))

        def post(item, place="namespaces/strict/"):
            group = "api" if item["apiVersion"] == "v1" else "apis"
            with contextlib.suppress(httpx.TransportError):
                return http.post(
                    f"/{group}/{item['apiVersion']}/{place}{item['kind'].lower()}s?fieldValidation=Strict", json=item
                )

        strict = {"name": "strict", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
        wait_for(
            lambda: (
                (reply := post({"apiVersion": "v1", "kind": "Namespace", "metadata": strict}, "")) and reply.is_success
            )
        )
        yield post


def test_kubernetes_accepts_the_objects_under_its_strictest_pod_policy(archive, create, tmp_path):
    objects = export("kubernetes", archive, tmp_path, "--gpus", "1")
    assert [item["kind"] for item in objects] == ["Deployment", "Service", "HorizontalPodAutoscaler"]
    for item in objects:
        reply = create(item)
        assert (reply.status_code, reply.headers.get("Warning")) == (201, None), reply.text
    assert create(objects[0] | {"spec": objects[0]["spec"] | {"typo": 1}}).status_code == 400


@pytest.mark.skipif(not CRD.exists(), reason="KServe's definition of an InferenceService is not at hand")
def test_kserves_definition_accepts_the_service(archive, create, tmp_path):
    definition = yaml.load(CRD.read_text(), yaml.CSafeLoader)
    definition["spec"].pop("conversion", None)  # which would call a webhook
    assert create(definition, "").status_code == 201
    (service,) = export("kserve", archive, tmp_path, "--storage-uri", "s3://bucket/model")
    reply = wait_for(lambda: (reply := create(service)).status_code != 404 and reply)
    assert reply.status_code == 201, reply.text
    assert reply.json()["spec"]["predictor"]["containers"] == service["spec"]["predictor"]["containers"]


@pytest.mark.skipif(not all(map(Path.exists, POOL_CRDS)), reason="set TSLLM_TEST_CRDS to the Gateway API's definitions")
def test_the_published_definitions_accept_the_pool(archive, create, tmp_path):
    for path in POOL_CRDS:
        assert create(yaml.load(path.read_text(), yaml.CSafeLoader), "").status_code == 201
    added = export("kubernetes", archive, tmp_path, "--inference-pool")[3:]
    for item in added:
        reply = wait_for(lambda item=item: (reply := create(item)).status_code != 404 and reply)
        assert (reply.status_code, reply.headers.get("Warning")) == (201, None), reply.text
    pool = next(item for item in added if item["kind"] == "InferencePool")
    without_port = pool["spec"] | {"endpointPickerRef": {"name": "picker"}}
    assert create(pool | {"metadata": {"name": "bad"}, "spec": without_port}).status_code == 422


def test_the_pools_objects_refer_to_each_other(archive, tmp_path):
    objects = export("kubernetes", archive, tmp_path, "--inference-pool", "--gateway", "edge")
    specs = {(item["kind"], item["metadata"]["name"]): item.get("spec", item) for item in objects}
    name = "my-model-v2"
    pool, route, pods = specs["InferencePool", name], specs["HTTPRoute", name], specs["Deployment", name]["template"]
    assert (route["parentRefs"], route["rules"][0]["backendRefs"][0]["name"]) == ([{"name": "edge"}], name)
    assert pool["selector"]["matchLabels"] == pods["metadata"]["labels"]
    assert pool["targetPorts"] == [{"number": pods["spec"]["containers"][0]["ports"][0]["containerPort"]}]
    reference = pool["endpointPickerRef"]
    service, picker = specs["Service", reference["name"]], specs["Deployment", reference["name"]]["template"]
    assert service["ports"][0]["port"] == reference["port"]["number"]
    assert service["selector"] == picker["metadata"]["labels"] != pods["metadata"]["labels"]
    assert f"--pool-name={name}" in picker["spec"]["containers"][0]["args"]
    assert "--inference-pool is for" in run_tsllm("export", "kserve", archive, "--inference-pool").stderr


def test_the_pods_command_serves_the_exported_folder(archive, tmp_path):
    (container,) = export("kubernetes", archive, tmp_path)[0]["spec"]["template"]["spec"]["containers"]
    assert 1300 < int(container["resources"]["limits"]["memory"].removesuffix("Mi")) < 2500
    program, *arguments = [*container["command"], *container["args"]]
    folder = tmp_path / "kubernetes/model"
    arguments = [word.replace("/mnt/models", str(folder)).replace("0.0.0.0", "127.0.0.1") for word in arguments]
    with serving(tmp_path, program=[TSLLM.with_name(program), *arguments], TSLLM_API_KEY=KEY) as gateway:
        assert {
            gateway.status(container[f"{kind}Probe"]["httpGet"]["path"])
            for kind in ("startup", "readiness", "liveness")
        } == {200}
        assert gateway.http.post("/v1/models/My_Model.v2:predict", json={"instances": ["Hi"]}).json()["predictions"]
    assert run_tsllm("verify", folder).returncode == 0
    assert "exists" in run_tsllm("export", "kubernetes", archive, "--output", tmp_path / "kubernetes").stderr


def test_the_images_command_serves_as_sagemaker_runs_it(archive, tmp_path):
    environment = json.loads(re.search(r"\{.*\}", export("sagemaker", archive, tmp_path))[0])
    assert (tmp_path / "sagemaker/MAR-INF/MANIFEST.json").is_file()
    dockerfile = (ROOT / "Dockerfile").read_text()
    (program,) = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", dockerfile)[1])
    assert re.search(r"(?m)^ARG RUN_AS=[1-9].*\nUSER \$RUN_AS$", dockerfile)
    environment["TSLLM_MODEL"] = environment["TSLLM_MODEL"].replace("/opt/ml/model", str(tmp_path / "sagemaker"))
    with serving(tmp_path, program=[TSLLM.with_name(program), "serve"], **environment) as gateway:
        assert gateway.status("/ping") == 200
        assert gateway.http.post("/invocations", json={"inputs": "Hi"}).json()[0]["generated_text"]


def test_ranks_get_shared_memory_and_kserve_a_mode_that_every_version_knows(archive):
    plan = PodPlan(Archive(archive).served_as("llm", {"tensor_parallel_size": 2}), "image", 4, 2)
    (service,) = kserve_objects(plan, None)
    predictor = service["spec"]["predictor"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2048Mi"}} in predictor["volumes"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in predictor["containers"][0]["volumeMounts"]
    assert service["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == "RawDeployment"
