"""With several models, an error says whose it is."""

import pytest

from support.models import save_tiny
from support.torchserve import free_port, tsllm_command, write_config
from tsllm.archive.builder import Build, Recipe
from tsllm.cli.serve import _archives
from tsllm.errors import TsllmError
from tsllm.settings import Settings


@pytest.fixture(scope="module")
def store(tiny_text, tmp_path_factory):
    store = tmp_path_factory.mktemp("several")
    save_tiny(store / "short", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=128)
    Build(Recipe(str(tiny_text), "long", store=store, settings=Settings(quantization="int8"))).write()
    Build(Recipe(str(store / "short"), "short", store=store)).write()
    return store


def test_a_build_of_one(store, tmp_path):
    models, recipe = [str(store / "long.mar"), str(store / "short")], Recipe("", "", store=tmp_path)
    for given in ({"max_model_len": 500}, {"short.max_model_len": 500}):
        with pytest.raises(TsllmError, match=r"^short: max_model_len is 500"):
            _archives(models, recipe, given, force=False)


def test_a_worker_that_does_not_load(store, tmp_path, monkeypatch):
    write_config(tmp_path / "ts.properties")
    monkeypatch.setenv("TSLLM_SHORT__KV_CACHE_MEMORY_BYTES", "60")
    options = "--ts-config", "ts.properties", "--port", free_port()
    result = tsllm_command("serve", store / "long.mar", store / "short.mar", *options, cwd=tmp_path)
    assert result.returncode == 1
    assert "The worker of short did not load. kv_cache_memory_bytes is 60," in result.stderr.splitlines()[-1]
