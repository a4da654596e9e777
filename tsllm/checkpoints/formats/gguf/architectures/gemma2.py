"""Gemma 2."""

from tsllm.checkpoints.formats.gguf.architecture import Architecture
from tsllm.checkpoints.formats.gguf.architectures.gemma import NAMES
from tsllm.checkpoints.formats.gguf.configs import decoder
from tsllm.checkpoints.formats.gguf.restoring import norms_minus_one
from tsllm.checkpoints.formats.gguf.source import Json, Source


def _gemma2(s: Source) -> Json:
    """The file does not say how queries are scaled. Only the largest model, of 46 layers, differs from the rest."""
    rope = s.rope()
    s.keys.require("rope.freq_base_swa", rope["rope_theta"])
    scalar = s.keys["embedding_length"] // s.one("attention.head_count") if s.layers == 46 else s.head_dim
    config = {"model_type": "gemma2", "query_pre_attn_scalar": scalar, "rope_parameters": rope}
    if "attention.sliding_window" in s.keys:  # the first files lack it, and the defaults are theirs
        config |= {"layer_types": s.layer_types(2), "sliding_window": s.keys["attention.sliding_window"] or ...}
    return decoder(s, config | s.taken(**{key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}))


ARCHITECTURES = {"gemma2": Architecture(_gemma2, NAMES, model_steps=(norms_minus_one,))}
