import contextlib
import json
import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest

from support.commands import run_tsllm
from support.gateway import serving
from support.models import SMOL, edit_json
from support.torchserve import wait_for
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.archive.verify import damage_in
from tsllm.errors import ModelError, SettingsError, TsllmError

WEIGHTS = "model/model.safetensors"


@pytest.fixture
def mar(tiny_text, tmp_path):
    (handler := tmp_path / "handler.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Mine(object): pass\n")
    yield Build(Recipe(str(tiny_text), "m", store=tmp_path, handler=str(handler))).write()
    assert not (tmp_path / "ran").exists()


def test_inspect_and_verify(mar, tiny_text):
    assert run_tsllm("verify", mar).stdout == f"{mar} is whole.\n"
    assert "LlamaForCausalLM, float32 weights" in run_tsllm("inspect", mar).stdout
    shown = json.loads(run_tsllm("inspect", mar, "--json").stdout)
    with LLM(tiny_text) as llm:
        assert shown["memory"]["weight_bytes"] == llm.model.plan.footprint.weight_bytes
        assert shown["memory"]["block_bytes"] == llm.model.plan.footprint.block_bytes
        (chat,) = llm.chat([{"role": "user", "content": shown["known_prompt"]["text"]}], SamplingParams(max_tokens=1))
    assert shown["known_prompt"]["ids"] == chat.prompt_token_ids
    assert {*shown["files"], "tsllm.json"} == {*zipfile.ZipFile(mar).namelist()}


@pytest.mark.parametrize(
    "name", [WEIGHTS, "model/config.json", "MAR-INF/MANIFEST.json", "tsllm/api/llm.py", "tsllm.json"]
)
def test_the_damaged_file_is_named(mar, name):
    data, entry = mar.read_bytes(), zipfile.ZipFile(mar).getinfo(name)
    middle = entry.header_offset + 30 + len(name) + entry.file_size // 2
    for damaged in (data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]):
        mar.write_bytes(damaged)
        result = run_tsllm("verify", mar)
        assert (result.returncode, f"'{name}'" in result.stderr) == (1, True), result.stderr


def test_damage_in_a_folder(mar, tmp_path):
    Archive(mar).files.unpack(folder := tmp_path / "m")
    (folder / "tsllm/api/llm.py").unlink()
    (folder / "json.py").touch()
    (folder / "requirements.txt").write_text((folder / "requirements.txt").read_text().upper())
    assert sorted(damage_in(folder)) == [
        "'json.py' is not in the manifest.",
        "'requirements.txt' has been altered: its hash is not the recorded one.",
        "'tsllm/api/llm.py' is missing.",
    ]
    edit_json(folder / "tsllm.json", source="another")
    with pytest.raises(ModelError, match=r"tsllm\.json is damaged"):
        list(damage_in(folder))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("../x", 1, "outside"),
        ("/x", 1, "outside"),
        ("a\\..\\x", 1, "outside"),
        (WEIGHTS, 1, "two entries"),
        ("x", 1 << 29, "20 times"),
    ],
)
def test_hostile_entries(mar, name, size, message):
    with zipfile.ZipFile(mar, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(ModelError, match=message):
        Archive(mar)


def test_extra_files_keep_their_paths(tiny_text, tmp_path, monkeypatch):
    for name in ("work/data/a/x.txt", "work/data/b/x.txt", "work/x.txt", "work/model/y", "x.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path / "work")
    assert run_tsllm("build", tiny_text, "--extra-files", "data,x.txt", "--extra-files", "data/a/x.txt").returncode == 0
    with zipfile.ZipFile("model_store/tiny.mar") as archive:
        assert [archive.read(name) for name in ("data/b/x.txt", "x.txt")] == [b"work/data/b/x.txt", b"work/x.txt"]
    for paths, message in (
        (("x.txt", "../x.txt"), "two inputs for x.txt"),
        (("model",), "archive's own"),
        (("no",), "not a file"),
    ):
        with pytest.raises(SettingsError, match=message):
            Build(Recipe(str(tiny_text), "m", extra_files=paths))


def test_too_little_disk_is_reported_first(tiny_text, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: psutil.disk_usage(path)._replace(free=1000))
    with pytest.raises(TsllmError, match="its disk has"):
        Build(Recipe(str(tiny_text), "m", store=tmp_path / "store")).write()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("form", "end"), [("mar", "kill"), ("dir", "terminate")])
def test_an_interrupted_build_leaves_nothing(tmp_path, form, end):
    command = [
        sys.executable,
        "-m",
        "tsllm",
        "build",
        SMOL,
        "--store",
        tmp_path,
        "--quantize",
        "int4",
        "--format",
        form,
    ]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:

        def is_writing():
            with contextlib.suppress(FileNotFoundError):  # a file was closed meanwhile
                return any(str(tmp_path) in os.path.realpath(fd) for fd in os.scandir(f"/proc/{process.pid}/fd"))

        wait_for(is_writing)
        getattr(process, end)()
    assert process.returncode != 0
    assert list(tmp_path.iterdir()) == []


def test_an_archive_of_each_format_version_verifies_and_serves(old_archive, recorded_ids, tmp_path):
    paths = {version: old_archive(version) for version in recorded_ids}
    messages = [{"role": "user", "content": "ab ab"}]
    with serving(tmp_path, *paths.values(), "--replicas", "2") as gateway:
        for version, path in paths.items():
            assert (list(damage_in(path)), run_tsllm("inspect", path).returncode) == ([], 0)
            (output,) = LLM(path).chat(messages, SamplingParams(max_tokens=6, temperature=0))
            assert output.token_ids == recorded_ids[version]
            body = {"model": Archive(path).name, "messages": messages, "max_tokens": 6, "temperature": 0}
            reply = gateway.http.post("/v1/chat/completions", json=body)
            assert reply.json()["choices"][0]["message"]["content"] == output.text
