"""csrc/blocks.h in ctypes."""

import ctypes
from ctypes import c_float, c_int32, c_void_p
from typing import Any


def _structure(name: str, *groups: tuple[Any, str]) -> Any:
    """A C structure. Each group is a type, and the names of consecutive fields that have it."""
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


Vector = _structure("Vector", (ctypes.POINTER(c_float), "data"), (c_int32, "size"))
Norm = _structure("Norm", (Vector, "weight"), (c_float, "eps"))
Wiring = _structure("Wiring", (Norm, "norm"), (c_int32, "input output accumulate"), (c_float, "scale"))
Activation = _structure("Activation", (c_float, "linear cubic limit up_offset"), (c_int32, "exact_gelu squared_relu"))
Filter = _structure("Filter", (Vector, "taps bias"), (c_int32, "width"))
Rope = _structure("Rope", (Vector, "frequencies"), (c_int32, "distance"), (c_float, "scale"), (Vector, "axes"))
Router = _structure(
    "Router",
    (c_void_p, "projection"),
    (Norm, "norm"),
    (Vector, "choice_bias expert_scale"),
    (c_int32, "top_k sigmoid normalize groups top_groups group_best"),
)

Embed = _structure(
    "Embed", (c_void_p, "table"), (c_int32, "output"), (c_float, "scale"), (Vector, "positions segments")
)
AddGiven = _structure("AddGiven", (c_int32, "stream part"))
LayerNorm = _structure("LayerNorm", (Vector, "weight bias"), (c_float, "eps"), (c_int32, "stream source"))
Indexer = _structure(
    "Indexer",
    (c_void_p, "query key"),
    (Norm, "query_norm key_norm"),
    (c_void_p, "cache"),
    (c_int32, "blocks heads head_dim group_size top_groups"),
)
Attention = _structure(
    "Attention",
    (Wiring, "wiring"),
    (c_void_p, "query key out value gate"),
    (Norm, "query_norm key_norm value_norm"),
    (Vector, "sinks"),
    (c_void_p, "cache"),
    (c_int32, "layer group window rope"),
    (c_float, "scale softcap growth"),
    (c_int32, "growth_period looks_ahead radius"),
    (Vector, "position_bias"),
    (Indexer, "indexer"),
)
LatentAttention = _structure(
    "LatentAttention",
    (Wiring, "wiring"),
    (c_void_p, "query_down query latent key_up value_up out"),
    (Norm, "query_norm latent_norm"),
    (c_void_p, "cache"),
    (c_int32, "layer group rope interleaved rank rope_dim nope_dim value_dim"),
    (c_float, "scale growth"),
    (c_int32, "growth_period"),
)
Mlp = _structure("Mlp", (Wiring, "wiring"), (c_void_p, "gate up down output_gate"), (Activation, "activation"))
Experts = _structure(
    "Experts",
    (Wiring, "wiring"),
    (Router, "router"),
    (c_void_p, "gate up down to_latent from_latent"),
    (Activation, "activation"),
)
ShortConv = _structure("ShortConv", (Wiring, "wiring"), (c_void_p, "in_gate out_gate value out"), (Filter, "filter"))
DeltaRule = _structure(
    "DeltaRule",
    (Wiring, "wiring"),
    (c_void_p, "qkv gate decay strength out"),
    (Filter, "filter"),
    (Vector, "log_rate decay_bias"),
    (Norm, "out_norm"),
    (c_int32, "key_heads value_heads key_dim value_dim sigmoid_gate"),
)
Mamba2 = _structure(
    "Mamba2",
    (Wiring, "wiring"),
    (c_void_p, "gate xbc step out"),
    (Filter, "filter"),
    (Vector, "log_rate step_bias skip"),
    (Norm, "out_norm"),
    (c_int32, "heads head_dim groups state_dim"),
    (c_float, "min_step max_step"),
)
LayerInput = _structure(
    "LayerInput",
    (Wiring, "wiring"),
    (c_void_p, "gate out context table"),
    (Norm, "context_norm"),
    (Activation, "activation"),
    (c_int32, "source first_column"),
    (c_float, "context_scale table_scale mix_scale"),
)
ExpandStreams = _structure("ExpandStreams", (c_int32, "input streams"))
HyperConnection = _structure("HyperConnection", (Norm, "norm"), (c_void_p, "down up inject"), (c_int32, "output"))
InjectStreams = _structure("InjectStreams", (c_int32, "input"))
NgramEmbedding = _structure(
    "NgramEmbedding",
    (c_void_p, "table key value multipliers head_sizes head_offsets"),
    (Norm, "key_norm query_norm filter_norm"),
    (Filter, "filter"),
    (c_int32, "dilation ngram_size heads boundary"),
)
KeepWanted = _structure("KeepWanted", (c_int32, "streams"))
Head = _structure("Head", (c_void_p, "projection"), (Norm, "norm"), (c_int32, "input"), (c_float, "scale softcap"))

# In the order of tsllm_block_kind.
KINDS = (
    Embed,
    Wiring,
    Attention,
    LatentAttention,
    Mlp,
    Experts,
    ShortConv,
    DeltaRule,
    LayerInput,
    KeepWanted,
    Head,
    LayerNorm,
    AddGiven,
    Mamba2,
    ExpandStreams,
    HyperConnection,
    InjectStreams,
    NgramEmbedding,
)
