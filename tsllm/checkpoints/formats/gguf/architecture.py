"""What a file in architectures/ says about one value of general.architecture."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tsllm.checkpoints.formats.gguf import architectures
from tsllm.checkpoints.formats.gguf.restoring import USUAL_STEPS, Step
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.errors import ModelError, shown

SIDES = ("gate", "up", "down")
# From GGUF's names to transformers'. A name with its ending stands for one tensor, and one without for a weight and
# its bias.
MODEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{side}": f"mlp.{side}_proj" for side in SIDES},
    **{f"ffn_{side}_exps.weight": f"mlp.experts.{side}_proj" for side in ("gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
}


@dataclass(frozen=True)
class PredictionHead:
    """Where transformers has the layer that GGUF puts after the last one."""

    prefix: str  # with {} for the number of layers
    layer_prefix: str  # after `prefix`
    names: tuple[str, str, str, str]  # for nextn.eh_proj, enorm, hnorm and shared_head_norm


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Source], Json]  # makes config.json, usually through configs.decoder
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from LAYER_NAMES
    model_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from MODEL_NAMES
    layer_prefix: str = "model.layers.{}."
    # These undo the converter's changes, under GGUF's names: first on all of the file's tensors, then on each layer's.
    model_steps: tuple[Step, ...] = ()
    layer_steps: tuple[Step, ...] = USUAL_STEPS
    prediction_head: PredictionHead | None = None


@functools.cache
def all_architectures() -> dict[str, Architecture]:
    """Every module in architectures/ has a table of its own."""
    names = [f"{architectures.__name__}.{module.name}" for module in pkgutil.iter_modules(architectures.__path__)]
    return {key: each for name in names for key, each in importlib.import_module(name).ARCHITECTURES.items()}


def find_architecture(name: str) -> Architecture:
    if name not in (known := all_architectures()):
        raise ModelError(
            f"The GGUF file is of the architecture {shown(name)}, and tsllm reads {', '.join(sorted(known))}."
        )
    return known[name]
