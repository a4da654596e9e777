"""Names that Java reads otherwise than Python does. test_serve.py runs a server among them."""

import shutil
import subprocess

import pytest

from tsllm.archive.builder import Build, Recipe
from tsllm.archive.verify import damage_in
from tsllm.cli.options import split_paths
from tsllm.errors import TsllmError
from tsllm.torchserve import locales
from tsllm.torchserve.config import ServerConfig
from tsllm.torchserve.java import java_command

NAME = "Zoë 模型 😀 a\\u"


@pytest.fixture
def language(monkeypatch):
    def choose(**variables):
        for name, value in ({"LC_ALL": "", "LC_CTYPE": "", "LC_TIME": "", "LANG": ""} | variables).items():
            monkeypatch.setenv(name, value)
        locales.encoding_of.cache_clear()

    yield choose
    locales.encoding_of.cache_clear()


@pytest.mark.parametrize(
    "variables",
    [{"LANG": "zz_ZZ.UTF-8"}, {"LC_ALL": "C"}, {"LANG": "C.UTF-8", "LC_TIME": "zz_ZZ"}, {"LANG": "C.UTF-8"}],
)
def test_the_jvm_gets_utf8_and_a_locale_that_works_is_kept(variables, language, monkeypatch):
    language(**variables)
    changes = locales.locale_for([NAME])
    assert (not changes) == (variables == {"LANG": "C.UTF-8"})
    language(**variables | changes)
    told = subprocess.run([java_command(), "-XshowSettings:properties", "-version"], capture_output=True, check=True)
    assert b"sun.jnu.encoding = UTF-8" in told.stderr


def test_a_build_among_long_and_awkward_names(tiny_text, tmp_path, monkeypatch):
    source = shutil.copytree(tiny_text, tmp_path / f"{NAME} [1]")
    monkeypatch.chdir(source)
    for name in (extras := [letter * 200 for letter in "ab"]):
        (source / name).touch()
    output, extra_files = tmp_path / NAME / ("模" * 85), split_paths([",".join(extras)])
    job = Build(Recipe(str(source), "m", zipped=False, output=output, extra_files=extra_files))
    assert job.write() == job.write() == output
    assert list(damage_in(output)) == []


def test_a_name_that_is_no_text_is_refused(language):
    language(LANG="C.UTF-8")
    with pytest.raises(TsllmError, match=r"Java cannot open /Zo\\xeb"):
        locales.locale_for(["/Zo\udceb"])


def test_a_path_in_the_config_is_written_with_javas_escapes(tmp_path, monkeypatch):
    (tmp_path / NAME).mkdir()
    monkeypatch.chdir(tmp_path / NAME)
    (path := tmp_path / "given").write_text("metrics_config=m\\u00e9 é.yaml\n", encoding="utf-8")
    ServerConfig.load(path).write(path)
    assert r"/Zo\u00eb \u6a21\u578b \ud83d\ude00 a\\u/m\u00e9 \u00e9.yaml" in path.read_text(encoding="ascii")
