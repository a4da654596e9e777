"""What `tsllm serve MODEL` does with an archive that is in the store already."""

import shutil
from dataclasses import replace

import pytest

from support.commands import run_tsllm
from support.models import SMOL, edit_json
from support.torchserve import free_port
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.manifest import Manifest
from tsllm.archive.reader import Archive
from tsllm.errors import TsllmError


@pytest.fixture
def folders(tiny_text, tmp_path):
    """Two models with one name."""
    first, second = (shutil.copytree(tiny_text, tmp_path / place / "model") for place in "ab")
    with (second / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    return first, second


def job(folder):
    return Build(Recipe(str(folder), "model", store=folder.parents[1] / "store"))


def serve(folder, *, force=False):
    build = job(folder)
    assert not build.is_current()
    build.claim_target(force=force)
    return build.write()


def weights_of(path):
    return Archive(path).manifest.files["model/model.safetensors"]


@pytest.mark.parametrize("first_build", [serve, lambda folder: job(folder).write()], ids=["serve", "build"])
def test_another_folder_of_the_same_name_replaces_it_only_by_force(folders, first_build):
    before = (path := first_build(folders[0])).read_bytes()
    weights = weights_of(path)
    with pytest.raises(TsllmError, match=r"built from other files.*--force"):
        serve(folders[1])
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    assert weights_of(serve(folders[0])) == weights != weights_of(serve(folders[1], force=True))


def test_the_command_stops_before_it_serves_or_replaces_anything(folders):
    before = (path := serve(folders[0])).read_bytes()
    result = run_tsllm("serve", folders[1], "--store", path.parent, "--port", free_port())
    assert (result.returncode, "built from other files" in result.stderr, path.read_bytes()) == (1, True, before)


def test_a_folder_that_has_changed_is_built_again(folders):
    serve(folders[0])
    edit_json(folders[0] / "config.json", max_position_embeddings=512)
    assert Archive(serve(folders[0])).manifest.footprint.max_positions == 512


def test_a_build_does_not_depend_on_where_its_folder_is(folders):
    shutil.copy(folders[0] / "model.safetensors", folders[1])
    assert job(folders[0]).write().read_bytes() == job(folders[1]).write().read_bytes()


def test_a_hub_model_is_built_again_for_a_new_revision_or_format_and_not_for_a_new_engine(tmp_path):
    build = Build(Recipe(SMOL, "m", store=tmp_path, zipped=False))
    build.entries = [entry for entry in build.entries if entry.size < 10_000]
    path = build.write() / "tsllm.json"
    manifest = Manifest.parse(path.read_bytes())

    def is_current(**changes):
        path.write_text(replace(manifest, **changes).to_json())
        build.claim_target(force=False)
        return build.is_current()

    assert is_current(tsllm_version="0.1.0", engine="another")
    assert [is_current(revision="0" * 40), is_current(format_version=2), is_current(built_in_format=2)] == [False] * 3
