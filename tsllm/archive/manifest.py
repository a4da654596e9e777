"""tsllm.json: what an archive is, and what each of its files must hash to."""

import hashlib
import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from tsllm.archive import layout
from tsllm.archive.memory import read_footprint
from tsllm.errors import ModelError, RequestError
from tsllm.runners.base import Footprint
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.tokenizer import Tokenizer

_KNOWN_TEXT = "Hello, wörld!  It's 12345 o'clock.\n日本語 🙂"
_SEAL = "sha256"


@dataclass(frozen=True)
class Manifest:
    format_version: int
    tsllm_version: str  # of the engine
    source: str
    revision: str | None
    adapter: str | None
    architecture: str
    weights: str  # their format
    handler: str  # the module
    settings: dict[str, Any]
    requirements: list[str]
    known_prompt: dict[str, Any]  # see known_prompt()
    memory: dict[str, int]  # a Footprint on the CPU
    recipe: str  # a hash of the build's options, by which `tsllm serve` knows whether to build again
    engine: str  # a hash of the engine's files
    files: dict[str, dict[str, Any]]  # by name: size and sha256
    task: str = "generate"
    draft_revision: str | None = None
    origin: str | None = None  # a hash of the paths of local models; only `tsllm serve` records it
    built_in_format: int | None = None  # after an upgrade: the format version of the build that wrote the weights

    @property
    def footprint(self) -> Footprint:
        return read_footprint(self.memory)

    @property
    def fingerprint(self) -> str:
        """One hash of all the archive's files."""
        return digest_of(self.files)

    def to_json(self) -> str:
        values = json.loads(json.dumps(asdict(self), default=str))
        return json.dumps(values | {_SEAL: digest_of(values)}, indent=1) + "\n"

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        """Keys that a later tsllm has added to this format version are passed over."""
        try:
            values = json.loads(data)
            if (version := values["format_version"]) > layout.FORMAT_VERSION:
                raise ModelError(
                    f"The archive has format version {version}, and this tsllm reads up to {layout.FORMAT_VERSION}. "
                    "Upgrade tsllm."
                )
            if values.pop(_SEAL) != digest_of(values):
                raise ValueError("it does not match its own hash")
            manifest = cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
            read_footprint(manifest.memory)
            if not all(type(entry["size"]) is int and entry["size"] >= 0 for entry in manifest.files.values()):
                raise ValueError("a size is not a whole number")
        except ModelError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ModelError(f"{layout.MANIFEST} is damaged ({error}). Build or copy the archive again.") from None
        for name in manifest.files:
            layout.check_entry_name(name)
        return manifest


def digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def known_prompt(tokenizer: Tokenizer, template: ChatTemplate, text: str = _KNOWN_TEXT) -> dict[str, Any]:
    """A text, and its ids as a chat; or as a prompt, if the model has no template or that refuses one message."""
    variables = {"strftime_now": lambda form: "1 January 2000"}  # some templates tell the model the date
    try:
        chat = template.render([{"role": "user", "content": text}], variables=variables)
    except RequestError:
        return {"text": text, "chat": False, "ids": tokenizer.encode(text)}
    return {"text": text, "chat": True, "ids": tokenizer.encode(chat, add_special_tokens=False)}
