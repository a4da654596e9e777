import pytest

from support.models import save_tiny
from tsllm.archive.builder import Build, Recipe


@pytest.fixture(scope="package")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    save_tiny(folder / "model", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=32768)
    return Build(Recipe(str(folder / "model"), "My_Model.v2", store=folder)).write()
