"""The hub's own client, on a copy of its cache."""

import os
import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from support.models import SMOL, smol_folder
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Offline. The cache lists a file that was never fetched, as it lists a licence after transformers' download."""
    folder = smol_folder()
    cached = shutil.copytree(folder.parents[1], tmp_path / folder.parents[1].name, True, copy_function=os.symlink)
    shutil.rmtree(cached / "trees", ignore_errors=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot_download(SMOL, allow_patterns=["config.json"])  # which notes the repository's files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cached / "snapshots" / folder.name / "merges.txt").unlink()
    return cached / "snapshots" / folder.name


@pytest.mark.parametrize("has_listing", [True, False])
def test_an_offline_build_needs_only_what_transformers_cached(snapshot, has_listing):
    if not has_listing:
        shutil.rmtree(snapshot.parents[1] / "trees")
    sources = {entry.name: entry.source for entry in Build(Recipe(SMOL, "m")).entries}
    assert sources["model/model.safetensors"] == snapshot / "model.safetensors"
    assert sources["model/generation_config.json"] == snapshot / "generation_config.json"


@pytest.mark.parametrize("revision", [None, "commit"])
def test_offline_a_cache_that_lacks_a_file_which_changes_results_is_refused(snapshot, revision):
    revision = revision and snapshot.name
    assert find_checkpoint(SMOL, revision=revision).generation_config
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(ModelError, match="did not give" if revision else r"missing \(generation_config\.json"):
        find_checkpoint(SMOL, revision=revision)
