"""What benchmarks/host.py serves: a vocabulary of today's size, JSON schemas, and replies that follow them."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

from random_model import random_checkpoint
from tokenizers import Tokenizer

import tsllm.bench
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub.sources import find_checkpoint

Json = dict[str, Any]

_WORDS = (Path(tsllm.bench.__file__).parent / "prose.txt").read_text().split()
_TEXT, _COUNT, _PRICE = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "number"}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _one_of(*names: str) -> Json:
    return {"type": "string", "enum": list(names)}


# Of the kinds that users send: reasoning in steps, extraction, classification, and a list of tool calls.
SCHEMAS = (
    _object(steps=_list(_object(explanation=_TEXT, output=_TEXT)), final_answer=_TEXT),
    _object(
        vendor=_object(name=_TEXT, address=_TEXT),
        date={"type": "string", "format": "date"},
        currency=_one_of("USD", "EUR", "GBP", "JPY"),
        lines=_list(_object(description=_TEXT, quantity=_COUNT, unit_price=_PRICE)),
        total=_PRICE,
    ),
    _object(
        findings=_list(
            _object(
                quote=_TEXT,
                category=_one_of("billing", "shipping", "quality", "other"),
                is_urgent={"type": "boolean"},
                confidence=_PRICE,
            )
        ),
        summary=_TEXT,
    ),
    _object(
        calls=_list(
            {
                "anyOf": [
                    _object(name=_one_of("search"), arguments=_object(query=_TEXT, limit=_COUNT)),
                    _object(name=_one_of("send_email"), arguments=_object(subject=_TEXT, body=_TEXT)),
                ]
            }
        )
    ),
)


def prose(chance: random.Random, words: int) -> str:
    start = chance.randrange(len(_WORDS))
    return " ".join(_WORDS[(start + at) % len(_WORDS)] for at in range(words))


def instance(schema: Json, chance: random.Random, items: int) -> Any:
    """A value that the schema allows, with so many items in each list, and 2 to 24 words in each text."""
    if "anyOf" in schema:
        return instance(chance.choice(schema["anyOf"]), chance, items)
    if "enum" in schema:
        return chance.choice(schema["enum"])
    match schema["type"]:
        case "object":
            return {name: instance(part, chance, items) for name, part in schema["properties"].items()}
        case "array":
            return [instance(schema["items"], chance, items) for _ in range(items)]
        case "string" if "format" in schema:
            return f"2025-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}"
        case "string":
            return prose(chance, chance.randint(2, 24))
        case "integer":
            return chance.randrange(100)
        case "number":
            return chance.randrange(10_000) / 100
    return chance.random() < 0.5


def small_checkpoint(folder: Path, model: str, vocab_size: int) -> Checkpoint:
    """One random layer, with the model's tokenizer and at least so many tokens."""
    source = find_checkpoint(model).folder
    shutil.copy(source / "tokenizer_config.json", folder)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    if tokenizer.get_vocab_size() < 0.9 * vocab_size:  # a published model pads its own a little
        tokenizer = grown(tokenizer, vocab_size)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
    config |= {"num_attention_heads": 8, "max_position_embeddings": 1 << 15, "tie_word_embeddings": True}
    config |= {"eos_token_id": json.loads((source / "config.json").read_text())["eos_token_id"]}
    return random_checkpoint(folder, config | {"vocab_size": max(vocab_size, tokenizer.get_vocab_size())})


def grown(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """A byte-level BPE with more tokens. Each is a random token and a common one, if they are split off as one word.

    So words, white space and punctuation keep about their shares, on which the cost of a grammar's mask depends.
    """
    spec, chance = json.loads(tokenizer.to_str()), random.Random(0)
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    texts = {token: tokenizer.decoder.decode([token]) for token in sorted(vocabulary, key=vocabulary.get)}
    added = {token["content"] for token in spec["added_tokens"]}
    tokens = [token for token, text in texts.items() if "\ufffd" not in text and token not in added]
    by_kind: dict[str, list[str]] = {}
    for token in tokens:
        if len({*map(_kind, texts[token])}) == 1 and len(texts[token]) <= 4:
            by_kind.setdefault(_kind(texts[token][0]), []).append(token)
    number = tokenizer.get_vocab_size()
    while number < size:
        first = chance.choice(tokens)
        second = chance.choice(by_kind[_kind(texts[first][-1])][:500])
        if first + second not in vocabulary and not texts[second].isdigit():
            vocabulary[first + second], number = number, number + 1
            merges.append([first, second])
    return Tokenizer.from_str(json.dumps(spec))


def _kind(character: str) -> str:
    return (
        "letter" if character.isalpha() else "digit" if character.isdigit() else "space" if character.isspace() else ""
    )
