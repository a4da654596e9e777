"""Phi-3, which keeps its matrices fused."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.rope import trained_length
from tsllm.checkpoints.formats.gguf.source import Json, Source
from tsllm.errors import ModelError


def _phi3(s: Source) -> Json:
    if (rope := s.rope())["rope_type"] not in ("default", "longrope"):  # which are all that transformers' Phi-3 has
        raise ModelError(f"The GGUF file's RoPE scaling is of the type {rope['rope_type']}, which Phi-3 cannot have.")
    trained = trained_length(s.keys)
    window = s.keys.get("attention.sliding_window") or None
    config = {"original_max_position_embeddings": trained, "rope_parameters": rope, "sliding_window": window}
    return decoder(s, config | {"model_type": "phi3"}, rotates_a_part=True)


ARCHITECTURES = {"phi3": Architecture(_phi3, {"ffn_up": "mlp.gate_up_proj"}, layer_steps=())}
