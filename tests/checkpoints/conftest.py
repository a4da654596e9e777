import fnmatch
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every hub id gives the files in `folder`, at `commit`. `fetched` has the name of each that was downloaded."""
    hub = SimpleNamespace(folder=tmp_path / "repository", commit="c0ffee" * 6, fetched=set(), is_online=True)
    hub.folder.mkdir()
    snapshot = tmp_path / "cache" / "snapshots" / hub.commit

    def list_files(hub_id, revision=None):
        if not hub.is_online:
            raise ConnectionError("offline")
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*") if path.is_file()]

    def download(hub_id, revision, allow_patterns):
        for name in list_files(hub_id) if hub.is_online else ():
            if any(fnmatch.fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(hub.folder / name, snapshot / name)
                hub.fetched.add(name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return hub
