"""MiniMax-M2."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import Json, Source

_SIGMOID = 2  # as an expert_gating_func


def _minimax_m2(s: Source) -> Json:
    s.keys.require("expert_gating_func", _SIGMOID)
    config = s.experts("num_local_experts") | s.taken(intermediate_size="expert_feed_forward_length")
    return decoder(s, config | {"model_type": "minimax_m2"}, rotates_a_part=True)


ARCHITECTURES = {"minimax-m2": Architecture(_minimax_m2, {"exp_probs_b.bias": "mlp.e_score_correction_bias"})}
