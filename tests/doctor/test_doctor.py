import json
import lzma
import os
import shutil
import socket
import zipfile

import pytest
import yaml

from support.commands import run_tsllm
from support.models import ROOT, edit_json, save_tiny
from support.torchserve import free_port, write_config
from tsllm.archive import checks
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.checks import check_packages
from tsllm.archive.reader import Archive
from tsllm.doctor import properties
from tsllm.doctor.examination import examine_server
from tsllm.settings import Settings
from tsllm.torchserve.config import read_properties


@pytest.fixture
def archive(tiny_text, tmp_path):
    return Build(
        Recipe(str(shutil.copytree(tiny_text, tmp_path / "source")), "m", store=tmp_path, zipped=False)
    ).write()


@pytest.fixture
def doctor(tmp_path):
    """Gives the text of each check that is not ok."""
    write_config(tmp_path / "config.properties")

    def run(*arguments, **environment):
        result = run_tsllm("doctor", "--json", "--port", free_port(), *arguments, cwd=tmp_path, env=environment)
        report = json.loads(result.stdout)
        assert result.returncode == (not report["ok"])
        problems = [finding for finding in report["findings"] if finding["level"] != "ok"]
        assert all(finding["fix"] for finding in problems)
        return {finding["check"]: finding["message"] for finding in problems}

    return run


def test_nothing_is_wrong(doctor, archive, tiny_text, tmp_path):
    mar = Build(Recipe(str(tiny_text), "m", store=tmp_path)).write()
    assert doctor() == doctor(archive) == doctor(mar) == doctor(tiny_text) == {}


def test_an_older_engine_and_an_import_that_has_gone(doctor, tmp_path):
    (path := tmp_path / "old.mar").write_bytes(lzma.decompress((ROOT / "tests/fixtures/format-3.mar.xz").read_bytes()))
    assert "0.1.0, which is older than the installed" in doctor(path)["engine"]
    with zipfile.ZipFile(path, "a") as old:
        old.writestr("tsllm_user_handler.py", "from tsllm.engine.params import SamplingParams")
    assert "imports SamplingParams from tsllm.engine.params" in doctor(path)["handler"]


def test_every_fault_is_found_in_one_run(doctor, archive, tmp_path):
    os.truncate(archive / "model/model.safetensors", 100)
    tokenizer = archive / "model/tokenizer_config.json"
    tokenizer.write_text(tokenizer.read_text().replace("helpful", "hopeful"))
    config = archive / "model-config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"max_modle_len": 5}))
    (tmp_path / "logs/config").mkdir(parents=True)
    (tmp_path / "logs/config/1-startup.cfg").touch()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        found = doctor(
            archive,
            "--port",
            busy.getsockname()[1],
            JAVA_HOME=str(tmp_path),
            OMP_NUM_THREADS="999",
            CUDA_VISIBLE_DEVICES="MIG-1",
        )
    expected = {
        "settings": "Did you mean max_model_len",
        "java": "no bin/java",
        "files": "model.safetensors' has 100 bytes",
    }
    expected |= {
        "tokenizer": "other token ids",
        "gpu": "MIG",
        "threads": "999 threads",
        "ports": "Cannot listen",
        "snapshot": "snapshot",
    }
    assert {check: text for check, text in expected.items() if text in found.get(check, "")} == expected


def test_a_model_folder(doctor, tmp_path):
    save_tiny(folder := tmp_path / "model", shard="5MB", tokenizer=True)
    assert "replicas need" in doctor(folder, "--replicas", "3", "--set", "kv_cache_memory_bytes=20TB")["memory"]
    (shard := max(folder.glob("model-*"))).unlink()
    assert shard.name in doctor(folder)["model"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "hqq"})
    assert "hqq" in doctor(folder)["model"]


def test_packages():
    findings = list(check_packages(["numpy>=1", "numpy>=999", "not-installed-anywhere"]))
    assert [finding.level for finding in findings] == ["error", "error"]
    assert "pip install 'numpy>=999'" in findings[0].fix


def test_memory_counts_every_replica(archive, monkeypatch):
    monkeypatch.setattr(checks, "unreserved_memory", lambda: 10**9)
    size = Archive(archive).manifest.footprint
    assert [next(checks.check_memory(size, Settings(), replicas)).level for replicas in (1, 2)] == ["ok", "error"]


@pytest.mark.parametrize(
    "line",
    [
        "inference_address=http://0.0.0.0:8080",
        "grpc_management_address=0.0.0.0",
        "disable_token_authorization=True",
        "allowed_urls=file://.*|http(s)?://.*",
        "service_envelope=kservev2",
        "default_workers_per_model=4",
        'models={"m": {"1.0": {\\\n  "maxWorkers": 2}}}',
        "max_response_size=1000",
        "install_py_dep_per_model=true",
        "metrics_mode=log",
        'enable_model_api="true"',
    ],
)
def test_a_bad_line_is_named(line, tmp_path):
    kept = [
        each
        for each in (ROOT / "config.properties").read_text().splitlines()
        if each.split("=")[0] != line.split("=")[0]
    ]
    (path := tmp_path / "config.properties").write_text("\n".join([line, *kept]))
    (finding,) = properties.check_file(path)
    assert finding.level != "ok"
    assert ", line 1: " in finding.message


@pytest.mark.parametrize("text", ['\ufeffmax_request_size="9000000" ', "disable_token_authorization=true"])
def test_a_given_file_is_laid_over_ours_unless_it_is_for_stock_torchserve(text, tmp_path, monkeypatch):
    def problems(**options):
        findings = examine_server(path, free_port(), **options)
        return " ".join(finding.message for finding in findings if finding.level != "ok")

    monkeypatch.setenv("TS_CONFIG_FILE", "which serve withholds")
    (path := tmp_path / "mine.properties").write_text(text)
    assert problems(is_stock=False) == ""
    assert all(word in problems(is_stock=True) for word in ("allowed_urls", "metrics_mode", "TS_CONFIG_FILE"))
    path.write_text(f"inference_address=https://127.0.0.1:{free_port()}")
    assert ["must be like" in problems(is_stock=is_stock) for is_stock in (False, True)] == [True, False]
    path.write_text("\nallowed_urls=.*")
    assert "line 2: allowed_urls" in problems(is_stock=False)


def test_settings_are_laid_over_an_archive_as_serve_lays_them(doctor, archive):
    assert "Did you mean max_model_len" in doctor(archive, TSLLM_M__MAX_MODLE_LEN="5")["settings"]


def test_a_value_may_end_in_a_backslash(tmp_path):
    (path := tmp_path / "config.properties").write_text("a=x\\\\\nb=y\\\\\\\n z\n")
    assert read_properties(path) == {"a": "x\\\\", "b": "y\\\\z"}


def test_properties_as_people_save_them(tmp_path):
    (path := tmp_path / "c").write_bytes('\ufeffa\t=\t"8"\r\n# b=1\r\nc : TRUE  \r\nd=x\\\r\n  y\r\n'.encode())
    assert read_properties(path) == {"a": "8", "c": "true", "d": "xy"}
    assert "byte-order mark" in next(properties.check_file(path)).message
