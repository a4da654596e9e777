"""Mistral, Ministral, Ministral 3 and Mixtral."""

from tsllm.models.builder import Builder, Family
from tsllm.models.description import Description
from tsllm.models.rope import read_rope, rope_options

MIXTRAL_RENAMES = ((".block_sparse_moe.", ".mlp."),)


def mistral(b: Builder) -> Description:
    rope, windows = b.rope(), b.windows(b.window(), lambda i: True)
    return b.description(
        b.layer(i, b.attention(i, rope, window=window), b.mlp(f"layers.{i}.mlp")) for i, window in enumerate(windows)
    )


def ministral3(b: Builder) -> Description:
    options = rope_options(b.config)
    growth = float(options.pop("llama_4_scaling_beta"))
    period = int(options["original_max_position_embeddings"])
    rope, window = read_rope(options, b.head_dim, b.max_positions), b.window()
    return b.description(
        b.layer(i, b.attention(i, rope, window=window, growth=growth, growth_period=period), b.mlp(f"layers.{i}.mlp"))
        for i in range(b.num_layers)
    )


def mixtral(b: Builder) -> Description:
    rope, window, size = b.rope(), b.window(), b.config.size("intermediate_size")
    count_key = b.config.either("num_local_experts", "num_experts")
    layers = []
    for i in range(b.num_layers):
        experts = b.experts(f"layers.{i}.mlp.experts", b.router(f"layers.{i}.mlp.gate", count_key), size)
        layers.append(b.layer(i, b.attention(i, rope, window=window), experts))
    return b.description(layers, renames=MIXTRAL_RENAMES)


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}

FAMILIES = {
    "mistral": Family("MistralForCausalLM", mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral": Family("MinistralForCausalLM", mistral, _MISTRAL | {"sliding_window": 4096}),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        ministral3,
        _MISTRAL | {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": _YARN},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        mixtral,
        _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
}
