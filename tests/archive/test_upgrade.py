import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import zipfile
from dataclasses import replace

import pytest
import yaml

import tsllm
from support.commands import run_archiver, run_tsllm
from support.models import ROOT
from support.torchserve import torchserve
from tsllm import LLM, SamplingParams
from tsllm.archive import layout, replacing
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.engine import LIBRARY_ENTRY, engine_state, is_engine_file
from tsllm.archive.files import Files, stamp_of
from tsllm.archive.reader import Archive
from tsllm.archive.upgrade import upgrade
from tsllm.archive.verify import damage_in
from tsllm.errors import TsllmError
from tsllm.settings import Settings

WEIGHTS = "model/model.safetensors"
MESSAGES = [{"role": "user", "content": "ab ab"}]
GREEDY = SamplingParams(max_tokens=6, temperature=0)
FORMS = pytest.mark.parametrize("zipped", [True, False], ids=["mar", "folder"])
# handlers/text.py of the last release, which its docs gave to torch-model-archiver.
EARLIER_TEXT_HANDLER = '''"""The default handler: text generation."""

from tsllm.handlers.base import LLMHandler
from tsllm.protocols.pooling_service import service_for
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service


class TextHandler(LLMHandler):
    """Answers plain text with its continuation, and speaks OpenAI and KServe."""

    def make_service(self, served: Served) -> Service:
        return service_for(served)
'''


def contents(path):
    files = Files(path)
    return {name: file.read() for name, file in files.each(files.names)}


def besides_engine(path):
    ours = (layout.MANIFEST, layout.REQUIREMENTS_FILE)
    return {name: data for name, data in contents(path).items() if not is_engine_file(name) and name not in ours}


def edit(path, changes, **fields):
    """Change entries as a user would; None removes one. With `fields`, as a build would: the manifest agrees."""
    entries = {name: data for name, data in (contents(path) | changes).items() if data is not None}
    if fields:
        manifest = Archive(path).manifest
        del entries[layout.MANIFEST]
        hashes = {name: {"size": len(d), "sha256": hashlib.sha256(d).hexdigest()} for name, d in entries.items()}
        entries[layout.MANIFEST] = replace(manifest, files=hashes, **fields).to_json().encode()
    if path.is_file():
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in entries.items():
                archive.writestr(name, data)
        return
    for name in [*changes, *([layout.MANIFEST] if fields else [])]:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(entries[name]) if name in entries else (path / name).unlink()
        if name in entries:  # later than the manifest, however coarse the clock
            os.utime(path / name, ns=(0, (path / layout.MANIFEST).stat().st_mtime_ns + 1))


def assert_refused(path, message):
    before, stamp = path.read_bytes() if path.is_file() else contents(path), stamp_of(path)
    result = run_tsllm("upgrade", path)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert (path.read_bytes() if path.is_file() else contents(path), stamp_of(path)) == (before, stamp)
    assert list(path.parent.iterdir()) == [path]


@FORMS
@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_the_engine_changes_and_a_second_run_changes_nothing(old_archive, recorded_ids, version, zipped):
    path = old_archive(version, zipped=zipped)
    kept, old = besides_engine(path), Archive(path).manifest
    assert "older than the installed" in run_tsllm("inspect", path).stdout
    result = run_tsllm("upgrade", path)
    assert (result.returncode, f"tsllm {tsllm.__version__} (it had 0.1.0)" in result.stdout) == (0, True), result.stderr
    assert ("build again" in result.stdout) == (version < 3)
    new = Archive(path).manifest
    assert (besides_engine(path), list(damage_in(path)), engine_state(new)) == (kept, [], "current")
    same = ("source", "revision", "adapter", "weights", "handler", "settings", "known_prompt", "recipe")
    assert [getattr(new, key) for key in same] == [getattr(old, key) for key in same]
    assert contents(path)[layout.REQUIREMENTS_FILE].decode().splitlines() == list(layout.REQUIREMENTS)
    assert LLM(path).chat(MESSAGES, GREEDY)[0].token_ids == recorded_ids[version]
    stamp = stamp_of(path)
    assert run_tsllm("upgrade", path).stdout == f"{path} is up to date.\n"
    assert (stamp_of(path), list(path.parent.iterdir())) == (stamp, [path])


def test_stock_torchserve_gives_the_same_tokens_on_the_new_engine(old_archive, recorded_ids, tiny_text, tmp_path):
    paths = {version: old_archive(version, zipped=version != 2) for version in recorded_ids}
    (tmp_path / "text.py").write_text(EARLIER_TEXT_HANDLER)
    options = {"extra_files": tiny_text, "config_file": ROOT / "examples/model-config.yaml"}
    stock = run_archiver(tmp_path / "store", "stock", tmp_path / "text.py", **options)
    assert "tsllm upgrade" in run_tsllm("inspect", stock).stdout
    assert run_tsllm("upgrade", *paths.values(), stock).returncode == 0
    assert "up to date" in run_tsllm("upgrade", stock).stdout
    expected = {version: LLM(path).chat(MESSAGES, GREEDY)[0] for version, path in paths.items()}
    assert {version: output.token_ids for version, output in expected.items()} == recorded_ids
    paths["stock"], expected["stock"] = stock, LLM(tiny_text).chat(MESSAGES, GREEDY)[0]
    body = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0}
    with torchserve(tmp_path / "store") as server:
        for key, path in paths.items():
            assert server.register(path.name).status_code == 200, server.log
            reply = server.predict(Archive(path, reads_model=False).name, json=body).json()
            assert reply["choices"][0]["message"]["content"] == expected[key].text
            assert reply["usage"]["completion_tokens"] == len(expected[key].token_ids)
        assert server.log.count(f"tsllm {tsllm.__version__} from") == len(expected)


@FORMS
def test_what_a_user_changed_or_added_is_kept(old_archive, zipped):
    path = old_archive(1, zipped=zipped)
    old = contents(path)
    lines = old[layout.REQUIREMENTS_FILE].decode().replace("torch>=2.11", "torch==2.13.0").replace("pyyaml>=6\n", "")
    changes = {
        layout.MODEL_YAML: old[layout.MODEL_YAML].replace(b"120\n", b"7  # ours\n") + b"max_num_seqs: 3\n",
        layout.TORCHSERVE_MANIFEST: old[layout.TORCHSERVE_MANIFEST].replace(b'"1.0"', b'"2.0"'),
        layout.REQUIREMENTS_FILE: f"# ours\n--no-index\n{lines}faiss-cpu\n".replace("\n", "\r\n").encode("utf-8-sig"),
        "data/tsllm/notes.txt": b"kept",
        "model/generation_config.json": b'{"temperature": 0.5}',
    }
    edit(path, changes)
    kept = besides_engine(path)
    assert "data/tsllm/notes.txt" in " ".join(upgrade(path).notes)
    assert (besides_engine(path), list(damage_in(path))) == (kept, [])
    ours = [line for line in layout.REQUIREMENTS if not line.startswith(("torch>", "pyyaml"))]
    theirs = ["# ours", "--no-index", "torch==2.13.0", "faiss-cpu"]
    assert contents(path)[layout.REQUIREMENTS_FILE].decode().splitlines() == ours + theirs


def test_another_build_of_this_version_keeps_its_handler_and_adapters(tiny_text, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_text), config).save_pretrained(tmp_path / "lora")
    settings = Settings.parse({"lora_modules": {"tuned": tmp_path / "lora"}, "quantization": "int8"})
    handler, extra = str(ROOT / "examples/question_handler.py"), (str(ROOT / "LICENSE"),)
    recipe = Recipe(str(tiny_text), "m", store=tmp_path, handler=handler, settings=settings, extra_files=extra)
    path = Build(recipe).write()
    fresh, built = contents(path), Archive(path).manifest
    assert engine_state(built) == "current"
    edit(path, {"tsllm/errors.py": b"# earlier", "tsllm/gone.py": b""}, tsllm_version=tsllm.__version__)
    assert json.loads(run_tsllm("inspect", path, "--json").stdout)["engine_state"] == "different"
    assert "another build" in upgrade(path).change
    assert contents(path) | {layout.MANIFEST: b""} == fresh | {layout.MANIFEST: b""}
    assert Archive(path).manifest == replace(built, built_in_format=3)


def test_ranks_get_the_rendezvous_that_todays_engine_needs(old_archive):
    path = old_archive(3)
    ranks = {"tensor_parallel_size": 2, "parallelType": "tp", "torchrun": {"nproc-per-node": 2}, "device": "cuda"}
    edit(path, {layout.MODEL_YAML: yaml.safe_dump(before := Archive(path).yaml | ranks).encode()})
    upgrade(path)
    assert Archive(path).yaml == before | {"torchrun": {"nproc-per-node": 2, "rdzv-backend": layout.RENDEZVOUS}}
    assert ("tsllm_rendezvous.py" in contents(path), list(damage_in(path))) == (True, [])


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


HANDLER = b"from tsllm.handlers import TextHandler\nimport helper\nclass Mine(TextHandler): pass\n"
REFUSALS = {  # by a part of the message: the changes to the entries, and to the manifest
    "newer than the installed": (lambda old: {}, {"tsllm_version": "10.0.0"}),
    "format version 4": (lambda old: {}, {"format_version": 4}),
    "model.safetensors' has changed": (lambda old: {WEIGHTS: flipped(old[WEIGHTS])}, {}),
    "model.safetensors' has 9 bytes": (lambda old: {WEIGHTS: bytes(9)}, {}),
    "errors.py' has changed": (lambda old: {"tsllm/errors.py": b"# a patch"}, {}),
    "requirements.txt' is missing": (lambda old: {layout.REQUIREMENTS_FILE: None}, {}),
    "Did you mean max_model_len": (lambda old: {layout.MODEL_YAML: b"max_modle_len: 5"}, {}),
    "only 256 positions": (lambda old: {layout.MODEL_YAML: b"max_model_len: 5000"}, {}),
    "num_beams": (lambda old: {"model/generation_config.json": b'{"num_beams": 4}'}, {"task": "generate"}),
    "other token ids": (lambda old: {}, {"known_prompt": {"text": "a", "chat": True, "ids": [1]}}),
    "helper.py, line 1, imports tsllm.door.relay": (
        lambda old: {layout.USER_HANDLER: HANDLER, "helper.py": b"import tsllm.door.relay"},
        {"handler": "tsllm_user_handler"},
    ),
    "another kind of processor": (
        lambda old: {LIBRARY_ENTRY: old[LIBRARY_ENTRY][:18] + b"\xf3\0" + old[LIBRARY_ENTRY][20:]},
        {"task": "generate"},
    ),
}


@FORMS
@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(old_archive, message, zipped):
    path, (changes, fields) = old_archive(zipped=zipped), REFUSALS[message]
    edit(path, changes(contents(path)), **fields)
    assert_refused(path, message)


def test_a_flipped_bit_and_a_cut_are_damage(old_archive):
    data, entry = (path := old_archive()).read_bytes(), zipfile.ZipFile(path).getinfo(WEIGHTS)
    end = entry.header_offset + entry.file_size
    for damaged in (flipped(data[:end]) + data[end:], data[:end]):
        path.write_bytes(damaged)
        assert_refused(path, "damaged")


@FORMS
def test_a_full_disk_leaves_the_old_archive(old_archive, zipped, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert_refused(old_archive(zipped=zipped), "No space left")


@FORMS
def test_at_every_call_to_the_file_system_the_path_holds_the_old_archive_or_the_new(old_archive, zipped):
    """That is what a kill at that moment would leave, and what a running --watch would find."""
    path, stamps = old_archive(zipped=zipped), []

    def look(frame, event, function):
        if event == "c_return" and getattr(function, "__module__", "") == "posix" and function.__name__ in calls:
            stamps.append((stamp_of(path), (path / layout.ENTRY).exists() or zipped))

    calls = {"link", "rename", "replace", "unlink", "rmdir", "mkdir", "chmod", "utime", "fsync"}
    before = stamp_of(path)
    sys.setprofile(look)
    try:
        upgrade(path)
    finally:
        sys.setprofile(None)
    assert list(dict.fromkeys(stamps)) == [(before, True), (stamp_of(path), True)]


@FORMS
def test_the_owner_the_mode_and_a_link_stay(old_archive, zipped, tmp_path):
    path = old_archive(zipped=zipped)
    parts = [path] if zipped else [path, path / "model", path / WEIGHTS, path / layout.MANIFEST, path / "tsllm"]
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for part in parts:
        os.chown(part, *owner)
        part.chmod(0o750 if part.is_dir() else 0o640)
    (link := tmp_path / f"latest{path.suffix}").symlink_to(path)
    upgrade(link)
    assert (link.readlink(), engine_state(Archive(path).manifest)) == (path, "current")
    for part in parts:
        found = part.stat()
        assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (*owner, 0o750 if part.is_dir() else 0o640)


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folders_weights_are_not_copied_unless_they_are_shared(old_archive, tmp_path, monkeypatch, can_swap):
    monkeypatch.setattr(replacing, "_RENAME_EXCHANGE", 2 if can_swap else 1 << 20)  # NFS says EINVAL too
    path = old_archive(2, zipped=False)
    (tmp_path / "source").hardlink_to(draft := path / "model/draft/model.safetensors")
    (path / "notes").symlink_to(tmp_path / "source")
    (path / "empty").mkdir()
    inode = (path / WEIGHTS).stat().st_ino
    upgrade(path)
    assert ((path / WEIGHTS).stat().st_ino, draft.stat().st_nlink) == (inode, 1)
    assert ((path / "notes").is_symlink(), (path / "empty").is_dir(), list(path.parent.iterdir())) == (
        True,
        True,
        [path],
    )
    monkeypatch.setattr(hashlib, "file_digest", None)  # and no load has to hash them
    LLM(path)


@pytest.mark.parametrize("name", ["new.mar", "new"])
@FORMS
def test_output_leaves_the_source_alone(old_archive, tmp_path, zipped, name):
    (path := old_archive(zipped=zipped)).chmod(0o700)
    before, output = contents(path), tmp_path / "other" / name
    assert run_tsllm("upgrade", path, "--output", output).returncode == 0
    assert (contents(path), besides_engine(output)) == (before, besides_engine(path))
    assert (output.is_file(), output.stat().st_mode & 0o077, list(damage_in(output))) == ("." in name, 0, [])
    assert "--force" in run_tsllm("upgrade", path, "--output", output).stderr
    assert run_tsllm("upgrade", path, "--output", output, "--force").returncode == 0
    assert "up to date" in run_tsllm("upgrade", output, "--output", tmp_path / "copy.mar").stdout
    assert contents(tmp_path / "copy.mar") == contents(output)


def test_one_refusal_does_not_stop_the_others(old_archive, tmp_path):
    ordinary = run_archiver(tmp_path, "ordinary", "image_classifier")
    result = run_tsllm("upgrade", ordinary, tmp_path / "absent.mar", path := old_archive())
    assert (result.returncode, engine_state(Archive(path).manifest)) == (1, "current")
    assert ["ordinary TorchServe archive" in result.stderr, "No such file" in result.stderr] == [True, True]
    assert "one archive" in run_tsllm("upgrade", path, path, "--output", tmp_path / "x.mar").stderr
    folder = shutil.copytree(old_archive(1, zipped=False), tmp_path / "folder")
    with pytest.raises(TsllmError, match="inside"):
        upgrade(folder, folder / "new.mar")
