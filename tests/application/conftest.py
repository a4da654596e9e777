import pytest

from support.commands import run_tsllm
from support.embedders import MARCO, MINILM
from support.gateway import serving
from support.loras import save_lora
from support.models import SMOL
from support.torchserve import torchserve
from support.vision_models import save_vision_model


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    """`vlm` is a tiny vision-language model, with the adapter `built` in it. The folder `later` has another."""
    folder = tmp_path_factory.mktemp("application")
    model, _ = save_vision_model(folder / "vlm-files", "gemma3")
    for seed, name in enumerate(("built", "later")):
        save_lora(folder / name, model, seed, target_modules=r".*language_model.*_proj", spread=0.3)
    for name, *arguments in (
        ("embed", MINILM),
        ("rerank", MARCO, "--quantize", "int8"),
        ("llm", SMOL),
        ("vlm", folder / "vlm-files", "--lora", f"built={folder / 'built'}"),
    ):
        built = run_tsllm("build", *arguments, "--name", name, "--store", folder)
        assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture(scope="package")
def stock(store):
    with torchserve(store) as server:
        for name in ("embed", "rerank", "vlm"):
            assert server.register(f"{name}.mar").status_code == 200, server.log
        yield server


@pytest.fixture(scope="package")
def gateway(store, tmp_path_factory):
    archives = [store / f"{name}.mar" for name in ("embed", "rerank", "llm")]
    with serving(tmp_path_factory.mktemp("gateway"), *archives) as running:
        yield running


@pytest.fixture(scope="package")
def vlm_gateway(store, tmp_path_factory):
    arguments = store / "embed.mar", store / "vlm.mar", "--lora", f"later={store / 'later'}"
    with serving(tmp_path_factory.mktemp("vlm_gateway"), *arguments) as running:
        yield running
