"""GGUF files of the Granite 4 and Nemotron families. gguf_samples.py says how to make them again."""

import json
import tempfile
from pathlib import Path

from support.families import GRANITE_H
from support.gguf_samples import convert, file_name, pack, sample_model, sample_tokenizer

RECORDED = Path(__file__).with_suffix(".tar.xz")
_GRANITE = {"mamba_proj_bias": False, "position_embedding_type": "nope"}
SAMPLES = {
    "granitemoehybrid": {},
    "granitemoehybrid moe": _GRANITE,
    "granitemoehybrid plain": GRANITE_H | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    "granitemoeshared": {},
    "nemotron_h": {"mamba_head_dim": 16},
    "nemotron_h moe": {"mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 64},
}
_LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}


def as_published(config):
    """The converter knows the publishers' spelling of config.json, and not that of transformers 5."""
    if kinds := config.pop("layers_block_type", None):
        config |= {"hybrid_override_pattern": "".join(map(_LETTERS.get, kinds)), "num_hidden_layers": len(kinds)}
        if "moe" not in kinds:
            config = {key: value for key, value in config.items() if "expert" not in key}
    if kinds := config.get("layer_types"):
        config["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in kinds]
    if config.get("num_local_experts") == 0:
        config["num_experts_per_tok"] = 0
    return config


def _converted(name, scratch):
    sample_model(folder := scratch / name, name, SAMPLES).save_pretrained(folder)
    sample_tokenizer().save_pretrained(folder)
    config = as_published(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    return convert(folder, scratch / file_name(name), hparams=config)  # or it adds the defaults of transformers


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        pack(RECORDED, [_converted(name, Path(temporary)) for name in SAMPLES])
