"""BERT, and RoBERTa with its multilingual forms, which number their positions from the padding token's id on."""

from typing import Any

from tsllm.models.blocks import Layer
from tsllm.models.description import Description
from tsllm.models.encoders.builder import DEFAULTS, Encoder, EncoderBuilder


def bert(b: EncoderBuilder) -> Description:
    return _encoder(b, scorer=b.scorer("bert.pooler.dense", "classifier"))


def roberta(b: EncoderBuilder) -> Description:
    padding = b.config.size("pad_token_id", least=0, most=b.max_positions - 2)
    scorer = b.scorer("classifier.dense", "classifier.out_proj")
    return _encoder(b, scorer=scorer, first_position=padding + 1)


def _encoder(b: EncoderBuilder, **fields: Any) -> Description:
    b.config.require("position_embedding_type", "absolute")
    layers = (_layer(b, f"encoder.layer.{index}") for index in range(b.num_layers))
    return b.encoder(layers, positions=b.position_table(), segments=b.segment_table(), **fields)


def _layer(b: EncoderBuilder, name: str) -> Layer:
    matrices = b.projections(f"{name}.attention", "self.query", "self.key", "self.value", "output.dense")
    mlp = b.plain_mlp(f"{name}.intermediate.dense", f"{name}.output.dense")
    first, second = f"{name}.attention.output.LayerNorm", f"{name}.output.LayerNorm"
    return b.post_norm_layer(b.self_attention(matrices), first, mlp, second)


_ROBERTA = Encoder(
    "roberta.", roberta, DEFAULTS | {"pad_token_id": 1}, unnumbered_token=lambda config: config.get("pad_token_id", 1)
)
ENCODERS = {
    "bert": Encoder("bert.", bert, DEFAULTS),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
}
