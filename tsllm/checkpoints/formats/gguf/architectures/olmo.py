"""OLMo 2, and OLMo 3, which has sliding windows."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.source import FULL, SLIDING, Json, Source


def _olmo2(s: Source) -> Json:
    if not s.keys.get("attention.sliding_window"):
        return decoder(s, {"model_type": "olmo2"})
    theta = s.keys.get("rope.freq_base_swa", s.rope()["rope_theta"])
    ropes = {FULL: s.rope(), SLIDING: {"rope_type": "default", "rope_theta": theta}}
    config = {"model_type": "olmo3", "layer_types": s.layer_types(4), "rope_parameters": ropes}
    return decoder(s, config | s.taken(sliding_window="attention.sliding_window"))


ARCHITECTURES = {"olmo2": Architecture(_olmo2)}
