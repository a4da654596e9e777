"""Gemma 4's vision tower."""

from tsllm.checkpoints.formats.gguf.projector import Projector, TowerSource, Wrapping
from tsllm.checkpoints.formats.safetensors import Tensor

_TOWER = "model.vision_tower"
_NAMES = {
    "v.patch_embd": f"{_TOWER}.patch_embedder.input_proj",
    "v.position_embd.weight": f"{_TOWER}.patch_embedder.position_embedding_table",
    **{f"v.std_{part}": f"{_TOWER}.std_{part}" for part in ("bias", "scale")},
    "mm.input_projection": "model.embed_vision.embedding_projection",
}
_MATRICES = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {"attn_out": "self_attn.o_proj"}
_MATRICES |= {f"ffn_{side}": f"mlp.{side}_proj" for side in ("gate", "up", "down")}
_LAYER = {
    **_MATRICES,  # for the limits of their inputs and outputs
    **{f"{old}.weight": f"{new}.linear.weight" for old, new in _MATRICES.items()},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_TOKENS |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}  # without which transformers' processor takes no images


def _gemma4(s: TowerSource) -> Wrapping:
    """No key says whether an image attends both ways. It does in the published models without per-layer embeddings."""
    patch, merge, patches = s["patch_size"], s.get("projector.scale_factor", 3), s.tensors["v.patch_embd.weight"]
    s.tensors["v.patch_embd.weight"] = Tensor(
        patches.dtype,
        (patches.num_rows, 3 * patch**2),
        lambda start, stop: patches.read(start, stop).transpose(0, 2, 3, 1).reshape(stop - start, -1),
    )
    limits = [name for name in s.tensors if name.endswith(("_min", "_max"))]
    s.tensors.update({name: Tensor(s.tensors[name].dtype, (), s.tensors[name].source) for name in limits})
    s.keys.require("use_gelu", True)
    head_dim = s.tensors["v.blk.0.attn_q_norm.weight"].num_rows
    vision = {
        "hidden_size": s["embedding_length"],
        "intermediate_size": s.mlp_size,
        "num_hidden_layers": s["block_count"],
        "num_attention_heads": s["attention.head_count"],
        "num_key_value_heads": s.tensors["v.blk.0.attn_k.weight"].num_rows // head_dim,
        "head_dim": head_dim,
        "rms_norm_eps": s["attention.layer_norm_epsilon"],
        "position_embedding_size": s.tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": bool(limits),
        "standardize": "v.std_bias" in s.tensors,
    }
    sizes = {"patch_size": patch, "pooling_kernel_size": merge}
    return Wrapping(
        {"model_type": "gemma4", "vision_config": vision | sizes, "audio_config": None},
        s.renamed(_NAMES, _LAYER, _TOWER + ".encoder.layers.{}."),
        s.tensors["mm.input_projection.weight"].num_rows,
        {"image_processor_type": "Gemma4ImageProcessor"} | sizes | s.normalization,
        _TOKENS,
        text_changes={} if s.text["hidden_size_per_layer_input"] else {"use_bidirectional_attention": "vision"},
    )


PROJECTORS = {"gemma4v": Projector(("gemma4",), _gemma4)}
