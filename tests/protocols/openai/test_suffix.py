"""Filling in the middle, for a completion with a suffix."""

import json
import re
import shutil

import pytest
import tokenizers
from transformers import CodeLlamaTokenizer

from support.dialects import save_with_template
from tsllm import LLM, SamplingParams
from tsllm.checkpoints.formats.gguf.vocabulary import write_tokenizer
from tsllm.errors import RequestError, SettingsError
from tsllm.text.templates.fim import FimFormat
from tsllm.text.tokenizer.tokenizer import Tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
ASKED = {"prompt": "def f(", "suffix": "):\n"}
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b", "▁▁"]
MERGES = [("▁", "a"), ("▁", "b"), ("▁", "▁")]


def with_tokens(folder, weights, tokens):
    """As in Qwen's tokenizer, they are added and not special."""
    save_with_template(folder, weights, "{{ messages[0].content }}<|im_end|>")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(tokens)
    backend.save(str(folder / "tokenizer.json"))
    return folder


def from_gguf(folder, tokens, **keys):
    """A SentencePiece tokenizer, which has these as ordinary pieces."""
    keys |= {"model": "llama", "tokens": PIECES + tokens, "merges": [" ".join(pair) for pair in MERGES]}
    keys["token_type"] = [2, 3, 3] + [6] * 256 + [1] * (len(keys["tokens"]) - 259)
    write_tokenizer(
        {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"general.architecture": "llama"}, folder
    )
    return Tokenizer(folder)


def spelled(tokenizer, prefix, suffix):
    fim = FimFormat.find(tokenizer)
    return fim and "".join(map(tokenizer.backend.id_to_token, fim.prompt(prefix, fim.encode(suffix))))


@pytest.fixture(scope="module")
def folder(byte_weights, tmp_path_factory):
    return with_tokens(tmp_path_factory.mktemp("coder"), byte_weights, QWEN)


@pytest.fixture(scope="module")
def coder(folder, make_api):
    return make_api(LLM(folder, max_num_seqs=8))


@pytest.mark.parametrize(
    ("expected", "end"),
    [
        ("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", "<|file_separator|>"),
        ("<fim_prefix>a<fim_suffix>b<fim_middle>", "<file_sep>"),
        ("<fim-prefix>a<fim-suffix>b<fim-middle>", "<|endoftext|>"),
        ("<｜fim▁begin｜>a<｜fim▁hole｜>b<｜fim▁end｜>", "<｜end▁of▁sentence｜>"),
        ("<|code_prefix|>a<|code_suffix|>b<|code_middle|>", "<|endoftext|>"),
        ("[SUFFIX]b[PREFIX]a", "[MIDDLE]"),
        ("<[fim-suffix]>b<[fim-prefix]>a<[fim-middle]>", "<[fim-suffix]>"),
    ],
)
def test_each_family_has_its_order_and_its_ends(expected, end, byte_weights, tmp_path):
    markers = re.findall(r"<.*?>|\[.*?\]", expected)
    tokenizer = Tokenizer(with_tokens(tmp_path, byte_weights, [*markers, end]))
    assert spelled(tokenizer, "a", "b") == expected
    fim = FimFormat.find(tokenizer)
    assert {tokenizer.added_ids[token] for token in (*markers, end)} <= fim.end_ids
    text = f" {expected}{end}</s> "
    assert list(map(tokenizer.token_bytes, fim.encode(text))) == [bytes([byte]) for byte in text.encode()]


@pytest.mark.parametrize(("prefix", "suffix"), [("a b", "a b"), ("a\n  ", "\n  b"), ("  a", " b")])
def test_code_llama_s_spaces(prefix, suffix, tmp_path):
    """Meta's code gives the prefix SentencePiece's first space, and not the suffix."""
    markers = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    vocabulary = {piece: index for index, piece in enumerate(PIECES + markers)}
    CodeLlamaTokenizer(vocabulary, MERGES).save_pretrained(tmp_path / "hub")
    bare = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES, byte_fallback=True))
    before, after = (bare.encode(text.replace(" ", "▁")).ids for text in (f" {prefix}", suffix))
    first, second, third, end = map(vocabulary.get, markers)
    for tokenizer in (Tokenizer(tmp_path / "hub"), from_gguf(tmp_path, markers)):
        fim = FimFormat.find(tokenizer)
        assert fim.prompt(prefix, fim.encode(suffix)) == [1, first, *before, second, *after, third]
        assert fim.prompt("", [], add_special_tokens=False) == [first, second, third]
        assert end in fim.end_ids
        assert fim.end_ids.isdisjoint(fim.encode("a <EOT> <MID>▁<PRE></s>"))


@pytest.mark.parametrize(
    ("tokens", "names", "expected"),
    [
        (["<P>", "<S>", "<M>"], ("fim_pre", "fim_suf", "fim_mid"), "<s><P>a<S>b<M>"),
        (["<P>", "<S>", "<M>"], ("prefix", "suffix", "middle"), "<s><P>a<S>b<M>"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], ("fim_pre", "fim_suf", "fim_mid"), "<s>[SUFFIX]b[PREFIX]▁a"),
        (["<P>", "<S>", "<M>"], ("fim_pre", "fim_suf"), None),
        (["<unused60>", "<unused62>", "<unused61>"], ("prefix", "suffix", "middle"), None),
    ],
)
def test_a_gguf_file_s_keys_name_its_tokens(tokens, names, expected, tmp_path):
    keys = {f"{name}_token_id": index for index, name in enumerate(names, len(PIECES))}
    assert spelled(from_gguf(tmp_path, tokens, **keys), "a", "b") == expected


def test_a_template_replaces_the_family_s_order(folder, make_api, say):
    template = "#<|fim_suffix|>{suffix}<|fim_prefix|>{prefix}<|fim_middle|>"
    api = make_api(LLM(folder, fim_template=template, max_num_seqs=2))
    say(api, "#<|fim_prefix|>more")
    (choice,) = api.complete(prompt="{suffix}", suffix="b", return_token_ids=True)["choices"]
    assert choice["prompt_token_ids"] == api.llm.encode(template.format(prefix="{suffix}", suffix="b"))
    assert choice["text"] == "#"
    with pytest.raises(SettingsError, match="once each"):
        LLM(folder, fim_template="<|fim_prefix|>{prefix}")


def test_a_completion_fills_the_gap_as_its_raw_prompt_would(coder):
    options = {"seed": 1, "n": 2, "ignore_eos": True, "return_token_ids": True, "prompt_logprobs": 0}
    raw = [f"<|fim_prefix|>{prefix}<|fim_suffix|>):\n<|fim_middle|>" for prefix in ("def f(", "")]
    choices = coder.complete(prompt=["def f(", ""], suffix="):\n", **options)["choices"]
    assert choices == coder.complete(prompt=raw, suffix="", **options)["choices"]
    params = SamplingParams(seed=1, max_tokens=16, ignore_eos=True)
    outputs = coder.llm.generate(["def f(", raw[1]], params, suffix=["):\n", None])
    assert [output.token_ids for output in outputs] == [choice["token_ids"] for choice in choices[::2]]
    assert "".join(coder.llm.stream("def f(", params, suffix="):\n")) == choices[0]["text"]


def test_the_end_of_the_file_ends_the_middle(coder, say):
    say(coder, "x<|file_sep|>more")
    (choice,) = coder.complete(**ASKED)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("x", "stop")
    assert "".join(chunk["choices"][0]["text"] for chunk in coder.complete(**ASKED, stream=True)) == "x"
    assert coder.post(instances=[ASKED]) == {"predictions": ["x"]}
    for body in ({"prompt": "a"}, ASKED | {"ignore_eos": True}):
        assert coder.complete(**body)["choices"][0]["text"] == "x<|file_sep|>more"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, ""),
        ({"min_tokens": 2}, "77"),
        ({"guided_regex": "[^x]{3,}"}, "777"),
        ({"guided_regex": "7+", "min_tokens": 4}, "7777"),
    ],
)
def test_min_tokens_and_grammars_decide_when_the_middle_may_end(coder, options, text):
    (end,), (digit,) = coder.llm.encode("<|fim_pad|>"), coder.llm.encode("7")
    (choice,) = coder.complete(**ASKED | options, logit_bias={end: 100, digit: 50}, temperature=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_speculation_keeps_to_bans_and_ends(folder, make_api):
    replies = []
    for speculation in ("none", "ngram"):
        api = make_api(LLM(folder, speculation=speculation, max_num_seqs=2))
        (end,), letters = api.llm.encode("<|fim_pad|>"), api.llm.encode("abc")
        body = {"prompt": "abcabcabc", "suffix": "abcabc", "seed": 0, "max_tokens": 99, "min_tokens": 60}
        body |= {"allowed_token_ids": [*letters, end], "bad_words": ["\nabc", "cc"], "logit_bias": {end: 100}}
        replies += api.complete(**body, temperature=9, frequency_penalty=0.1, return_token_ids=True)["choices"]
    assert replies[0] == replies[1]
    assert re.fullmatch("[abc]{60}", text := replies[0]["text"]) and "abc" not in text and "cc" not in text


def test_tokens_that_only_the_tokenizer_has_harm_no_request(folder, tmp_path, make_api):
    backend = tokenizers.Tokenizer.from_file(str(shutil.copytree(folder, tmp_path / "m") / "tokenizer.json"))
    backend.add_tokens([*(f"<|{number}|>" for number in range(300)), "<|repo_name|>"])
    backend.save(str(tmp_path / "m" / "tokenizer.json"))
    assert backend.token_to_id("<|repo_name|>") > json.loads((folder / "config.json").read_text())["vocab_size"]
    reply = make_api(LLM(tmp_path / "m")).complete(**ASKED, bad_words=["<|repo_name|>"], min_tokens=2, max_tokens=2)
    assert reply["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"echo": True}, "echo cannot be used with suffix"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens cannot be used with suffix"),
        ({"prompt": ["a", [5]]}, r"prompt\[1\]: With suffix, a prompt must be a text"),
        ({"suffix": "a" * 9000}, "This model's maximum context length"),
        ({"suffix": "a" * 2_000_000}, "This model's maximum context length"),
        ({"suffix": ["a"]}, "suffix: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_filled_is_refused(coder, options, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        coder.complete(**ASKED | options)


def test_a_suffix_needs_the_tokens_and_a_prompt(coder, tiny_api):
    for call, message in (
        (lambda: tiny_api.complete(**ASKED), "suffix needs a model with fill-in-the-middle tokens"),
        (lambda: coder.chat(suffix="a"), "'suffix' is not supported"),
        (lambda: coder.llm.stream([{"role": "user", "content": "a"}], suffix="b"), "not with a conversation"),
        (lambda: coder.llm.generate("a", suffix="a\uda00"), "half of a surrogate pair at character 1"),
        (lambda: coder.llm.generate(["a", "b"], suffix=["c"]), "2 prompts but 1 suffixes"),
    ):
        with pytest.raises(RequestError, match=message):
            call()
