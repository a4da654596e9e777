"""DistilBERT: BERT under other names, with no segments, and with a ReLU in its head."""

from tsllm.models.blocks import Layer
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, Encoder, EncoderBuilder


def distilbert(b: EncoderBuilder) -> Description:
    b.config.require("layer_norm_eps", 1e-12)  # transformers has no key for it
    b.config.ignore("sinusoidal_pos_embds")  # that table is in the checkpoint too
    layers = (_layer(b, f"transformer.layer.{index}") for index in range(b.num_layers))
    return b.encoder(layers, positions=b.position_table(), scorer=b.scorer("pre_classifier", "classifier", "ReLU"))


def _layer(b: EncoderBuilder, name: str) -> Layer:
    attention = b.self_attention(b.projections(f"{name}.attention", "q_lin", "k_lin", "v_lin", "out_lin"))
    mlp = b.plain_mlp(f"{name}.ffn.lin1", f"{name}.ffn.lin2", "hidden_dim", "activation")
    return b.post_norm_layer(attention, f"{name}.sa_layer_norm", mlp, f"{name}.output_layer_norm")


_DEFAULTS = DEFAULTS | {"num_hidden_layers": 6, "hidden_dim": 3072, "activation": "gelu"}
_ALIASES = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
ENCODERS = {"distilbert": Encoder("distilbert.", distilbert, _DEFAULTS, _ALIASES)}
