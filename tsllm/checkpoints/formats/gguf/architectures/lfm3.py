"""LFM3."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures import lfm2
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.rope import rope_parameters
from tsllm.checkpoints.formats.gguf.source import FULL, SLIDING, Json, Source

_NAMES = {name: new for name, new in lfm2.ARCHITECTURES["lfm2"].layer_names.items() if "self_attn" not in new}
_NAMES |= {"attn_gate": "self_attn.g_proj"}
_NAMES |= {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}


def _lfm3(s: Source) -> Json:
    share = float((s.tensors["rope_freqs.weight"].read_floats() == 1).mean())  # the others are all but infinite
    s.keys.require("rope.scaling.type", "none", "linear")
    ropes = {
        FULL: rope_parameters(s.keys, {}) | {"rope_type": "proportional", "partial_rotary_factor": share},
        SLIDING: {"rope_type": "default", "rope_theta": s.keys["rope.freq_base_swa"]},
    }
    kinds = zip(s.layer_types(0), s.each("attention.head_count_kv"), strict=True)
    config = {
        "model_type": "lfm3",
        "layer_types": [kind if heads else "conv" for kind, heads in kinds],
        "sliding_window": s.keys["attention.sliding_window"],
        "rope_parameters": ropes,
        "norm_eps": s.keys["attention.layer_norm_rms_epsilon"],
        "rms_norm_eps": ...,
        "conv_L_cache": s.keys["shortconv.l_cache"],
        "conv_bias": s.has("shortconv.conv.bias"),
        "use_sandwich_norm": s.has("post_ffw_norm.weight"),
        "use_attention_gate": s.has("attn_gate.weight"),
    }
    return decoder(s, config)


ARCHITECTURES = {"lfm3": Architecture(_lfm3, _NAMES, {"output_norm": "model.embedding_norm"})}
