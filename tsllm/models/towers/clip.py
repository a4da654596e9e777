"""CLIP and SigLIP, whose layers are the same, with the projectors of LLaVA, Gemma 3 and Idefics 3."""

import math
from dataclasses import replace

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.parameters import Layout, Parameter, Precision
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import LayerNorm, Matrix, Norm
from tsllm.models.config import Config, checked_size
from tsllm.models.towers import builder as b
from tsllm.models.towers.description import PositionTable, Projector, TowerDescription, TowerLayer

_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SIGLIP |= {"image_size": 224, "patch_size": 16}
_SIGLIP_OPTIONS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_DEFAULTS = {
    "siglip_vision_model": _SIGLIP | _SIGLIP_OPTIONS,
    "clip_vision_model": _SIGLIP | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "idefics3": _SIGLIP | _SIGLIP_OPTIONS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
}
_PROJECTOR = "model.multi_modal_projector"


def idefics3(config: Config, vision: Config, outputs: int) -> TowerDescription:
    name, merge = "model.vision_model", config.size("scale_factor", 2)
    tower, side = _encoder(vision, name, "idefics3")
    vision.ignore("size", "max_image_size", "use_base_siglip")  # the processor has its own
    if side % merge:
        raise UnsuitedError(f"its scale_factor does not divide {side} patches")
    matrix = b.exact_linear("model.connector.modality_projection.proj", outputs, tower.hidden * merge**2, bias=False)
    projector = Projector((len(tower.layers),), (matrix,), norm=_final_norm(vision, name))
    positions = tower.positions and replace(tower.positions, resizing="nearest")
    return replace(tower, projectors=(projector,), merge=merge, positions=positions)


def gemma3(config: Config, vision: Config, outputs: int) -> TowerDescription:
    vision.require("model_type", "siglip_vision_model")
    tower, side = _encoder(vision, "model.vision_tower", "siglip_vision_model")
    tokens = math.isqrt(config.size("mm_tokens_per_image", 256))
    if side % tokens:
        raise UnsuitedError(f"its {side} patches on a side do not make {tokens} tokens")
    layout = Layout(1, outputs, tower.hidden, flipped=True)
    weight = Parameter(f"{_PROJECTOR}.mm_input_projection_weight", (tower.hidden, outputs), layout, Precision.EXACT)
    scale = replace(b.vector(f"{_PROJECTOR}.mm_soft_emb_norm.weight", tower.hidden), offset=1.0)
    projector = Projector(
        (len(tower.layers),),
        (Matrix(weight),),
        norm=_final_norm(vision, "model.vision_tower"),
        pools=True,
        merged_norm=Norm(scale, vision.number("layer_norm_eps")),
    )
    return replace(tower, projectors=(projector,), merge=side // tokens)


def llava(config: Config, vision: Config, outputs: int) -> TowerDescription:
    """It takes the states of some layers, usually of the last but one. Any later ones are not run."""
    kind = vision.get("model_type") or "clip_vision_model"
    if kind not in ("clip_vision_model", "siglip_vision_model"):
        raise UnsuitedError(f"it is a {shown(kind)}")
    tower, _ = _encoder(vision, "model.vision_tower", kind)
    chosen, count = config.get("vision_feature_layer", -2), len(tower.layers)
    depths = tuple(
        checked_size("vision_feature_layer", index, -count - 1, count) % (count + 1)
        for index in (chosen if isinstance(chosen, list) else [chosen])
    )
    config.require("vision_feature_select_strategy", "default", "full")
    bias = bool(config.get("multimodal_projector_bias", True))
    matrices = (
        b.exact_linear(f"{_PROJECTOR}.linear_1", outputs, tower.hidden * len(depths), bias=bias),
        b.exact_linear(f"{_PROJECTOR}.linear_2", outputs, outputs, bias=bias),
    )
    config.defaults = {"projector_hidden_act": "gelu"}
    return replace(
        tower,
        layers=tower.layers[: max(depths)],
        projectors=(Projector(depths, matrices, b.activation(config, "projector_hidden_act")),),
        skips_first=config.get("vision_feature_select_strategy") != "full",
    )


def _encoder(c: Config, name: str, kind: str) -> tuple[TowerDescription, int]:
    """A tower without projectors, and the patches on a side of its tiles."""
    c.defaults = _DEFAULTS[kind]
    c.require("num_channels", 3)
    c.ignore("vision_use_head", "projection_dim", "initializer_factor", "vocab_size")  # of parts that are not run
    hidden, patch, is_clip = c.size("hidden_size"), c.size("patch_size"), kind == "clip_vision_model"
    side, count = c.size("image_size", least=patch) // patch, c.size("num_hidden_layers", most=MAX_LAYERS)
    table = b.vector(f"{name}.embeddings.position_embedding.weight", side**2 + is_clip, hidden)
    tower = TowerDescription(
        patch_size=patch,
        patch_embedding=b.exact_linear(f"{name}.embeddings.patch_embedding", hidden, 3, patch, patch, bias=not is_clip),
        layers=tuple(_layer(c, f"{name}.encoder.layers.{index}") for index in range(count)),
        projectors=(),
        positions=PositionTable(table, side),
        class_embedding=b.vector(f"{name}.embeddings.class_embedding", hidden) if is_clip else None,
        embedding_norm=_norm(c, f"{name}.pre_layrnorm") if is_clip else None,
    )
    return tower, side


def _layer(c: Config, name: str) -> TowerLayer:
    hidden, size = c.size("hidden_size"), c.size("intermediate_size")
    *qkv, out = (b.linear(f"{name}.self_attn.{part}_proj", hidden, hidden) for part in ("q", "k", "v", "out"))
    return TowerLayer(
        _norm(c, f"{name}.layer_norm1"),
        b.attention(c.size("num_attention_heads"), qkv, out),
        _norm(c, f"{name}.layer_norm2"),
        b.plain_mlp(f"{name}.mlp.fc1", f"{name}.mlp.fc2", hidden, size, b.activation(c, "hidden_act")),
    )


def _final_norm(c: Config, name: str) -> LayerNorm:
    return _norm(c, f"{name}.post_layernorm")


def _norm(c: Config, name: str) -> LayerNorm:
    return b.layer_norm(name, c.size("hidden_size"), c.number("layer_norm_eps"))
