"""The shape of a Llama, Mistral, Qwen2 or Qwen3 model, and the tensors that it must have.

This reads config.json as transformers does, without the seconds that importing its models takes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tsllm.checkpoints.rope import Rope, read_rope
from tsllm.errors import ModelError, UnsuitedError, shown
from tsllm.native.abi import Matrix, Norm

_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# By model_type: the class, and what transformers assumes where config.json is silent.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}
MAX_SIZE = 1 << 24
MAX_LAYERS = 1024


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layer: int
    kind: Matrix | Norm  # a one-dimensional parameter of a Matrix kind is its bias

    @property
    def is_embedding(self) -> bool:
        return self.kind is Matrix.EMBEDDING or self.kind is Matrix.HEAD


@dataclass(frozen=True)
class LlamaShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    norm_eps: float
    rope: Rope
    windows: tuple[int, ...]  # for each layer; 0 for none
    biased: frozenset[Matrix]
    qk_norm: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "LlamaShape":
        try:
            family = _family(config)
            return cls._read(family, _FAMILIES[family][1] | dict(config))
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"config.json has no {error}.") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ModelError(f"config.json has a value that cannot be used: {error}.") from None

    @classmethod
    def _read(cls, family: str, config: Mapping[str, Any]) -> "LlamaShape":
        def size(key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
            value = config[key] if default is None else config.get(key) or default
            if type(value) is not int or not 0 < value <= most:
                raise ValueError(f"{key} is {shown(value)}, not a whole number from 1 to {most}")
            return value

        layers, hidden = size("num_hidden_layers", most=MAX_LAYERS), size("hidden_size")
        heads = size("num_attention_heads")
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads or head_dim % 2:
            raise ValueError(f"{heads} heads of size {head_dim} cannot share {kv_heads} rotary KV heads")
        biased = {Matrix.Q, Matrix.K, Matrix.V} if family == "qwen2" else set()
        if family in ("llama", "qwen3") and config.get("attention_bias"):
            biased = {Matrix.Q, Matrix.K, Matrix.V, Matrix.O}
        if family == "llama" and config.get("mlp_bias"):
            biased |= {Matrix.GATE, Matrix.UP, Matrix.DOWN}
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=size("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab=size("vocab_size"),
            tied=bool(config.get("tie_word_embeddings")),
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            rope=read_rope(config, head_dim, size("max_position_embeddings", most=1 << 30)),
            windows=_windows(family, config, layers),
            biased=frozenset(biased),
            qk_norm=family == "qwen3",
        )

    def parameters(self) -> Iterator[Parameter]:
        hidden, inner = self.hidden, self.intermediate
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield Parameter("model.embed_tokens.weight", (self.vocab, hidden), 0, Matrix.EMBEDDING)
        parts: dict[str, tuple[tuple[int, ...], Matrix | Norm]] = {
            "input_layernorm": ((hidden,), Norm.ATTENTION),
            "self_attn.q_proj": ((q, hidden), Matrix.Q),
            "self_attn.k_proj": ((kv, hidden), Matrix.K),
            "self_attn.v_proj": ((kv, hidden), Matrix.V),
            "self_attn.o_proj": ((hidden, q), Matrix.O),
            "post_attention_layernorm": ((hidden,), Norm.MLP),
            "mlp.gate_proj": ((inner, hidden), Matrix.GATE),
            "mlp.up_proj": ((inner, hidden), Matrix.UP),
            "mlp.down_proj": ((hidden, inner), Matrix.DOWN),
        }
        if self.qk_norm:
            parts |= {"self_attn.q_norm": ((self.head_dim,), Norm.Q), "self_attn.k_norm": ((self.head_dim,), Norm.K)}
        for layer in range(self.layers):
            for name, (shape, kind) in parts.items():
                yield Parameter(f"model.layers.{layer}.{name}.weight", shape, layer, kind)
                if isinstance(kind, Matrix) and kind in self.biased:
                    yield Parameter(f"model.layers.{layer}.{name}.bias", shape[:1], layer, kind)
        yield Parameter("model.norm.weight", (hidden,), 0, Norm.FINAL)
        if not self.tied:
            yield Parameter("lm_head.weight", (self.vocab, hidden), 0, Matrix.HEAD)


def _family(config: Mapping[str, Any]) -> str:
    family, classes = config.get("model_type"), config.get("architectures") or []
    if family not in _FAMILIES or any(name != _FAMILIES[family][0] for name in classes):
        raise UnsuitedError(f"{shown(classes[0] if classes else family)} is not Llama, Mistral, Qwen2 or Qwen3")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise UnsuitedError(f"its activation is {shown(activation)}, not silu")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise UnsuitedError("it brings code of its own")
    if config.get("is_causal") is False or config.get("per_layer_config"):
        raise UnsuitedError("it has is_causal false or a per_layer_config")
    return str(family)


def _windows(family: str, config: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    used = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    window = min(int(config["sliding_window"] or 0), 1 << 30) if used else 0
    kinds = config.get("layer_types") if family != "llama" else None
    if kinds is None:
        first = 0 if family == "mistral" else config.get("max_window_layers", 0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise UnsuitedError(f"its layer_types are {shown(kinds)}")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
