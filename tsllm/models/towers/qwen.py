"""The towers of Qwen2-VL and its successors. An image of any size is one tile, and RoPE follows rows and columns."""

import math
from collections.abc import Callable
from dataclasses import replace

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import LayerNorm, Mlp, Norm
from tsllm.models.config import MAX_POSITIONS, Config, checked_size
from tsllm.models.rope import Rope
from tsllm.models.towers import builder as b
from tsllm.models.towers.description import PositionTable, Projector, TowerDescription, TowerLayer

_NAME, _EPS = "model.visual", 1e-6
_SHARED = {"depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN2 = _SHARED | {"embed_dim": 1280, "hidden_size": 3584, "hidden_act": "quick_gelu", "mlp_ratio": 4}
_QWEN2_5 = _SHARED | {"hidden_size": 3584, "hidden_act": "silu", "intermediate_size": 3420, "out_hidden_size": 3584}
_QWEN2_5 |= {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
_QWEN3 = _SHARED | {"depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 4304}
_QWEN3 |= {"patch_size": 16, "out_hidden_size": 3584, "num_position_embeddings": 2304}


def qwen2_vl(_: Config, c: Config, outputs: int) -> TowerDescription:
    c.defaults = _QWEN2
    c.require("hidden_size", outputs)
    c.ignore("intermediate_size", "out_hidden_size")  # which only its successors read
    hidden, function = c.size("embed_dim"), b.activation(c, "hidden_act")
    size = int(hidden * c.number("mlp_ratio"))
    tower = _encoder(
        c, hidden, b.layer_norm, lambda name: b.plain_mlp(f"{name}.fc1", f"{name}.fc2", hidden, size, function)
    )
    merger = _merger(tower, "merger", ("mlp.0", "mlp.2"), outputs)
    return replace(tower, projectors=(replace(merger, norm=b.layer_norm(f"{_NAME}.merger.ln_q", hidden, _EPS)),))


def qwen2_5_vl(_: Config, c: Config, outputs: int) -> TowerDescription:
    c.defaults = _QWEN2_5
    c.require("out_hidden_size", outputs)
    c.ignore("tokens_per_second")  # of videos
    hidden, size, function = c.size("hidden_size"), c.size("intermediate_size"), b.activation(c, "hidden_act")

    def mlp(name: str) -> Mlp:
        gate, up = (b.linear(f"{name}.{part}_proj", size, hidden) for part in ("gate", "up"))
        return Mlp(gate, up, b.linear(f"{name}.down_proj", hidden, size), function)

    tower, full = _encoder(c, hidden, b.rms_norm, mlp), c.get("fullatt_block_indexes")
    merger, token_pixels = _merger(tower, "merger", ("mlp.0", "mlp.2"), outputs), tower.merge * tower.patch_size
    return replace(
        tower,
        layers=tuple(replace(layer, windowed=index not in full) for index, layer in enumerate(tower.layers)),
        projectors=(replace(merger, norm=b.rms_norm(f"{_NAME}.merger.ln_q", hidden, _EPS)),),
        window=c.size("window_size", least=token_pixels, most=64 * tower.patch_size) // token_pixels,
    )


def qwen3_5(_: Config, c: Config, outputs: int) -> TowerDescription:
    c.defaults = _QWEN3
    c.require("out_hidden_size", outputs)
    c.ignore("deepstack_visual_indexes")
    hidden, size, function = c.size("hidden_size"), c.size("intermediate_size"), b.activation(c, "hidden_act")

    def mlp(name: str) -> Mlp:
        return b.plain_mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", hidden, size, function)

    tower, places = _encoder(c, hidden, b.layer_norm, mlp, bias=True), c.size("num_position_embeddings")
    merger = _merger(tower, "merger", ("linear_fc1", "linear_fc2"), outputs)
    return replace(
        tower,
        projectors=(replace(merger, norm=b.layer_norm(f"{_NAME}.merger.norm", hidden, _EPS)),),
        positions=PositionTable(b.vector(f"{_NAME}.pos_embed.weight", places, hidden), math.isqrt(places), "bilinear"),
    )


def qwen3_vl(config: Config, c: Config, outputs: int) -> TowerDescription:
    """Qwen3.5's tower, with more projectors that take the states of earlier layers (DeepStack)."""
    tower = qwen3_5(config, c, outputs)
    projectors, least = list(tower.projectors), 0
    for number, index in enumerate(c.get("deepstack_visual_indexes", (8, 16, 24))):
        least = checked_size("deepstack_visual_indexes", index, least, len(tower.layers) - 1) + 1
        name = f"deepstack_merger_list.{number}"
        norm = b.layer_norm(f"{_NAME}.{name}.norm", tower.hidden * tower.merge**2, _EPS)
        merger = _merger(tower, name, ("linear_fc1", "linear_fc2"), outputs)
        projectors.append(replace(merger, depths=(index + 1,), merged_norm=norm))
    return replace(tower, projectors=tuple(projectors))


def _encoder(
    c: Config,
    hidden: int,
    norm: Callable[[str, int, float], Norm | LayerNorm],
    mlp: Callable[[str], Mlp],
    *,
    bias: bool = False,
) -> TowerDescription:
    """A tower without projectors. `bias` is the patch embedding's."""
    c.require("in_channels", 3)
    c.ignore("in_chans", "spatial_patch_size")  # which are published, and which transformers does not read
    heads, patch = c.size("num_heads"), c.size("patch_size")
    rope = _rope(c, b.head_size(hidden, heads))

    def layer(name: str) -> TowerLayer:
        qkv = b.linear(f"{name}.attn.qkv", 3 * hidden, hidden).split(hidden, hidden, hidden)
        attention = b.attention(heads, qkv, b.linear(f"{name}.attn.proj", hidden, hidden), rope)
        first, second = (norm(f"{name}.norm{number}", hidden, _EPS) for number in (1, 2))
        return TowerLayer(first, attention, second, mlp(f"{name}.mlp"))

    shape = 3, c.size("temporal_patch_size"), patch, patch
    return TowerDescription(
        patch_size=patch,
        patch_embedding=b.exact_linear(f"{_NAME}.patch_embed.proj", hidden, *shape, bias=bias),
        layers=tuple(layer(f"{_NAME}.blocks.{index}") for index in range(c.size("depth", most=MAX_LAYERS))),
        projectors=(),
        merge=c.size("spatial_merge_size", most=32),
    )


def _rope(c: Config, head_dim: int) -> Rope:
    """Half of a head's pairs turn with the patch's row, and half with its column."""
    given = c.get("rope_parameters") or {}
    options = Config(given, {"rope_theta": 1e4})
    options.require("rope_type", "axial")
    theta, count = options.number("rope_theta"), head_dim // 4
    if options.unknown_keys() or head_dim % 4:
        raise UnsuitedError(f"its rope_parameters are {shown(given)}, for heads of size {head_dim}")
    frequencies = tuple(theta ** (-index / count) for index in range(count))
    return Rope(2 * frequencies, 2 * count, 1.0, MAX_POSITIONS, switches=False, axes=(1,) * count + (2,) * count)


def _merger(tower: TowerDescription, name: str, parts: tuple[str, str], outputs: int) -> Projector:
    width, (first, second) = tower.hidden * tower.merge**2, (f"{_NAME}.{name}.{part}" for part in parts)
    return Projector(
        (len(tower.layers),), (b.exact_linear(first, width, width), b.exact_linear(second, outputs, width))
    )
