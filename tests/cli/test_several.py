"""With several models, an error says whose it is."""

import pytest

from support.models import save_tiny
from support.torchserve import free_port, tsllm_command, write_config
from tsllm.archive import checks
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.cli.serve import _archives
from tsllm.errors import TsllmError
from tsllm.loading.estimate import full_length_bytes
from tsllm.settings import Settings
from tsllm.torchserve.deployment import Deployment
from tsllm.utils.findings import enforce


@pytest.fixture(scope="module")
def store(tiny_text, tmp_path_factory):
    store = tmp_path_factory.mktemp("several")
    save_tiny(store / "short", tokenizer=True, tie_word_embeddings=True, max_position_embeddings=128)
    Build(Recipe(str(tiny_text), "long", store=store, settings=Settings(quantization="int8"))).write()
    Build(Recipe(str(store / "short"), "short", store=store)).write()
    return store


def check(store, given, names=("long", "short")):
    enforce(Deployment([Archive(store / f"{name}.mar") for name in names], given, 1).findings())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_model_len": 500}, "max_model_len is 500, but this model has only 128"),
        ({"quantization": "int8"}, "quantization changes the weights"),
    ],
)
def test_a_setting_that_suits_only_one(store, given, message):
    with pytest.raises(TsllmError, match=f"^short: {message}"):
        check(store, given)
    with pytest.raises(TsllmError, match=f"^{message}"):
        check(store, given, ["short"])


@pytest.mark.parametrize(
    ("key", "message"),
    [("MAX_NUM_SEQS", "must be a whole"), ("MAX_NUM_SEQ", "Did you mean max_num_seqs"), ("max_num_seqs", "capitals")],
)
def test_a_variable_of_one(store, monkeypatch, key, message):
    monkeypatch.setenv(f"TSLLM_SHORT__{key}", "many")
    with pytest.raises(TsllmError, match=f"^short: .*{message}"):
        check(store, {})


def test_a_build_of_one(store, tmp_path):
    recipe = Recipe("", "", store=tmp_path, settings=Settings(max_model_len=500))
    with pytest.raises(TsllmError, match=r"^short: max_model_len is 500"):
        _archives([str(store / "long.mar"), str(store / "short")], recipe, force=False)


def test_models_that_fit_only_one_at_a_time(store, monkeypatch):
    needs = full_length_bytes(Archive(store / "long.mar").manifest.footprint, Settings())
    monkeypatch.setattr(checks, "unreserved_memory", lambda: needs * 3 // 2)
    check(store, {}, ["short"])
    with pytest.raises(TsllmError, match=r"^short: A worker needs .* beside the other models"):
        check(store, {})


def test_a_worker_that_does_not_load(store, tmp_path, monkeypatch):
    write_config(tmp_path / "ts.properties")
    monkeypatch.setenv("TSLLM_SHORT__KV_CACHE_MEMORY_BYTES", "60")
    options = "--ts-config", "ts.properties", "--port", free_port()
    result = tsllm_command("serve", store / "long.mar", store / "short.mar", *options, cwd=tmp_path)
    assert "The worker of short did not load. kv_cache_memory_bytes is 60" in result.stderr
