import shutil

import pytest

from support.batch_files import build_folder, save_byte_model
from support.commands import run_tsllm


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="package")
def archive(model, tmp_path_factory):
    return build_folder(model, tmp_path_factory.mktemp("store"))


@pytest.fixture
def other_model(model, tmp_path):
    """It differs in one bit of one weight."""
    copy = shutil.copytree(model, tmp_path / "other" / "tiny")
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-4000] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    return copy


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(archive, source, output):
    def run(*flags, model=archive, source=source, output=output):
        return run_tsllm("batch", model, "--input", source, "--output", output, *flags)

    return run
