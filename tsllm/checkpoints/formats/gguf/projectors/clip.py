"""CLIP and SigLIP, with the projectors of Idefics 3 (SmolVLM), Gemma 3 and LLaVA 1.5."""

import numpy as np

from tsllm.checkpoints.formats.gguf.projector import Projector, Tensors, TowerSource, Wrapping, mend_swapped_mlps
from tsllm.checkpoints.formats.gguf.source import Json
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.errors import ModelError

_LAYER = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_TOWER = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.class_embd": "embeddings.class_embedding",
    "v.pre_ln": "pre_layrnorm",
    "v.post_ln": "post_layernorm",
}
_PROJECTOR = "model.multi_modal_projector"


def _encoder(s: TowerSource, name: str, projector: dict[str, str], **options: str) -> tuple[Json, Tensors]:
    mend_swapped_mlps(s)
    config = {
        "hidden_size": s["embedding_length"],
        "intermediate_size": s.mlp_size,
        "num_hidden_layers": s["block_count"],
        "num_attention_heads": s["attention.head_count"],
        "image_size": s["image_size"],
        "patch_size": s["patch_size"],
        "layer_norm_eps": s["attention.layer_norm_epsilon"],
        "hidden_act": s.activation(**options),
    }
    names = {old: f"{name}.{new}" for old, new in _TOWER.items()} | projector
    return config, s.renamed(names, _LAYER, name + ".encoder.layers.{}.")


def _idefics3(s: TowerSource) -> Wrapping:
    """Older files do not say how large an image is made. Every published model has four tiles on its longer side."""
    vision, tensors = _encoder(s, "model.vision_model", {"mm.model.fc": "model.connector.modality_projection.proj"})
    side, merge = s["image_size"], s["projector.scale_factor"]
    sizes = {"size": {"longest_edge": s.get("preproc_image_size", 4 * side)}, "max_image_size": {"longest_edge": side}}
    return Wrapping(
        {"model_type": "idefics3", "vision_config": vision, "scale_factor": merge},
        tensors,
        s.tensors["mm.model.fc.weight"].num_rows,
        {"image_processor_type": "Idefics3ImageProcessor"} | sizes | s.normalization,
        {"image_token": "<image>"},
        processor={"image_seq_len": (side // s["patch_size"] // merge) ** 2},
        decoder_prefix="model.text_model.",
    )


def _gemma3(s: TowerSource) -> Wrapping:
    s.tensors["mm.soft_emb_norm.weight"] = tensor_of(s.tensors["mm.soft_emb_norm.weight"].read_floats() - 1)
    names = {"mm.input_projection.weight": "mm_input_projection_weight", "mm.soft_emb_norm": "mm_soft_emb_norm"}
    vision, tensors = _encoder(s, "model.vision_tower", {old: f"{_PROJECTOR}.{new}" for old, new in names.items()})
    vision |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    count = (s["image_size"] // s["patch_size"] // s.get("projector.scale_factor", 4)) ** 2
    size = dict.fromkeys(("height", "width"), s["image_size"])
    return Wrapping(
        {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": count},
        tensors,
        s.tensors["mm.input_projection.weight"].shape[1],
        {"image_processor_type": "Gemma3ImageProcessor", "size": size} | s.normalization,
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        processor={"image_seq_length": count},
    )


def _llava(s: TowerSource) -> Wrapping:
    """The converter keeps only the layers that the projector needs, and drops the norm after them."""
    if "model.image_newline" in s.tensors or s.get("image_grid_pinpoints") or "v.class_embd" not in s.tensors:
        raise ModelError("It is of LLaVA-NeXT or has a SigLIP tower, and tsllm reads LLaVA 1.5's.")
    s.keys.require("vision.mm_patch_merge_type", "flat")
    s.keys.require("vision.mm_projector_type", "mlp2x_gelu")
    s.keys.require("vision.image_aspect_ratio", "pad", "square")
    hidden, side = s["embedding_length"], s["image_size"]
    s.tensors.update({"v.post_ln.weight": tensor_of(np.ones(hidden)), "v.post_ln.bias": tensor_of(np.zeros(hidden))})
    names = {"mm.0": f"{_PROJECTOR}.linear_1", "mm.2": f"{_PROJECTOR}.linear_2"}
    vision, tensors = _encoder(s, "model.vision_tower", names, gelu="gelu")
    config = {"model_type": "llava", "vision_config": vision | {"model_type": "clip_vision_model"}}
    config["vision_feature_layer"] = s.get("feature_layer") or s["block_count"]
    sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    processor = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    return Wrapping(
        config,
        tensors,
        s.tensors["mm.2.weight"].num_rows,
        {"image_processor_type": "CLIPImageProcessor"} | sizes | s.normalization,
        {"image_token": "<image>"},
        processor=processor | {"patch_size": s["patch_size"]},
    )


PROJECTORS = {
    "gemma3": Projector(("gemma3",), _gemma3),
    "idefics3": Projector(("llama",), _idefics3),
    "mlp": Projector(("llama", "qwen2"), _llava),
}
