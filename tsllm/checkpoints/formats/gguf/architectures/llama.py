"""Llama, and the families that the converter writes in the same way."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import LLAMA_STEPS
from tsllm.checkpoints.formats.gguf.rope import trained_length
from tsllm.checkpoints.formats.gguf.source import Json, Source


def _llama(s: Source) -> Json:
    if s.keys.get("expert_count"):
        return decoder(s, {"model_type": "mixtral"} | s.experts("num_local_experts"))
    return decoder(s, {"model_type": "llama"})


def _mistral3(s: Source) -> Json:
    if not (beta := s.keys.get("attention.temperature_scale")):
        return decoder(s, {"model_type": "mistral", "sliding_window": None})
    more = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": trained_length(s.keys)}
    return decoder(s, {"model_type": "ministral3", "rope_parameters": more | s.rope()})


def _smollm3(s: Source) -> Json:
    rotates = s.keys.get("attention.rope_pattern")
    return decoder(s, {"model_type": "smollm3"} | ({"no_rope_layers": list(map(int, rotates))} if rotates else {}))


ARCHITECTURES = {
    "llama": Architecture(_llama, layer_steps=LLAMA_STEPS),
    "mistral3": Architecture(_mistral3, layer_steps=LLAMA_STEPS),
    "smollm3": Architecture(_smollm3, layer_steps=LLAMA_STEPS),
}
