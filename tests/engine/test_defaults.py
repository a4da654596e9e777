"""The override of the generation config."""

import pytest

from tsllm import LLM
from tsllm.errors import SettingsError


def test_an_override_may_be_text(tiny):
    def defaults(**override):
        return LLM(tiny, override_generation_config=override).model.input_processor.defaults

    read = defaults(eos_token_id="7", temperature="0.7", top_k="3")
    assert (read.eos_token_ids, read.sampling) == ({7}, {"temperature": 0.7, "top_k": 3})
    assert defaults(do_sample="no").sampling == {"temperature": 0}
    for wrong in ({"eos_token_id": 9999}, {"eos_token_id": "</s>"}, {"do_sample": "maybe"}, {"top_p": "high"}):
        with pytest.raises(SettingsError, match=f"{min(wrong)} must be"):
            defaults(**wrong)
