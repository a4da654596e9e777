import shutil
import tarfile
from types import SimpleNamespace

import huggingface_hub
import pytest

from support.gguf_samples import RECORDED, file_name


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The GGUF file that llama.cpp's converter made of a tiny model."""
    folder = tmp_path_factory.mktemp("gguf")
    with tarfile.open(RECORDED) as archive:
        for entry in archive:
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    return lambda name, **options: folder / file_name(name, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every hub id gives the files in `folder`, at `commit`. `fetched` has the name of each that was downloaded.

    Like some mirrors, it does not list the files of a commit, or say why it does not give a file.
    """
    hub = SimpleNamespace(folder=tmp_path / "repository", commit="c0ffee" * 6, fetched=set(), is_online=True)
    hub.folder.mkdir()
    snapshot = tmp_path / "cache" / "snapshots" / hub.commit

    def list_files(hub_id, revision=None):
        if not hub.is_online or revision == hub.commit:
            raise ConnectionError("no listing")
        return [path.relative_to(hub.folder).as_posix() for path in hub.folder.rglob("*") if path.is_file()]

    def download(hub_id, name, revision):
        if not hub.is_online:
            raise ConnectionError("offline")
        if not (hub.folder / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        hub.fetched.add(name)
        return str(shutil.copyfile(hub.folder / name, snapshot / name))

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *arguments, **options: str(snapshot))
    return hub
