from dataclasses import fields

import pytest

from support.models import ROOT
from tsllm.cli.options import read_settings
from tsllm.errors import SettingsError
from tsllm.settings import Settings

TEXT = "max_num_seqs: 4\nquantization: int8\nenable_prefix_caching: false\nlabels: [yes, no]\n"
CLEAN = Settings(max_num_seqs=4, quantization="int8", enable_prefix_caching=False, labels=["yes", "no"])


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace(": ", ":\t").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("4", '"4"').replace("int8", "INT8").replace("false", "Off").encode(),
    ],
)
def test_files_as_people_save_them(data, tmp_path):
    (tmp_path / "s.yaml").write_bytes(data)
    assert read_settings(tmp_path / "s.yaml", None, None) == CLEAN


def test_a_template_is_read_as_it_was_written(tmp_path):
    (tmp_path / "s.yaml").write_text('prompt_template: "Label it.\nText:\t{content}"\n')
    assert read_settings(tmp_path / "s.yaml", None, None).prompt_template == "Label it. Text:\t{content}"


def test_assignments_are_typed_and_win(tmp_path):
    (tmp_path / "s.yaml").write_text(TEXT)
    assigned = [
        "max_num_seqs=9",
        "kv_cache_memory_bytes=1.5GiB",
        "labels=a, b",
        "override_generation_config={top_k: 2}",
    ]
    settings = read_settings(tmp_path / "s.yaml", assigned, None)
    assert (settings.max_num_seqs, settings.kv_cache_memory_bytes, settings.labels) == (9, 3 << 29, ["a", "b"])
    assert Settings.parse(settings.changed()) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nmax_num_seq: 4", "line 2: .* Did you mean max_num_seqs"),
        ("max_num_seqs: 0", "from 1 to 4096, not 0"),
        ("max_num_seqs: true", "whole number"),
        ("quantization: int3", "one of int8, int4"),
        ("max_num_seqs: 4\nmax_num_seqs: 5", "line 2: max_num_seqs is set twice"),
        ("a: 1\n\tb: 2", "line 2: .* tab"),
        ("```yaml", "line 1: .* The line is '```yaml'"),
        ("max_num_seqs=4", "key: value"),
        (TEXT.replace(": ", ":\xa0"), "Line 1 has a no-break space"),
        ("max_num_seqs: 4\nquantization:\xa0int8\n", "Line 2 has a no-break space"),
        ("handler: {style:\xa0plain}", "line 1: .* one key.* no-break space"),
        ("# caf\xe9 \xe9\xe9\xe9\n\x01", "line 2, has a control character"),
        pytest.param("a: " + "[" * 500_000, "not YAML|line 1", id="deep"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_settings(tmp_path / "s.yaml", None, None)


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [setting.name for setting in fields(Settings) if f"`{setting.name}`" not in page] == []
