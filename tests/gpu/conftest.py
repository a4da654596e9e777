"""These need only torch, Triton, transformers and pytest. Without a GPU, kernels run in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

from support.gpus import open_gpu


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def gpu():
    return open_gpu()


def pytest_collection_modifyitems(items):
    """The interpreter computes on padding too, with numpy."""
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.filterwarnings("ignore:.* encountered:RuntimeWarning"))
