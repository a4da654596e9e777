"""An archive's tokenizer against AutoTokenizer, for each way in which a model's files hold one."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from support.models import save_tiny, smol_folder
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError
from tsllm.quality import PROSE
from tsllm.text.detokenizer import Detokenizer

TEMPLATE = "{% for m in messages %}<s>[INST]{{ m.content }} [/INST]</s>{% endfor %}"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True, "chat_template": TEMPLATE}
SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PIECES = [*"ab é日👩\n\t1.", "  ", " the", "The", "<s>", "</s>", "<|im_end|>"]
texts = st.lists(st.sampled_from(PIECES), min_size=1).map("".join)


def only_tokenizer_model(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.read_text("utf-8").splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(LLAMA))


def older_tokenizer_json(folder):
    """It puts a space after every special token, which `legacy: false` says not to."""
    only_tokenizer_model(folder)
    backend, steps = AutoTokenizer.from_pretrained(folder).backend_tokenizer, tokenizers.normalizers
    backend.normalizer, backend.pre_tokenizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")]), None
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()


def only_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"  "]
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    names = ["<unk>", "<s>", "</s>", "[INST]"]
    special = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    config = {"pattern": SPLIT, "default_vocab_size": len(pieces) + 4, "default_num_special_tokens": 4, "version": "v7"}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def byte_level(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol_folder() / name, folder / name)


@pytest.fixture(scope="module", params=[only_tokenizer_model, older_tokenizer_json, only_tekken, byte_level])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tiny(folder, "mistral" if request.param is only_tekken else "llama", vocab_size=49152, num_hidden_layers=1)
    request.param(folder)
    archive = Build(Recipe(str(folder), "m", store=folder / "store", zipped=False)).write()
    return AutoTokenizer.from_pretrained(folder), [LLM(archive), LLM(folder)]


@settings(max_examples=60)
@given(texts, texts)
def test_prompts_chats_and_streamed_text_are_those_of_transformers(pair, prompt, reply):
    theirs, ours = pair
    messages = [{"role": "user", "content": prompt}]
    ids = theirs.encode("a" + prompt)
    written = theirs.encode(reply, add_special_tokens=False)
    for llm in ours:
        assert llm.encode("a" + prompt, add_special_tokens=True) == ids
        assert llm.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
        pieces = Detokenizer(llm.model.input_processor.tokenizer)
        before, whole = (theirs.decode(each, skip_special_tokens=True) for each in (ids, ids + written))
        assert before + "".join([*map(pieces.push, written), pieces.flush()]) == whole


def test_a_byte_order_mark_does_not_change_the_ids(tmp_path):
    save_tiny(tmp_path, vocab_size=512)
    older_tokenizer_json(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("a</s>b")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a</s>b").ids != expected
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").encode("utf-8-sig"))
    assert LLM(tmp_path).encode("a</s>b", add_special_tokens=True) == expected


def test_an_unreadable_tokenizer_is_refused_before_the_weights_are_looked_for(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_text("nonsense")
    with pytest.raises(ModelError, match=r"tokenizer .* cannot be read"):
        Build(Recipe(str(tmp_path), "m"))
