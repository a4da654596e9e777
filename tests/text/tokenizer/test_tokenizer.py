import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer

from support.models import edit_json, smol_folder
from tsllm.errors import RequestError, SettingsError
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.detokenizer import Detokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "Héllo {{ 1 + 1 }} 👋"}]


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(smol_folder())


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Built as Llama 2's is: a BOS, a space in front, and bytes for what the vocabulary lacks."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁ab"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}, "eos_token": "</s>"}))
    return Tokenizer(folder)


def stream(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@given(st.text("ab é日本👩‍👧\n", min_size=1))
def test_characters_are_never_split(byte_level, sentencepiece, text):
    assert "".join(stream(byte_level, byte_level.encode(text))) == text
    assert "".join(stream(sentencepiece, sentencepiece.encode(text))) == " " + text  # a continuation keeps its space


@given(st.lists(st.integers(0, 400) | st.integers(0, 49151)))
def test_any_tokens_give_what_the_library_decodes(byte_level, ids):
    assert "".join(stream(byte_level, ids)) == byte_level.decode(ids, skip_special_tokens=True)


def test_an_id_that_pads_the_vocabulary_is_no_text(byte_level):
    assert stream(byte_level, [60000]) == ["", ""]


def test_the_bos_is_never_doubled(sentencepiece):
    assert sentencepiece.encode("ab") == sentencepiece.encode("<s>ab") == [0, 262]


def test_prompts_and_chats_equal_transformers(byte_level):
    theirs = AutoTokenizer.from_pretrained(smol_folder())
    text = "In 2024, naïve cafés   sold 1,234 crêpes.\r\n<|im_end|>"
    assert byte_level.encode(text) == theirs.encode(text)
    rendered = ChatTemplate(smol_folder(), byte_level).render(MESSAGES)
    assert rendered == theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)


def test_where_a_chat_template_comes_from(tiny_text, tmp_path):
    folder = shutil.copytree(tiny_text, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    tokenizer = Tokenizer(folder)
    with pytest.raises(RequestError, match="chat_template setting"):
        ChatTemplate(folder, tokenizer).render(MESSAGES)
    (folder / "chat_template.jinja").write_text("{{ eos_token }}")
    assert ChatTemplate(folder, tokenizer).render(MESSAGES) == "<|im_end|>"
    assert ChatTemplate(folder, tokenizer, "{{ messages[0].content }}").render(MESSAGES) == MESSAGES[0]["content"]
    for setting, message in (("missing.jinja", "neither"), ("{% if %}", "line 1")):
        with pytest.raises(SettingsError, match=message):
            ChatTemplate(folder, tokenizer, setting)
