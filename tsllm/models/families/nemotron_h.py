"""Nemotron-H, Nano 2 and 3, and Super. A layer is one block: Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace

from tsllm.checkpoints.folder import MAX_LAYERS
from tsllm.checkpoints.parameters import Layout, Precision
from tsllm.errors import UnsuitedError, shown
from tsllm.models.blocks import RELU2, Block, Branch, Experts, Layer, Mlp, Residual
from tsllm.models.builder import FULL, Builder, Family
from tsllm.models.config import Config
from tsllm.models.description import Description
from tsllm.models.latent import grouped_router
from tsllm.models.mamba2 import MAMBA, MAX_MAMBA_SIZE, NEWER_KINDS, MambaKeys, mamba2

_MLP, _MOE = "mlp", "moe"
_KINDS = {"M": MAMBA, "*": FULL, "-": _MLP, "E": _MOE} | NEWER_KINDS
# transformers reads these to initialize a model, to choose its kernels, or for a prediction head that it does not run.
_INERT = """expand mamba_expand time_step_min time_step_max time_step_floor mamba_dt_min mamba_dt_max
    mamba_dt_init_floor rescale_prenorm_residual chunk_size mamba_chunk_size use_mamba_kernels
    num_nextn_predict_layers mtp_layers_block_type mtp_hybrid_override_pattern"""


def nemotron_h(b: Builder) -> Description:
    c = b.config
    c.ignore(*_INERT.split())
    c.require("mamba_hidden_act", "silu", "swish")
    c.require("mlp_hidden_act", "relu2")
    b.eps = c.number("layer_norm_epsilon", 1e-5)
    layers = [Layer((_residual(b, i, kind),)) for i, kind in enumerate(_kinds(c))]
    made = b.description(layers, final_norm="norm_f", spare_tensors=("mtp.",))
    return replace(made, embedding=b.linear("embeddings", b.vocab, b.hidden, precision=Precision.INT8))


def _kinds(c: Config) -> list[str]:
    listed, pattern = c.get(c.either("layers_block_type", "layer_types")), c.get("hybrid_override_pattern", "ME*-")
    kinds = [_KINDS.get(kind, kind) for kind in (pattern if listed is None else listed)]
    if not 0 < len(kinds) <= MAX_LAYERS or not set(kinds) <= set(_KINDS.values()):
        raise UnsuitedError(f"its layers are {shown(listed or pattern)}")
    return kinds


def _residual(b: Builder, index: int, kind: str) -> Residual:
    name, norm = f"layers.{index}.mixer", b.norm(f"layers.{index}.norm")
    if kind == _MOE:
        shared = _mlp(b, f"{name}.shared_experts", "moe_shared_expert_intermediate_size")
        return Residual((Branch(_experts(b, name), norm), Branch(shared, norm)))
    if kind == FULL:
        return Residual((Branch(_attention(b, name, index), norm),))
    return Residual((Branch(_mamba(b, name) if kind == MAMBA else _mlp(b, name, "intermediate_size"), norm),))


def _attention(b: Builder, name: str, index: int) -> Block:
    queries, keys = b.heads * b.head_dim, b.kv_heads * b.head_dim
    query, out = b.linear(f"{name}.q_proj", queries, b.hidden), b.linear(f"{name}.o_proj", b.hidden, queries)
    key, value = (b.linear(f"{name}.{part}_proj", keys, b.hidden) for part in "kv")
    return b.attention(index, None, query=query, key=key, value=value, out=out)


def _mamba(b: Builder, name: str) -> Block:
    c = b.config
    groups, width = c.either("n_groups", "mamba_n_groups"), c.either("conv_kernel", "mamba_d_conv")
    bias, limits = c.either("use_conv_bias", "mamba_conv_bias"), c.either("time_step_limit", "mamba_dt_limit")
    keys = MambaKeys("mamba_num_heads", groups, "ssm_state_size", width, bias, "use_bias", limits)
    return mamba2(b, name, keys, c.size("mamba_head_dim", most=MAX_MAMBA_SIZE))


def _mlp(b: Builder, name: str, size_key: str) -> Mlp:
    size, bias = b.config.size(size_key), b.config.flag("mlp_bias")
    up = b.linear(f"{name}.up_proj", size, b.hidden, bias=bias)
    return Mlp(up, None, b.linear(f"{name}.down_proj", b.hidden, size, bias=bias), RELU2)


def _experts(b: Builder, name: str) -> Experts:
    c = b.config
    count_key = c.either("n_routed_experts", "num_local_experts")
    count, size = c.size(count_key), c.size("moe_intermediate_size")
    shifts, normalize = b.vector(f"{name}.gate.e_score_correction_bias", count), c.flag("norm_topk_prob")
    router = grouped_router(b, f"{name}.gate", count_key, sigmoid=True, normalize=normalize, choice_bias=shifts)
    width, bias = c.size("moe_latent_size", b.hidden), c.flag("mlp_bias")
    up = b.per_expert(f"{name}.experts.up_proj", Layout(count, size, width))
    experts = Experts(router, up, None, b.per_expert(f"{name}.experts.down_proj", Layout(count, width, size)), RELU2)
    if c.get("moe_latent_size") is None:
        return experts
    to_latent = b.linear(f"{name}.fc1_latent_proj", width, b.hidden, bias=bias)
    from_latent = b.linear(f"{name}.fc2_latent_proj", b.hidden, width, bias=bias)
    return replace(experts, to_latent=to_latent, from_latent=from_latent)


# The list of layers decides their number, and transformers saves no num_hidden_layers.
_DEFAULTS = {"num_hidden_layers": 1, "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128}
_DEFAULTS |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
_DEFAULTS |= {"use_conv_bias": True, "intermediate_size": 21504, "n_routed_experts": 8, "num_experts_per_tok": 2}
_DEFAULTS |= {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "norm_topk_prob": True}
FAMILIES = {"nemotron_h": Family("NemotronHForCausalLM", nemotron_h, _DEFAULTS)}
