"""Names that Java reads otherwise than Python does. test_serve.py runs a server among them."""

import subprocess

import pytest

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
