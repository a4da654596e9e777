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

from support.models import edit_json, save_tiny, smol_folder
from support.replies import answer, events, script
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import PROSE
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.text.tokenizer.detokenizer import Detokenizer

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
        chat = llm.encode_chat(messages)
        if any(token in prompt for token in theirs.added_tokens_encoder):
            plain = llm.encode_chat([{"role": "user", "content": "a"}])
            assert [i for i in chat if i in theirs.added_tokens_decoder] == [
                i for i in plain if i in theirs.added_tokens_decoder
            ]
            assert prompt in theirs.decode(chat)
        else:
            assert chat == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
        pieces = Detokenizer(llm.model.input_processor.tokenizer)
        before, whole = (theirs.decode(each, skip_special_tokens=True) for each in (ids, ids + written))
        assert before + "".join([*map(pieces.push, written), pieces.flush()]) == whole
        pieces.start_text()
        assert "".join([*map(pieces.push, written), pieces.flush()]) == theirs.decode(written, skip_special_tokens=True)


def test_a_byte_order_mark_does_not_change_the_ids(tmp_path):
    save_tiny(tmp_path, vocab_size=512)
    older_tokenizer_json(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("a</s>b")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("a</s>b").ids != expected
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").encode("utf-8-sig"))
    assert LLM(tmp_path).encode("a</s>b", add_special_tokens=True) == expected


def test_a_config_that_transformers_refuses_does_not_change_the_ids(tmp_path):
    save_tiny(tmp_path, vocab_size=512)
    older_tokenizer_json(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("a</s>b")
    edit_json(tmp_path / "config.json", attention_dropout="none")
    with pytest.raises(Exception, match="attention_dropout"):
        AutoTokenizer.from_pretrained(tmp_path)
    assert load_tokenizer(Checkpoint(tmp_path)).encode("a</s>b") == expected


def test_an_unreadable_tokenizer_is_refused_before_the_weights_are_looked_for(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_text("nonsense")
    with pytest.raises(ModelError, match=r"tokenizer .* cannot be read"):
        Build(Recipe(str(tmp_path), "m"))


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}, "remote-code"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "TokenizersBackend"),
    ],
)
def test_a_tokenizer_json_is_not_used_in_place_of_what_transformers_cannot_load(tmp_path, config, remedy):
    older_tokenizer_json(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "own"}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=f"tokenizer .* cannot be read.*{remedy}"):
        load_tokenizer(Checkpoint(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    as_it_is = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(Checkpoint(tmp_path)).encode("a</s>b") == as_it_is.encode("a</s>b").ids


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("spaced"), vocab_size=512, num_hidden_layers=1)
    only_tokenizer_model(folder)
    return LLM(folder)


def test_a_sentencepiece_reply_has_no_first_space_and_a_continuation_has(spaced, monkeypatch):
    service = TextService(Served(spaced.model, spaced.settings, "llm", "1.0", Hooks()))
    asked = [{"role": "user", "content": "Hi"}]
    begun = [*asked, {"role": "assistant", "content": "It is"}]

    def post(route, read=json.loads, **body):
        return read(answer(spaced, service, body, route))

    def chat(messages=asked, **body):
        return post("v1/chat/completions", messages=messages, **body)["choices"][0]

    script(monkeypatch, spaced, spaced.encode("the end of the day"))
    choice = chat(logprobs=True, top_logprobs=2)
    assert choice["message"]["content"] == "the end of the day"
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"][:-1]) == "the end of the day"
    assert chat(stop=" the")["message"]["content"] == "the end of"
    chunks = post("v1/chat/completions", events, messages=asked, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "the end of the day"
    assert post("v1/responses", input="Hi")["output"][0]["content"][0]["text"] == "the end of the day"
    assert post("v1/messages", messages=asked, max_tokens=30)["content"][0]["text"] == "the end of the day"
    assert post("", instances=[{"messages": asked}])["predictions"] == ["the end of the day"]
    assert spaced.chat(asked)[0].text == "".join(spaced.stream(asked)) == "the end of the day"

    rest = " the end of the day"
    assert post("v1/completions", prompt="It is", max_tokens=30)["choices"][0]["text"] == rest
    assert chat(begun, continue_final_message=True)["message"]["content"] == rest
    assert post("v1/messages", messages=begun, max_tokens=30)["content"][0]["text"] == rest
    assert spaced.generate("It is")[0].text == spaced.chat(begun, continue_final_message=True)[0].text == rest
    assert chat(guided_choice=[rest])["message"]["content"] == rest
