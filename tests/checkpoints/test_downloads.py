import os
import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from support.models import SMOL, smol_folder
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError


def test_offline_a_cache_that_lacks_a_file_which_changes_results_is_refused(tmp_path, monkeypatch):
    folder = smol_folder()
    cached = shutil.copytree(folder.parents[1], tmp_path / folder.parents[1].name, True, copy_function=os.symlink)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot_download(SMOL, allow_patterns=["config.json"])  # which notes the repository's files
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (cached / "snapshots" / folder.name / "merges.txt").unlink()
    assert find_checkpoint(SMOL).generation_config
    (cached / "snapshots" / folder.name / "generation_config.json").unlink()
    with pytest.raises(ModelError, match=r"lacks generation_config\.json"):
        find_checkpoint(SMOL)
