import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from support.gguf_samples import RECORDED, unpacked


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The GGUF file that llama.cpp's converter made of a tiny model."""
    return unpacked(RECORDED, tmp_path_factory.mktemp("gguf"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every hub id gives the files in `folder`, at `commit`. `fetched` has the name of each that was downloaded."""
    hub = SimpleNamespace(folder=tmp_path / "repository", commit="c0ffee" * 6, fetched=set(), is_online=True)
    hub.folder.mkdir()
    (snapshot := tmp_path / "cache" / "snapshots" / hub.commit).mkdir(parents=True)

    def list_files(hub_id, revision=None):
        if not hub.is_online:
            raise ConnectionError("offline")
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*") if path.is_file()]

    def download(hub_id, revision, allow_patterns):
        for name in filter_repo_objects(list_files(hub_id) if hub.is_online else [], allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            hub.fetched.add(name)
            shutil.copyfile(hub.folder / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: not hub.is_online)
    return hub
