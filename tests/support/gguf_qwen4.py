"""The GGUF file that llama.cpp's converter made of a tiny Qwen4-Exp. gguf_samples.py says how to make it again."""

import json
import tempfile
from pathlib import Path

import torch

from support.families import save_family
from support.gguf_samples import convert, file_name, pack, sample_tokenizer, with_fixed_weights

RECORDED = Path(__file__).with_suffix(".tar.xz")
NAME = "qwen4_exp_text"
_WHOLE_BLOCKS = {"linear_value_head_dim": 32, "linear_key_head_dim": 16, "shared_expert_intermediate_size": 32}
_WHOLE_BLOCKS |= {"hc_lowrank": 32, "ple_embed_dim": 128}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}  # the converter's default


def sample_model(folder):
    """Its hash is not the default one, so a reader must take that from the file."""
    model = save_family(folder, NAME, seed=5, rope_parameters=_ROPE, **_WHOLE_BLOCKS)
    hashes = {name: buffer.clone() for name, buffer in model.named_buffers() if buffer.dtype == torch.int64}
    with_fixed_weights(model).load_state_dict(hashes, strict=False)
    return model


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sample_model(folder := Path(temporary)).save_pretrained(folder)
        sample_tokenizer().save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())  # the converter knows only the published spelling
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
        pack(RECORDED, [convert(folder, folder / file_name(NAME), hparams=config)])
