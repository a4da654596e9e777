"""tsllm export"""

import json
import os
import secrets
import shlex
import shutil
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tsllm
from tsllm.cli.inspect import ArchivePath
from tsllm.errors import ModelError, SettingsError, TsllmError

if TYPE_CHECKING:
    from tsllm.torchserve.kubernetes import PodPlan

# SageMaker runs `IMAGE serve`, and checks callers itself.
SAGEMAKER_ENVIRONMENT = {"TSLLM_MODEL": "/opt/ml/model", "TSLLM_PORT": "8080", "TSLLM_ALLOW_NO_KEY": "true"}
DEFAULT_GATEWAY = "inference-gateway"
DEFAULT_PICKER_IMAGE = "ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0"


class Platform(StrEnum):
    kubernetes = "kubernetes"
    kserve = "kserve"
    sagemaker = "sagemaker"


def export(
    platform: Annotated[Platform, typer.Argument(case_sensitive=False)],
    path: ArchivePath,
    output: Annotated[Path | None, typer.Option(help="A new folder. Default: NAME-PLATFORM.")] = None,
    image: Annotated[str, typer.Option(help="Built from the Dockerfile.")] = f"tsllm:{tsllm.__version__}",
    cpus: Annotated[int, typer.Option(min=1, help="For each pod.")] = 4,
    gpus: Annotated[int, typer.Option(min=0, help="For each pod.")] = 0,
    storage_uri: Annotated[str | None, typer.Option(help="Where KServe will find model/. Default: a claim.")] = None,
    inference_pool: Annotated[
        bool, typer.Option("--inference-pool", help="Add an InferencePool, its endpoint picker and an HTTPRoute.")
    ] = False,
    gateway: Annotated[str | None, typer.Option(help=f"The pool's Gateway. Default: {DEFAULT_GATEWAY}.")] = None,
    picker_image: Annotated[str | None, typer.Option(help="The pool's endpoint picker. Default: llm-d's.")] = None,
) -> None:
    """Write what a platform expects, to run an archive there."""
    import yaml

    from tsllm.archive.ordinary import OrdinaryArchive, open_archive
    from tsllm.archive.verify import damage_in
    from tsllm.torchserve.inference_pool import inference_pool_objects
    from tsllm.torchserve.kubernetes import PodPlan, kserve_objects, kubernetes_objects

    if inference_pool and platform is not Platform.kubernetes:
        raise SettingsError(f"--inference-pool is for the platform kubernetes, not {platform}.")
    if (gateway or picker_image) and not inference_pool:
        raise SettingsError("--gateway and --picker-image are for a pool. Give --inference-pool too.")
    gateway = gateway or DEFAULT_GATEWAY
    if isinstance(archive := open_archive(path), OrdinaryArchive):
        raise ModelError(f"{path} is an ordinary TorchServe archive, and export needs one that `tsllm build` made.")
    output = output or Path(f"{archive.name}-{platform}")
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise TsllmError(f"{output} exists. Remove it, or give another --output.")
    if damage := next(damage_in(path), None):
        raise ModelError(f"{path} is damaged: {damage} Build or copy it again.")
    workload = PodPlan(archive, image, cpus, gpus)
    whole = output.resolve()
    partial = whole.with_name(f".{whole.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        archive.files.unpack(partial if platform is Platform.sagemaker else partial / "model")
        if platform is not Platform.sagemaker:
            objects = (
                kserve_objects(workload, storage_uri) if platform is Platform.kserve else kubernetes_objects(workload)
            )
            if inference_pool:
                objects += inference_pool_objects(workload, gateway, picker_image or DEFAULT_PICKER_IMAGE)
            # By way of JSON, so that parts which are shared are written out and not as anchors.
            (partial / f"{platform}.yaml").write_text(
                yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)
            )
        partial.replace(whole)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    print(_next_steps(platform, workload, output, storage_uri))
    if inference_pool:
        print(f"The namespace needs a Gateway named {gateway}, of a class that implements the Inference Extension.")


def _next_steps(platform: Platform, workload: "PodPlan", output: Path, storage_uri: str | None) -> str:
    if platform is Platform.sagemaker:
        return (
            f"Wrote {output}. Upload it to S3 as uncompressed model data, and create a model of it with the image "
            f"{workload.image}, {workload.memory_mib} MiB or more, and the environment\n"
            f"  {json.dumps(SAGEMAKER_ENVIRONMENT)}\n"
            "SageMaker expects a container to run as root: build the image with --build-arg RUN_AS=0."
        )
    place = (
        storage_uri if platform is Platform.kserve and storage_uri else f"a volume claim named {workload.name}-model"
    )
    return (
        f"Wrote {output}. Put the contents of {output}/model in {place}. Then:\n"
        f"  kubectl create secret generic {workload.name}-api-key --from-literal=key=YOUR_KEY\n"
        f"  kubectl apply -f {shlex.quote(f'{output}/{platform}.yaml')}"
    )
