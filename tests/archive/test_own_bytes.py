"""Nothing that is written over a source changes what an archive holds, or what is served."""

import os
import shutil

import pytest
import torch
import yaml

from support.loras import save_lora
from support.models import save_tiny
from tsllm import LLM
from tsllm.archive import writer
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.files import stamp_of
from tsllm.archive.reader import Archive
from tsllm.archive.verify import damage_in
from tsllm.checkpoints.folder import read_tensors
from tsllm.errors import TsllmError
from tsllm.gateway.control.machine import Machine
from tsllm.gateway.control.options import RegistryOptions
from tsllm.gateway.control.preparation import Preparer
from tsllm.settings import Settings
from tsllm.torchserve import private_copy
from tsllm.torchserve.store import StoredArchive

WEIGHTS = "model/model.safetensors"


def write_over(path):
    """As cp does: the same inode and size, with other bytes, at a later time."""
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        last = file.read()
        file.seek(-4, os.SEEK_END)
        file.write(bytes(byte ^ 1 for byte in last))
    os.utime(path, (later := path.stat().st_mtime + 2, later))


def prepared(path, **given):
    return Preparer(RegistryOptions(), Machine()).prepare(Archive(path), "m", given).archive


def worker_folder(stored, folder):
    stored.write_worker(folder, folder.with_name("engine"), "m", {}, {})
    return folder


@pytest.fixture
def source(tiny_text, tmp_path):
    return shutil.copytree(tiny_text, tmp_path / "source")


@pytest.fixture
def folder(source, tmp_path):
    return Build(Recipe(str(source), "m", store=tmp_path, zipped=False)).write()


@pytest.fixture
def lora(tmp_path):
    save_lora(tmp_path / "lora", save_tiny(tmp_path / "base"))
    return tmp_path / "lora"


def test_a_folder_shares_no_bytes_with_any_of_its_inputs(source, lora, tmp_path):
    blob = (source / "model.safetensors").rename(tmp_path / "blob")  # as in the hub's cache
    (source / "model.safetensors").symlink_to(blob)
    (extras := tmp_path / "extras").mkdir()
    (linked := tmp_path / "linked").mkdir()
    (linked / "index.safetensors").write_bytes(b"an index")
    (extras / "data").symlink_to(linked)
    settings = Settings.parse({"lora_modules": {"a": lora}, "speculative_model": source})
    recipe = Recipe(str(source), "m", store=tmp_path, zipped=False, settings=settings, extra_files=(str(extras),))
    target = Build(recipe).write()
    for path in (blob, linked / "index.safetensors", lora / "adapter_model.safetensors"):
        write_over(path)
    assert list(damage_in(target)) == []
    assert (target / "extras/data/index.safetensors").read_bytes() == b"an index"
    assert not [
        path for path in target.rglob("*") if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1)
    ]


def test_a_reflink_takes_the_place_of_the_copy(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "reflink", lambda path, target: bool(target.write(path.read_bytes())))
    assert list(damage_in(Build(Recipe(str(source), "m", store=tmp_path, zipped=False)).write())) == []


@pytest.mark.parametrize(("target", "message"), [("absent", "a link to nothing"), (".", "a folder that holds it")])
def test_extra_files_that_cannot_be_followed_are_named(tiny_text, tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(TsllmError, match=f"link.* {message}"):
        Build(Recipe(str(tiny_text), "m", extra_files=(str(tmp_path),)))


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}])
def test_weights_that_change_during_a_build_fail_it(source, tmp_path, settings):
    job = Build(Recipe(str(source), "m", store=tmp_path, settings=Settings.parse(settings)))
    write_over(source / "model.safetensors")
    with pytest.raises(TsllmError, match=r"model\.safetensors changed while it was being read"):
        job.write()
    assert not (tmp_path / "m.mar").exists()


def test_a_mapped_file_that_is_cut_short_is_an_error(tmp_path):
    torch.save({"a": torch.ones(100_000)}, path := tmp_path / "pytorch_model.bin")
    tensor = read_tensors([path])["a"]
    path.write_bytes(b"")
    with pytest.raises(TsllmError, match="changed while"):
        tensor.read()


def test_an_earlier_releases_link_is_refused_once_its_source_has_changed(source, folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).hardlink_to(source / "model.safetensors")
    prepared(folder)
    write_over(source / "model.safetensors")
    for use in (lambda: LLM(folder), lambda: prepared(folder)):
        with pytest.raises(TsllmError, match=r"model\.safetensors' has changed since the build"):
            use()


def test_the_private_store_shares_no_bytes_with_the_archive_or_an_adapter(folder, lora, tmp_path, monkeypatch):
    monkeypatch.setattr(private_copy, "_is_costly", lambda files, place: False)  # even if tmp_path is in memory
    stored = StoredArchive(prepared(folder, lora_modules={"a": lora}), tmp_path / "private")
    worker, adapter, stamp = worker_folder(stored, tmp_path / "worker"), "adapter_model.safetensors", stamp_of(folder)
    before = [path.read_bytes() for path in (folder / WEIGHTS, lora / adapter)]
    for path in (folder / WEIGHTS, lora / adapter):
        write_over(path)
    served = yaml.safe_load((worker / "tsllm_worker.yaml").read_text())["lora_modules"]["a"]
    assert [path.read_bytes() for path in (worker / WEIGHTS, worker / served / adapter)] == before
    copies = [path for path in stored.place.rglob("*") if not path.is_dir()]
    assert not [path for path in copies if path.is_symlink() or path.stat().st_nlink > 1]
    assert not (stored.place / "tsllm").exists()  # the installed engine runs
    assert stamp_of(folder) != stamp  # so --watch sees it


def test_the_engine_that_workers_run_shares_no_bytes_with_the_installed_one(tmp_path):
    private_copy.copy_engine(engine := tmp_path / "engine")
    assert (engine / "native/libtsllm.so").is_file() and (engine / "handlers/gateway_entry.py").is_file()
    assert not [
        path for path in engine.rglob("*") if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1)
    ]


def test_weights_with_no_room_for_a_copy_are_refused_once_they_change(folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=(folder / WEIGHTS).stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(private_copy, "reflink", lambda path, target: False)
    stored = StoredArchive(Archive(folder), tmp_path / "private")
    assert (worker_folder(stored, tmp_path / "first") / WEIGHTS).samefile(folder / WEIGHTS)
    write_over(folder / WEIGHTS)
    with pytest.raises(TsllmError, match=r"model\.safetensors has changed since the archive was registered"):
        worker_folder(stored, tmp_path / "second")


@pytest.mark.parametrize("zipped", [True, False])
def test_an_archive_that_is_replaced_while_it_is_copied_is_refused(source, tmp_path, zipped):
    job = Build(Recipe(str(source), "m", store=tmp_path, zipped=zipped))
    archive = Archive(job.write())
    job.write()
    with pytest.raises(TsllmError, match="changed while it was being read"):
        StoredArchive(archive, tmp_path / "private")
