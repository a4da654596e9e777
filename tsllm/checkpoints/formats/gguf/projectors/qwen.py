"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import numpy as np

from tsllm.checkpoints.formats.gguf.projector import Projector, TowerSource, Wrapping, mend_swapped_mlps
from tsllm.checkpoints.formats.gguf.source import Json
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantized.coded import joined
from tsllm.errors import ModelError

_LAYER = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QWEN2 = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_QWEN3 = {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
_DEEPSTACK = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
# The fewest and the most pixels of an image in the published processors. The converter seldom writes them.
_QWEN2_PIXELS, _QWEN3_PIXELS = (3136, 12_845_056), (65_536, 16_777_216)
_WRAPPERS = {
    "qwen3": "qwen3_vl",
    "qwen3_moe": "qwen3_vl_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen4_exp_text": "qwen4_exp",
}


def _qwen2(s: TowerSource) -> Wrapping:
    mend_swapped_mlps(s)
    hidden = s["embedding_length"]
    if s.mlp_size % hidden:
        raise ModelError(f"Its layers are {hidden} and {s.mlp_size} wide, and Qwen2-VL's ratio is a whole number.")
    vision = {"embed_dim": hidden, "mlp_ratio": s.mlp_size // hidden, "hidden_size": s.text["hidden_size"]}
    return _wrapping(s, "qwen2_vl", vision, _QWEN2, {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}, _QWEN2_PIXELS)


def _qwen2_5(s: TowerSource) -> Wrapping:
    mend_swapped_mlps(s)
    period = s["n_wa_pattern"]
    vision = _sizes(s) | {"window_size": s.get("window_size", 112)}
    vision["fullatt_block_indexes"] = list(range(period - 1, s["block_count"], period))
    mlp = {f"ffn_{side}": f"mlp.{side}_proj" for side in ("gate", "up", "down")}
    return _wrapping(s, "qwen2_5_vl", vision, _QWEN2, mlp, _QWEN2_PIXELS)


def _qwen3(s: TowerSource) -> Wrapping:
    deep = [index for index, is_deep in enumerate(s.get("is_deepstack_layers", ())) if is_deep]
    if len(deep) != (wanted := s.text_keys.get("n_deepstack_layers", 0)):
        raise ModelError(f"It has {len(deep)} DeepStack projectors, and the model takes {wanted}.")
    vision = _sizes(s) | {"deepstack_visual_indexes": deep}
    vision["num_position_embeddings"] = s.tensors["v.position_embd.weight"].num_rows
    names = _QWEN3 | {"v.position_embd": "pos_embed"}
    for number, index in enumerate(deep):
        names |= {
            f"v.deepstack.{index}.{old}": f"deepstack_merger_list.{number}.{new}" for old, new in _DEEPSTACK.items()
        }
    mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    return _wrapping(s, _WRAPPERS[s.text["model_type"]], vision, names, mlp, _QWEN3_PIXELS)


def _sizes(s: TowerSource) -> Json:
    return {
        "hidden_size": s["embedding_length"],
        "intermediate_size": s.mlp_size,
        "out_hidden_size": s.text["hidden_size"],
    }


def _wrapping(
    s: TowerSource, model_type: str, vision: Json, names: dict[str, str], mlp: dict[str, str], pixels: tuple[int, int]
) -> Wrapping:
    _join_parts(s.tensors)
    s.get("attention.layer_norm_epsilon")  # which is the decoder's. The tower's is a constant.
    patch, merge = s["patch_size"], s.get("spatial_merge_size", 2)
    vision |= {"depth": s["block_count"], "num_heads": s["attention.head_count"], "hidden_act": s.activation()}
    vision |= {"patch_size": patch, "spatial_merge_size": merge}
    names = {old: f"model.visual.{new}" for old, new in (names | {"v.patch_embd": "patch_embed.proj"}).items()}
    size = {"shortest_edge": s.get("image_min_pixels", pixels[0]), "longest_edge": s.get("image_max_pixels", pixels[1])}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "merge_size": merge, "size": size}
    rope = dict(s.text["rope_parameters"])
    if sections := s.text_keys.get("rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
    return Wrapping(
        {"model_type": model_type, "vision_config": vision},
        s.renamed(names, _LAYER | mlp, "model.visual.blocks.{}."),
        s.tensors["mm.2.weight"].num_rows,
        images | s.normalization,
        {"image_token": "<|image_pad|>"},
        text_changes={"model_type": f"{model_type}_text", "rope_parameters": rope},
    )


def _join_parts(tensors: dict[str, Tensor]) -> None:
    """The converter cuts the patch embedding into its two frames, and in some families the attention's matrix too."""
    frames = [tensors.pop(f"v.patch_embd.weight{ending}") for ending in ("", ".1")]
    tensors["v.patch_embd.weight"] = Tensor(
        "F32",
        (*frames[0].shape[:2], 2, *frames[0].shape[2:]),
        lambda start, stop: np.stack([frame.read_floats(start, stop) for frame in frames], axis=2),
    )
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = joined(parts)


PROJECTORS = {
    "qwen2vl_merger": Projector(("qwen2vl",), _qwen2),
    "qwen2.5vl_merger": Projector(("qwen2vl",), _qwen2_5),
    "qwen3vl_merger": Projector(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), _qwen3),
}
