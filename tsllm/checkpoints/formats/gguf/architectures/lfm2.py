"""LFM2."""

from tsllm.checkpoints.formats.gguf.architecture import SIDES, Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import Json, Source, kinds

_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"ffn_{side}": f"feed_forward.{name}" for side, name in zip(SIDES, ("w1", "w3", "w2"), strict=True)},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
}


def _lfm2(s: Source) -> Json:
    s.keys.require("attention.sliding_window", 0)
    config = {
        "model_type": "lfm2",
        "layer_types": kinds([not heads for heads in s.each("attention.head_count_kv")], "conv"),
        "norm_eps": s.keys["attention.layer_norm_rms_epsilon"],
        "rms_norm_eps": ...,
        "conv_L_cache": s.keys["shortconv.l_cache"],
        "conv_bias": s.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }
    return decoder(s, config)


ARCHITECTURES = {"lfm2": Architecture(_lfm2, _NAMES, {"token_embd_norm": "model.embedding_norm"})}
