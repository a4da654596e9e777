"""A model's tokenizer as transformers makes it, which is often not what its tokenizer.json says.

A tokenizer's class rebuilds the normalizer and the pre-tokenizer from tokenizer_config.json, and converts the older
formats. A build stores the result, so that a worker needs neither transformers nor the seconds that this takes.
"""

import json
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError
from tsllm.text.templates.template_files import with_processor_template
from tsllm.text.tokenizer.kimi import is_kimi, kimi_tokenizer
from tsllm.text.tokenizer.tokenizer import Tokenizer, has_tokenizer, read_config
from tsllm.utils.files import read_text
from tsllm.utils.scratch import scratch_folder

_CHOOSING_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")  # of config.json


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool = False) -> Tokenizer:
    folder = checkpoint.folder
    has_json = (folder / "tokenizer.json").exists()
    if not has_tokenizer(folder) or (checkpoint.has_final_tokenizer and has_json):
        return Tokenizer(folder)
    config = read_config(folder)
    try:
        made = (
            kimi_tokenizer(folder, config)
            if is_kimi(folder, config)
            else _from_transformers(checkpoint, trust_remote_code)
        )
    except Exception as error:  # it raises whatever its converters and a model's own code do
        reason = " ".join(str(error).split())[:300]
        remedy = _remedy(config, has_json=has_json, trust_remote_code=trust_remote_code)
        raise ModelError(f"The tokenizer in {folder} cannot be read: {reason.rstrip('.')}.{remedy}") from None
    config = {key: value for key, value in config.items() if not key.endswith("_token") or type(value) is bool}
    config |= {name: token for name, token in made.special_tokens_map.items() if isinstance(token, str)}
    return Tokenizer(folder, made.backend_tokenizer, with_processor_template(folder, config))


def _remedy(config: dict[str, Any], *, has_json: bool, trust_remote_code: bool) -> str:
    has_code = "auto_map" in config
    remedy = " It has code of its own, which --trust-remote-code runs." * (has_code and not trust_remote_code)
    if has_json:
        remedy += (
            " Its tokenizer.json alone may give other ids than the model was trained on. If you know that it does not, "
            f'set "tokenizer_class" to "TokenizersBackend"{" and remove auto_map" * has_code} in tokenizer_config.json.'
        )
    return remedy


def _from_transformers(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # From a copy: transformers reads no byte-order mark, and may leave converted files beside the originals.
    with scratch_folder() as copy:
        for path in checkpoint.small_files(code=trust_remote_code):
            if path.parent == checkpoint.folder and path.suffix == ".json":
                (copy / path.name).write_text(read_text(path), "utf-8")
            elif path.parent == checkpoint.folder and path.suffix != ".jinja":
                (copy / path.name).symlink_to(path.resolve())
        # With tekken.json it would prefer mistral-common where that is installed, whose tokenizer cannot be stored.
        options = {"mistral_format": False} if (copy / "tekken.json").exists() else {}
        try:
            made = AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code, **options)
        except Exception:  # it also checks the model's sizes and options, which have no bearing on a tokenizer
            choosing = {key: checkpoint.config[key] for key in _CHOOSING_KEYS if key in checkpoint.config}
            (copy / "config.json").write_text(json.dumps(choosing))
            made = AutoTokenizer.from_pretrained(copy, trust_remote_code=trust_remote_code, **options)
    if not hasattr(made, "backend_tokenizer"):
        raise ModelError(f"{type(made).__name__} is written in Python, and has no form for the tokenizers library")
    made.encode("Hello, wörld")  # a class that does not suit the vocabulary fails only here
    return made


def stored_files(tokenizer: Tokenizer) -> dict[str, str]:
    """The texts, by file name, from which `Tokenizer` reads the same one again."""
    config = json.dumps(tokenizer.config, indent=2) + "\n"
    return {"tokenizer.json": tokenizer.backend.to_str(), "tokenizer_config.json": config}
