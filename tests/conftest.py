import gc
import os
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch spins on the core of another process of tests

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # for tests/gpu; transformers imports Triton, which reads it then

from support.models import save_tiny, smol_folder
from tsllm import LLM

SLOWEST = (
    *("gateway", "production", "gpu", "archive", "handlers", "cli", "protocols", "application", "hf", "adapters"),
    *("pooling", "checkpoints", "native", "workers", "vision", "models", "runners", "ranks", "doctor"),
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder, without a tokenizer."""
    save_tiny(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    """A folder, with SmolLM2's tokenizer."""
    save_tiny(folder := tmp_path_factory.mktemp("models") / "tiny", tokenizer=True, tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="session")
def smol():
    with LLM(smol_folder()) as llm:
        yield llm


@pytest.fixture(scope="session")
def exact_smol():
    """In float32 on every processor, for comparisons with transformers."""
    with LLM(smol_folder(), dtype="float32") as llm:
        yield llm


class Folder(pytest.Package):
    """A package with no __init__.py, so that its servers stop after its last test and not at the end of the run."""

    def setup(self):
        pass


def pytest_collect_directory(path, parent):
    return Folder.from_parent(parent, path=path)


def pytest_collection_finish():
    """The imports leave a million objects, which every full pass of the collector would search again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def folder_of(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share servers and models, so they stay in one process. The slowest folders start first."""
    places = {name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(folder_of(item), len(places)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(folder_of(item)))
