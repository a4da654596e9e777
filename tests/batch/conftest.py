import pytest

from support.batch_files import build_folder
from support.commands import run_tsllm
from support.models import save_tiny


@pytest.fixture(scope="package")
def archive(tiny_text, tmp_path_factory):
    return build_folder(tiny_text, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="package")
def other_model(tmp_path_factory):
    """The same sizes, and other weights."""
    save_tiny(folder := tmp_path_factory.mktemp("other") / "tiny", tokenizer=True, tie_word_embeddings=False)
    return folder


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
