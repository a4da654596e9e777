"""GGUF's vocabulary and chat templates, as a Hugging Face tokenizer's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tsllm.checkpoints.llama2c_tokenizer import merges_by_score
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
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_SPLITS = {
    **dict.fromkeys((*_LIKE_LLAMA3, "dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    "qwen35": (_QWEN35,),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
    "gpt-4o": (_GPT4O,),
    **dict.fromkeys(("gpt-2", "olmo", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
}
_WHOLE_WORDS_FIRST = (*_LIKE_LLAMA3, "smaug-bpe", "glm4", "tekken", "pixtral", "gpt-4o")
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A file has one id that ends a text, where a model's generation config had several.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<turn|>"),
    *("<eos>", "<|return|>", "<|call|>", "<|observation|>"),
)
_MORE_ENDS = {"phi3": ("<|end|>",), "glm4moe": ("<|user|>",), "gemma4": ("<|tool_response>",)}


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> list[int]:
    """Returns the ids that end a reply."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if "tokens" not in keys:
        return []
    tokens, types = list(keys["tokens"]), keys.get("token_type") or []
    for index, kind in enumerate(types if keys["model"] != "gpt2" else ()):
        if kind == TokenType.USER_DEFINED and not tokens[index].strip(" "):  # Gemma's runs of spaces
            tokens[index], types[index] = "▁" * len(tokens[index]), TokenType.NORMAL
    ids = {token: index for index, token in reversed([*enumerate(tokens)])}
    tokenizer = _byte_level(keys, ids) if keys["model"] == "gpt2" else _sentencepiece(keys, ids, types)
    is_phi3 = metadata["general.architecture"] == "phi3" and keys["model"] == "llama"
    tokenizer.add_tokens(_added_tokens(tokens, types, is_phi3=is_phi3))
    config: dict[str, Any] = {
        name: tokens[keys[f"{k}_token_id"]] for k, name in _NAMED.items() if f"{k}_token_id" in keys
    }
    usual = keys["model"] != "gpt2" or keys.get("pre") in (*_LIKE_LLAMA3, "tekken", "pixtral")
    if keys.get("add_bos_token", usual) and (bos := config.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, ids[bos])])
    prefix = "tokenizer.chat_template"
    templates = {
        key[len(prefix) + 1 :] or "default": text for key, text in keys.items() if f"{key}.".startswith(f"{prefix}.")
    }
    config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()] or None
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ends = (*_ENDS, *_MORE_ENDS.get(metadata["general.architecture"], ()))
    stated = [keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys]
    return sorted({*stated, *(ids[token] for token in ends if token in ids)})


def _added_tokens(tokens: list[str], types: list[int], *, is_phi3: bool) -> list[AddedToken]:
    """The file does not say that Phi-3's markers swallow the white space after them."""
    is_special = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
    keep_spaces = ("<unk>", "<s>", "<|endoftext|>")
    return [
        AddedToken(token, normalized=False, special=is_special[kind], rstrip=is_phi3 and token not in keep_spaces)
        for token, kind in zip(tokens, types, strict=False)
        if kind in is_special
    ]


def _merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in keys["merges"]]


def _byte_level(keys: Mapping[str, Any], ids: dict[str, int]) -> Tokenizer:
    if (name := keys.get("pre")) not in _SPLITS:
        raise ModelError(f"The GGUF file's pre-tokenizer is {shown(name)}, and tsllm knows {', '.join(_SPLITS)}.")
    tokenizer = Tokenizer(models.BPE(ids, _merges(keys), ignore_merges=name in _WHOLE_WORDS_FIRST))
    if _SPLITS[name][0] in (_QWEN2, _QWEN35):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(keys: Mapping[str, Any], ids: dict[str, int], types: list[int]) -> Tokenizer:
    if keys["model"] not in ("llama", "gemma4"):
        raise ModelError(f"The GGUF file's tokenizer is of the kind {shown(keys['model'])}, not gpt2, llama or gemma4.")
    if "merges" in keys:
        merges = _merges(keys)
    else:
        scores = {token: keys["scores"][index] for token, index in ids.items() if types[index] == TokenType.NORMAL}
        merges = merges_by_score(scores)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    has_space = keys.get("add_space_prefix", keys["model"] == "llama")
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * has_space, normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * has_space])
    return tokenizer
