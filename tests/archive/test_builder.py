import json
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

import tsllm
from support.commands import run_tsllm
from support.models import ROOT, edit_json, save_tiny
from tsllm import LLM, SamplingParams
from tsllm.archive import layout
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError

GREEDY = SamplingParams(max_tokens=6, temperature=0)


def test_build_mar_writes_a_standard_archive_with_its_settings(tiny_text, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}!")
    options = ["--name", "m", "--version", "2.1", "--set", "max_num_seqs=3", "--set", "chat_template=t.jinja"]
    subprocess.run([sys.executable, ROOT / "build_mar.py", tiny_text, *options], cwd=tmp_path, check=True)
    with zipfile.ZipFile(path := tmp_path / "model_store" / "m.mar") as archive:
        assert archive.testzip() is None
        model = json.loads(archive.read("MAR-INF/MANIFEST.json"))["model"]
        assert (model["modelName"], model["modelVersion"]) == ("m", "2.1")
        assert {model["handler"], "requirements.txt", "tsllm/native/libtsllm.so", "tsllm/handlers/text.py"} < {
            *archive.namelist()
        }
        assert json.loads(archive.read("tsllm.json"))["format_version"] == 3
        assert yaml.safe_load(archive.read(model["configFile"]))["batchSize"] == 3
        assert archive.read("model/model.safetensors") == (tiny_text / "model.safetensors").read_bytes()
    with LLM(path) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY) == LLM(tiny_text).generate("Hi!", GREEDY)


@pytest.mark.parametrize("zipped", [True, False])
def test_shards(tmp_path, zipped):
    save_tiny(tmp_path / "model", shard="5MB", tokenizer=True)
    target = Build(Recipe(str(tmp_path / "model"), "m", store=tmp_path, zipped=zipped)).write()
    assert LLM(target).generate("Hi", GREEDY) == LLM(tmp_path / "model").generate("Hi", GREEDY)


def test_the_same_inputs_give_the_same_bytes_and_replace_only_by_force(tiny_text, tmp_path):
    command = "build", tiny_text, "--store", tmp_path, "--quantize", "int4"
    assert "mean KL divergence 0." in run_tsllm(*command).stdout
    first = (tmp_path / "tiny.mar").read_bytes()
    assert "--force" in run_tsllm(*command).stderr
    assert run_tsllm(*command, "--force").returncode == 0
    assert (tmp_path / "tiny.mar").read_bytes() == first


@pytest.mark.parametrize("zipped", [True, False])
def test_a_failed_build_leaves_the_old_archive_and_nothing_else(tiny_text, tmp_path, zipped):
    def fail(entry, size):
        if entry.name.endswith(".safetensors"):
            raise KeyboardInterrupt

    job = Build(Recipe(str(tiny_text), "m", store=tmp_path, zipped=zipped))
    job.write()
    target = job.write()
    with pytest.raises(KeyboardInterrupt):
        job.write(fail)
    assert list(tmp_path.iterdir()) == [target]
    assert LLM(target).generate("Hi", GREEDY)[0].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--name", "../up"], "cannot use the name"),
        (["--version", "latest"], "number such as 1.0"),
        (["--set", "max_model_len=2000"], "only 1024 positions"),
        (["--set", "override_generation_config={top_p: 9}"], "top_p"),
        (["--handler", "nothing.py"], "no 'nothing.py'"),
        (["--handler", ROOT / "LICENSE"], "not valid Python"),
        (["--handler", "classifier"], "labels setting"),
    ],
)
def test_mistakes_get_one_line_and_no_file(tiny_text, tmp_path, options, message):
    result = run_tsllm("build", tiny_text, *options, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert message in result.stderr


def test_archives_that_cannot_be_read(tiny_text, tmp_path):
    mar, folder = (Build(Recipe(str(tiny_text), "m", store=tmp_path, zipped=z)).write() for z in (True, False))
    edit_json(folder / "tsllm.json", format_version=99)
    (tmp_path / "cut.mar").write_bytes(mar.read_bytes()[:5000])
    with zipfile.ZipFile(shutil.copy(mar, tmp_path / "escaping.mar"), "a") as archive:
        archive.writestr("model/../../x", "")
    cases = {"m": "format version 99", "cut.mar": "damaged", "escaping.mar": "outside", "none.mar": "No such file"}
    for name, message in cases.items():
        with pytest.raises(ModelError, match=message):
            LLM(tmp_path / name)


def test_an_archives_requirements_are_the_packages():
    declared = (ROOT / "pyproject.toml").read_text()
    assert all(f'"{requirement}"' in declared for requirement in layout.REQUIREMENTS)


def test_the_version_is_the_packages():
    assert run_tsllm("--version").stdout == f"tsllm {tsllm.__version__}\n"
    assert 'input = "tsllm/__init__.py"' in (ROOT / "pyproject.toml").read_text()


def test_the_build_warns_of_a_dialect_that_it_cannot_read(tiny_text, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}")
    result = run_tsllm("build", tiny_text, "--set", "chat_template=t.jinja", cwd=tmp_path)
    assert (result.returncode, "Warning: This model writes tool calls in a dialect" in result.stderr) == (0, True)
