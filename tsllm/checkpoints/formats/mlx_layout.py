"""Undoes what mlx-lm and mlx-vlm change in a model's tensors, quantized or not: names, stacks, axes and norms."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tsllm.checkpoints.formats.safetensors import Tensor, tensor_of
from tsllm.checkpoints.quantized.coded import as_matrices, as_rows, joined
from tsllm.errors import ModelError, shown

Tensors = dict[str, Tensor]

# mlx-lm is free to change any value as it converts a family. These are the ones whose changes are known.
_FAMILIES = re.compile(
    r"""
      cohere2? | deepseek_v[23] | ernie4_5 | exaone4 | gemma2? | gemma[34](_unified)?(_text)? | glm4? | glm4_moe(_lite)?
    | gpt_oss | granite(moe(hybrid)?)? | helium | hunyuan_v1_dense | idefics3 | kimi_k2 | lfm2(_moe|_vl)? | llama
    | llava | minimax_m2 | ministral3 | mistral[34]? | mixtral | nemotron(_h)? | olmo[23e] | phi3? | qwen[23](_moe)?
    | qwen(2|2_5|3)_vl(_moe)? | qwen3_5(_moe)?(_text)? | qwen3_next | seed_oss | smollm3 | smolvlm | stablelm
    | starcoder2
    """,
    re.VERBOSE,
)
_STACKED = re.compile(r"(.*?)\.(?:switch_mlp|experts(?:\.switch_glu)?)\.((?:gate|up|down)_proj|fc[12])\.(weight|bias)")
_EXPERT_MATRICES = {"fc1": "up_proj", "fc2": "down_proj"}
_NORMS_PLUS_ONE = re.compile(r"(?!.*vis(ion|ual)).*(_layernorm|model\.norm|\.[qk]_norm)\.weight")
_CONVOLUTION = re.compile(r".*\.(conv1d|conv\.conv)\.weight")
_PATCHES = re.compile(r".*\.(patch_embedding|patch_embed\.proj)\.weight")
# By the start of a model_type: a pattern in mlx's names, and what transformers has in its place.
_RENAMES = {
    "qwen": {r"^vision_tower\.": "visual."},
    "lfm2_moe": {rf"feed_forward\.{old}_proj": f"feed_forward.w{n}" for n, old in enumerate(("gate", "down", "up"), 1)},
    "granitemoehybrid": {r"\.mlp\.down_proj": ".shared_mlp.output_linear"},
    **{
        family: {r"^language_model\.(?=lm_head)": "", r"^language_model\.": "model.text_model."}
        for family in ("idefics3", "smolvlm")
    },
}


def check_config(config: Mapping[str, Any], *, is_quantized: bool = True) -> bool:
    """Whether the family's changes are known. Raises for what cannot be read, which config.json alone shows."""
    advice = "Use the original model."
    for key in ("rope_traditional", "model_file"):  # which transformers does not know
        if value := config.get(key) or (config.get("text_config") or {}).get(key):
            raise ModelError(f"The model is in mlx's format with {key} {shown(value)}, which tsllm lacks. {advice}")
    is_known = bool(_FAMILIES.fullmatch(family := str(config.get("model_type"))))
    if is_quantized and not is_known:
        raise ModelError(
            f"The weights are quantized with mlx, whose layout of {shown(family)} tsllm cannot read. {advice}"
        )
    return is_known


def restored(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Tensors:
    """Each change is undone only where the tensors show it, since it depends on the tool and its version."""
    if not check_config(config, is_quantized=False):
        return dict(stored)
    family, tensors = str(config["model_type"]), dict(stored)
    for pattern, new in next((table for start, table in _RENAMES.items() if family.startswith(start)), {}).items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    try:
        _restore_convolutions(tensors, shifts_norms=family.startswith(("qwen3_5", "qwen3_next")))
        _fuse_experts(tensors, is_gpt_oss=family == "gpt_oss")
        _join_latent_projections(tensors)
        if family == "granitemoehybrid":
            for module in _modules(tensors, ".mlp.gate_proj.weight"):
                sides = [tensors.pop(f"{module}.mlp.{side}_proj.weight") for side in ("gate", "up")]
                tensors[f"{module}.shared_mlp.input_linear.weight"] = joined(sides)
    except (KeyError, ValueError) as error:
        reason = f"there is no {error}" if isinstance(error, KeyError) else error
        raise ModelError(f"The tensors do not fit mlx's layout of {family}: {reason}.") from None
    return tensors


def _modules(tensors: Tensors, ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]


def _restore_convolutions(tensors: Tensors, *, shifts_norms: bool) -> None:
    """mlx has the channels last. In Qwen's hybrids, it adds 1 to the norms when it moves those."""
    moved = [name for name, each in tensors.items() if _CONVOLUTION.fullmatch(name) and each.shape[1] > each.shape[-1]]
    patches = [
        name for name, each in tensors.items() if _PATCHES.fullmatch(name) and each.shape[-1] == 3 != each.shape[1]
    ]
    tensors |= {name: _channels_first(tensors[name]) for name in (*moved, *patches)}
    if moved and shifts_norms:
        tensors |= {
            name: tensor_of(tensors[name].read_floats() - 1) for name in filter(_NORMS_PLUS_ONE.fullmatch, tensors)
        }


def _channels_first(tensor: Tensor) -> Tensor:
    first, *middle, last = tensor.shape
    return replace(tensor, shape=(first, last, *middle), source=lambda *span: np.moveaxis(tensor.read(*span), -1, 1))


def _fuse_experts(tensors: Tensors, *, is_gpt_oss: bool) -> None:
    """gpt-oss has its gate's and its up projection's rows in turn, and its matrices transposed."""
    layers: dict[tuple[str, str], Tensors] = {}
    for match in list(filter(None, map(_STACKED.fullmatch, tensors))):
        layers.setdefault((match[1], match[3]), {})[_EXPERT_MATRICES.get(match[2], match[2])] = tensors.pop(match[0])
    for (module, ending), stacks in layers.items():
        count, parts = stacks["down_proj"].num_rows, {name: as_rows(stack) for name, stack in stacks.items()}
        if ending == "bias":
            both = np.stack([stacks[f"{side}_proj"].read_floats() for side in ("gate", "up")], axis=-1)
            tensors[f"{module}.experts.gate_up_proj_bias"] = tensor_of(both.reshape(count, -1))
            tensors[f"{module}.experts.down_proj_bias"] = stacks["down_proj"]
            continue
        if gate := parts.pop("gate_proj", None):
            order = np.arange(2 * gate.num_rows).reshape(2, gate.num_rows if is_gpt_oss else count, -1)
            parts["gate_up_proj"] = joined([gate, parts.pop("up_proj")], order.swapaxes(0, 1).ravel())
        for name, rows in parts.items():
            tensors[f"{module}.experts.{name}"] = as_matrices(rows, count, flipped=is_gpt_oss)


def _join_latent_projections(tensors: Tensors) -> None:
    """mlx cuts kv_b_proj into a matrix for each head's values, and a transposed one for its keys."""
    for module in _modules(tensors, ".embed_q.weight"):
        keys, values = (tensors.pop(f"{module}.{name}.weight") for name in ("embed_q", "unembed_out"))
        tensors[f"{module}.kv_b_proj.weight"] = _by_head(keys, values)


def _by_head(keys: Tensor, values: Tensor) -> Tensor:
    heads, rank, size = keys.shape

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate([keys.read_floats(start, stop).swapaxes(1, 2), values.read_floats(start, stop)], axis=1)

    if values.shape[::2] != (heads, rank):
        raise ValueError(f"embed_q is {list(keys.shape)} and unembed_out {list(values.shape)}")
    return as_rows(Tensor("F32", (heads, size + values.shape[1], rank), read, origin=values.origin))
