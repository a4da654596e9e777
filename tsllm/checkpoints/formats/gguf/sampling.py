"""From GGUF's sampling keys to a generation config."""

import re
from collections.abc import Mapping
from typing import Any

from tsllm.checkpoints.formats.gguf.keys import MetadataKeys

# In the order in which they apply here: llama.cpp's sampler, its key, our option, and the value that does nothing.
_SAMPLERS = (
    ("penalties", "penalty_repeat", "repetition_penalty", 1),
    ("temperature", "temp", "temperature", 1),
    ("top_k", "top_k", "top_k", 0),
    ("top_p", "top_p", "top_p", 1),
    ("min_p", "min_p", "min_p", 0),
)
_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_OF_REFUSED_SAMPLERS = re.compile("xtc_threshold|mirostat_(tau|eta)")


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """An unsupported key keeps its GGUF name, so that loading refuses it by name and an override can remove it."""
    keys = MetadataKeys(metadata, "general.sampling.")
    config = {name: max(0, round(keys[key], 6)) for _, key, name, _ in _SAMPLERS if key in keys}
    refused = [key for key in ("xtc_probability", "mirostat") if keys.get(key)]
    if (window := keys.get("penalty_last_n", -1)) == 0:
        config.pop("repetition_penalty", None)
    elif window > 0 and config.get("repetition_penalty", 1) != 1:
        refused.append("penalty_last_n")
    if sequence := keys.get("sequence"):
        listed = [_ALIASES.get(name, name) for name in sequence.replace("-", "_").split(";")]
        used = [sampler for sampler, _, name, neutral in _SAMPLERS if config.get(name, neutral) != neutral]
        if [name for name in listed if name in used] != used:
            refused.append("sequence")
    keys.check_unread(_OF_REFUSED_SAMPLERS)
    if suppressed := metadata.get("tokenizer.ggml.suppress_tokens"):
        config["suppress_tokens"] = suppressed
    return config | {keys.prefix + key: keys[key] for key in refused}
