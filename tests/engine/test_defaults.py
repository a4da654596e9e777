"""The generation config, and its override."""

import shutil

import pytest

from support.models import edit_json
from tsllm import LLM, SamplingParams
from tsllm.errors import SettingsError

GREEDY = SamplingParams(max_tokens=8, temperature=0)


def test_suppressed_tokens_never_come_and_other_keys_are_named(tiny, tmp_path):
    usual = LLM(tiny).generate([5], GREEDY)[0].token_ids
    shutil.copytree(tiny, tmp_path / "m")
    edit_json(tmp_path / "m/generation_config.json", suppress_tokens=usual, no_repeat_ngram_size=3, num_beams=1)
    llm = LLM(tmp_path / "m")
    assert not set(llm.generate([5], GREEDY)[0].token_ids) & set(usual)
    (finding,) = llm.model.input_processor.defaults.findings()
    assert "sets no_repeat_ngram_size, which" in finding.message


def test_an_override_may_be_text(tiny):
    def defaults(**override):
        return LLM(tiny, override_generation_config=override).model.input_processor.defaults

    read = defaults(eos_token_id="7", temperature="0.7", top_k="3")
    assert (read.eos_token_ids, read.sampling) == ({7}, {"temperature": 0.7, "top_k": 3})
    assert defaults(do_sample="no").sampling == {"temperature": 0}
    for wrong in ({"eos_token_id": 9999}, {"eos_token_id": "</s>"}, {"do_sample": "maybe"}, {"top_p": "high"}):
        with pytest.raises(SettingsError, match=f"{min(wrong)} must be"):
            defaults(**wrong)
