"""GGUF's vocabulary and chat templates, as a Hugging Face tokenizer's files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tsllm.checkpoints.formats.gguf import deepseek_splits
from tsllm.checkpoints.formats.gguf.keys import MetadataKeys
from tsllm.checkpoints.formats.gguf.wordpiece import read_wordpiece
from tsllm.checkpoints.formats.llama2c_tokenizer import merges_by_score
from tsllm.errors import ModelError, shown

# A file only names the pattern that cuts a text into words. These are the patterns of the models' own tokenizers.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_OTHERS = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_TEKKEN = "|".join([*_CASED, r"\p{N}", _OTHERS])
_GPT4O = "|".join([*(f"{word}{_ENDINGS}?" for word in _CASED), r"\p{N}{1,3}", _OTHERS])
_NOT_HAN = (word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in _CASED)
_KIMI = "|".join([r"\p{Han}+", *(f"{word}{_ENDINGS}?" for word in _NOT_HAN), r"\p{N}{1,3}", _OTHERS.replace("/", "")])
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_SPLITS = {
    **dict.fromkeys((*_LIKE_LLAMA3, "dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    "qwen35": (_QWEN35,),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
    **dict.fromkeys(("gpt-4o", "minimax-m2"), (_GPT4O,)),
    "deepseek-llm": deepseek_splits.V2,
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", r"\p{N}"),
    "deepseek-v3": deepseek_splits.V3,
    "kimi-k2": (_KIMI,),
    **dict.fromkeys(("gpt-2", "olmo", "granite-docling", "modern-bert"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
}
_WHOLE_WORDS_FIRST = (*_LIKE_LLAMA3, "smaug-bpe", "glm4", "tekken", "pixtral", "gpt-4o", "kimi-k2")
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_USUAL_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}}  # by the kind of tokenizer, where a file names none
_ENDING_IDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_FIM_IDS = (("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle"))  # the second are the older names
# A file has one id that ends a text, where a model's generation config had several.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<turn|>"),
    *("<eos>", "<|return|>", "<|call|>", "<|observation|>", "<end_of_utterance>", "<|eot|>", "<EOT>", "▁<EOT>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
_MORE_ENDS = {"glm4moe": ("<|user|>",), "gemma4": ("<|tool_response>",)}
_HARMLESS = re.compile(
    r"""
    # These name tokens for masking and for pairs of texts, which a prompt spells itself.
      (sep[ae]rator|cls|mask)_token_id | add_(sep|cls|mask|padding|unknown)_token
    # llama.cpp applies these to other kinds of tokenizer, or not to a reply.
    | pre | scores | add_space_prefix | token_type_count | remove_extra_whitespaces | precompiled_charsmap
    | dna_auto_tags | clean_spaces
    # This goes into the generation config.
    | suppress_tokens
    """,
    re.VERBOSE,
)


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> list[int]:
    """Returns the ids that end a reply."""
    keys, architecture = MetadataKeys(metadata, "tokenizer.ggml."), metadata["general.architecture"]
    if "tokens" not in keys:
        return []
    if keys["model"] == "bert":
        _save(*read_wordpiece(keys), keys, folder)
        return []
    tokens = list(keys["tokens"])
    types = list(keys.get("token_type") or [TokenType.NORMAL] * len(tokens))
    for index, kind in enumerate(types if keys["model"] != "gpt2" else ()):
        if kind == TokenType.USER_DEFINED and not tokens[index].strip(" "):  # Gemma's runs of spaces
            tokens[index], types[index] = "▁" * len(tokens[index]), TokenType.NORMAL
    ids = {token: index for index, token in reversed([*enumerate(tokens)])}
    ends = _ends_by_name(ids, types, architecture)
    for index in ends:  # old files have some as plain text
        types[index] = TokenType.CONTROL if types[index] == TokenType.NORMAL else types[index]
    tokenizer = _byte_level(keys, ids) if keys["model"] == "gpt2" else _sentencepiece(keys, ids, types)
    tokenizer.add_tokens(_added_tokens(tokens, types, is_phi3=architecture == "phi3" and keys["model"] == "llama"))
    if keys.get("pre") == "modern-bert" and "[MASK]" in ids:  # which swallows the space before it
        tokenizer.add_tokens([AddedToken("[MASK]", normalized=False, special=True, lstrip=True)])
    named = _named_ids(keys)
    _add_frame(tokenizer, keys, named)
    config: dict[str, Any] = {name: tokens[named[key]] for key, name in _NAMED.items() if key in named}
    if fim_tokens := _fim_tokens(keys):
        config["fim_tokens"] = fim_tokens
    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": text
        for key, text in metadata.items()
        if f"{key}.".startswith(f"{prefix}.")
    }
    config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()] or None
    ends += [*(named[key] for key in _ENDING_IDS if key in named), *keys.get("eos_token_ids", ())]  # the last: Ollama's
    _save(tokenizer, config, keys, folder)
    return sorted(set(ends))


def _save(tokenizer: Tokenizer, config: Mapping[str, Any], keys: MetadataKeys, folder: Path) -> None:
    keys.check_unread(_HARMLESS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _named_ids(keys: MetadataKeys) -> dict[str, int]:
    """As in llama.cpp, an id beyond the vocabulary counts as none. Old files have -1 for no padding token."""
    stated = {name: keys.get(f"{name}_token_id", -1) for name in (*_NAMED, *_ENDING_IDS)}
    return _USUAL_IDS.get(keys["model"], {}) | {name: i for name, i in stated.items() if 0 <= i < len(keys["tokens"])}


def _fim_tokens(keys: MetadataKeys) -> list[str] | None:
    """llama.cpp's converter gives every Gemma the ids of CodeGemma's, which in the others are unused tokens."""
    tokens = keys["tokens"]
    for ids in [[keys.get(f"{name}_token_id", -1) for name in names] for names in _FIM_IDS]:
        if all(0 <= i < len(tokens) and not tokens[i].startswith("<unused") for i in ids) and len(set(ids)) == len(ids):
            return [tokens[i] for i in ids]
    return None


def _ends_by_name(ids: dict[str, int], types: list[int], architecture: str) -> list[int]:
    names = [*_ENDS, *_MORE_ENDS.get(architecture, ())]
    if "<|return|>" not in ids:  # in gpt-oss it only ends a message within the reply
        names.append("<|end|>")
    if "</s>" in ids and types[ids["</s>"]] == TokenType.CONTROL:  # for Qwen and Gemma it is HTML
        names.append("</s>")
    return [ids[name] for name in names if name in ids]


def _add_frame(tokenizer: Tokenizer, keys: MetadataKeys, named: dict[str, int]) -> None:
    """The tokens that go around every text."""
    usual = keys["model"] != "gpt2" or keys.get("pre") in (*_LIKE_LLAMA3, "tekken", "pixtral")
    # Early files of Gemma 4 wrongly ask for no first token, and llama.cpp overrules them too.
    has_bos = (keys.get("add_bos_token", usual) or keys["model"] == "gemma4") and "bos" in named
    has_eos = bool(keys.get("add_eos_token"))
    if has_eos and "eos" not in named:
        raise keys.refusal("add_eos_token", "but it has no eos_token_id")
    if added := ["bos"] * has_bos + ["eos"] * has_eos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single := ["bos"] * has_bos + ["$A"] + ["eos"] * has_eos,
            [*single, "$B", "eos"] if has_eos and keys.get("pre") == "modern-bert" else None,  # a reranker's pair
            special_tokens=[{"id": k, "ids": [named[k]], "tokens": [keys["tokens"][named[k]]]} for k in added],
        )


def _normalizers(keys: MetadataKeys, *, usually_nfc: bool = False) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] * bool(keys.get("normalizer.nfc", usually_nfc))
    return steps + [normalizers.Lowercase()] * bool(keys.get("normalizer.lowercase"))


def _added_tokens(tokens: list[str], types: list[int], *, is_phi3: bool) -> list[AddedToken]:
    """The file does not say that Phi-3's markers swallow the white space after them."""
    is_special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    keep_spaces = ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(token, normalized=False, special=is_special[kind], rstrip=is_phi3 and token not in keep_spaces)
        for token, kind in zip(tokens, types, strict=False)
        if kind in is_special
    ]


def _merges(keys: MetadataKeys) -> list[tuple[str, str]]:
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in keys["merges"]]


def _byte_level(keys: MetadataKeys, ids: dict[str, int]) -> Tokenizer:
    if (name := keys.get("pre")) not in _SPLITS:
        raise ModelError(f"The GGUF file's pre-tokenizer is {shown(name)}, and tsllm knows {', '.join(_SPLITS)}.")
    tokenizer = Tokenizer(models.BPE(ids, _merges(keys), ignore_merges=name in _WHOLE_WORDS_FIRST))
    keys.require("metaspace.prepend_scheme", "never")
    if steps := _normalizers(keys, usually_nfc=_SPLITS[name][0] in (_QWEN2, _QWEN35) or name == "modern-bert"):
        tokenizer.normalizer = normalizers.Sequence(steps)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: MetadataKeys, ids: dict[str, int], types: list[int]) -> Tokenizer:
    if keys["model"] not in ("llama", "gemma4"):
        raise ModelError(
            f"The GGUF file's tokenizer is of the kind {shown(keys['model'])}, not bert, gpt2, llama or gemma4."
        )
    if "merges" in keys:
        merges = _merges(keys)
    else:
        listed = keys.get("scores") or [0.0] * len(types)
        scores = {token: listed[index] for token, index in ids.items() if types[index] == TokenType.NORMAL}
        merges = merges_by_score(scores)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    # Where a space goes in front: before every run of text between special tokens, before the first, or nowhere.
    keys.require("metaspace.prepend_scheme", "always", "first", "never")
    scheme = keys.get("metaspace.prepend_scheme", "always" if keys["model"] == "llama" else "never")
    if keys["model"] == "llama" and not keys.get("add_space_prefix", True):
        scheme = "never"
    has_space = scheme != "never"
    if scheme == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces = [*[normalizers.Prepend("▁")] * (scheme == "always"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence([*_normalizers(keys), *spaces])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_space])
    return tokenizer
