"""The runner and the memory, from config.json alone."""

import io
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import BertConfig
from typer.testing import CliRunner

from support.commands import run_tsllm
from support.families import NATIVE, PACKED, SEQUENTIAL, in_ci_unless, save_family
from support.gguf_samples import RECORDED, unpacked
from support.models import ROOT, edit_json
from support.torchserve import free_port
from tsllm.archive import builder
from tsllm.checkpoints.folder import Checkpoint
from tsllm.cli import app
from tsllm.doctor import hollow_gguf, host
from tsllm.doctor.examination import Examination
from tsllm.loading.additions import Additions
from tsllm.loading.backends.opening import open_for_build
from tsllm.loading.forecast import forecast
from tsllm.settings import Settings

PUBLISHED = sorted((ROOT.parent / "shared/data/configs").glob("*.json"))
RUNNERS = dict.fromkeys(NATIVE, "native") | dict.fromkeys(PACKED, "packed") | dict.fromkeys(SEQUENTIAL, "sequential")
FOUR_BITS = {"type": "int", "num_bits": 4}
IN_CI = {"llama", "gemma4 moe", "gpt_oss", "qwen3_next", "gpt2", "phimoe", *SEQUENTIAL}


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """The probe is a process that imports torch."""
    monkeypatch.setattr(host, "probe_gpu", lambda settings: (None, []))


def only_config(source, folder):
    folder.mkdir()
    shutil.copy(source, folder / "config.json")
    return folder


def examined(model, **settings):
    examination, logger = Examination(str(model), lambda: settings, 1), logging.getLogger("tsllm")
    level = logger.level  # which the doctor raises
    findings = {finding.check: finding for finding in examination.findings()}
    logger.setLevel(level)
    return examination.forecast, findings


@pytest.mark.parametrize("family", in_ci_unless(RUNNERS.keys() - IN_CI, RUNNERS))
def test_it_is_what_the_weights_then_show(family, tmp_path):
    save_family(whole := tmp_path / "whole", family).to(torch.bfloat16).save_pretrained(whole)
    known = forecast(Checkpoint(only_config(whole / "config.json", tmp_path / "bare")), Settings())
    assert (known.runner, known.reason is None) == (RUNNERS[family], family in NATIVE)
    for name, quantization in {"bfloat16": None, "int8": "int8", "int4": "int4"}.items():
        backend = open_for_build(Checkpoint(whole), Settings(quantization=quantization))
        assert known.footprints[name] == backend.estimate(Additions())


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "int8"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "int8"),
        ({"quant_method": "mxfp4"}, "int4"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "int8"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": FOUR_BITS}}}, "int4"),
    ],
)  # fmt: skip
def test_a_quantized_checkpoint_counts_as_the_format_that_it_keeps(section, expected, tiny_text, tmp_path):
    edit_json(
        (folder := only_config(tiny_text / "config.json", tmp_path / "m")) / "config.json", quantization_config=section
    )
    assert forecast(Checkpoint(folder), Settings()).format == expected


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_files_are_native(path, tmp_path):
    known = forecast(Checkpoint(only_config(path, tmp_path / "m")), Settings())
    floats, int8, int4 = (size.weight_bytes for size in known.footprints.values())
    assert (known.runner, known.reason) == ("native", None)
    assert 0.12 * floats < int4 < int8 < 0.56 * floats


def test_the_command_on_a_folder_with_only_config_json(tiny_text, tmp_path):
    folder = only_config(tiny_text / "config.json", tmp_path / "m")
    report = json.loads(run_tsllm("doctor", folder, "--json", "--port", free_port(), cwd=tmp_path).stdout)
    assert (report["runner"], report["runner_reason"], len(report["memory"])) == ("native", None, 3)
    assert report["memory"]["int4"]["weight_bytes"] < report["memory"]["int8"]["weight_bytes"]
    levels = {finding["check"]: finding["level"] for finding in report["findings"]}
    assert (levels["runner"], levels["model"], levels["memory"]) == ("ok", "warning", "ok")


def test_a_slower_runner_is_a_warning_with_its_reason(tiny_text, tmp_path):
    folder = only_config(tiny_text / "config.json", tmp_path / "m")
    assert examined(folder, runner="sequential")[1]["runner"].level == "ok"
    edit_json(folder / "config.json", hidden_act="relu")
    known, findings = examined(folder)
    assert (known.runner, findings["runner"].level) == ("packed", "warning")
    assert "its activation is 'relu'" in findings["runner"].message
    edit_json(folder / "config.json", model_type="novel")
    known, findings = examined(folder)
    assert (known, findings["model"].level) == (None, "error")


def test_an_embedder_needs_no_more_than_its_config_json_either(tmp_path):
    (tmp_path / "config.json").write_text(BertConfig(num_hidden_layers=2).to_json_string())
    known = forecast(Checkpoint(tmp_path), Settings())
    assert (known.task, known.runner) == ("embed", "native")
    assert forecast(Checkpoint(tmp_path), Settings(runner="packed")).runner == "padded"


def test_a_gguf_file_and_an_archive(tiny_text, tmp_path):
    archive = builder.Build(builder.Recipe(str(tiny_text), "m", store=tmp_path, zipped=False)).write()
    for model in (unpacked(RECORDED, tmp_path)("llama"), archive):
        known, findings = examined(model)
        assert (known.runner, findings["runner"].level) == ("native", "ok")


@pytest.mark.parametrize("name", ["llama llama3", "qwen3_5_text"])
def test_of_a_gguf_file_on_the_hub_only_the_header_is_downloaded(name, tmp_path, monkeypatch):
    path, fetched = unpacked(RECORDED, tmp_path)(name), []

    class Counted(io.BytesIO):
        def read(self, size):
            fetched.append(size)
            return super().read(size)

    files = SimpleNamespace(size=lambda _: path.stat().st_size, open=lambda *_, **__: Counted(path.read_bytes()))
    monkeypatch.setattr(hollow_gguf, "_FIRST_BYTES", 100)
    monkeypatch.setattr("huggingface_hub.HfFileSystem", lambda: files)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["in/m-F16.gguf"])
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    known, findings = examined("owner/name:F16")
    assert (known, findings["model"].level) == (examined(path)[0], "ok")
    assert sum(fetched) < path.stat().st_size / 10


def test_a_build_says_it_before_the_weights_are_downloaded(tiny_text, tmp_path, monkeypatch):
    def download(hub_id, revision, allow_patterns):
        if "model.safetensors" in allow_patterns:
            raise ConnectionError("the weights were asked for")
        return str(
            shutil.copytree(tiny_text, tmp_path / "m", ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    known, findings = examined("owner/name")
    assert (known.runner, findings["model"].level) == ("native", "warning")
    result = CliRunner().invoke(app, ["build", "owner/name", "--store", str(tmp_path)])
    assert "the weights were asked for" in str(result.exception)
    assert result.stdout.splitlines() == [finding.message for finding in known.findings()]
