"""Tiny encoders, and the GGUF files that llama.cpp's converter made of them, recorded as in gguf_samples.py."""

import json
import tempfile
from pathlib import Path

import gguf
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    BertTokenizer,
    GPT2Tokenizer,
    TokenizersBackend,
)

from support.gguf_samples import file_name, pack, with_fixed_weights

RECORDED = Path(__file__).with_suffix(".tar.xz")
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"max_position_embeddings": 2048, "pad_token_id": 0}
_MODERN = {"local_attention": 8, "num_hidden_layers": 4}
_MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
_GEMMA = {"num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8}
SAMPLES = {
    "bert": {},
    "distilbert": {"hidden_dim": 64},
    "nomic_bert": {},
    "modernbert": _MODERN,
    "modernbert reranker": _MODERN | {"num_labels": 1, "classifier_activation": "silu", "classifier_pooling": "cls"},
    "gemma3_text": _GEMMA | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 16},
    "embedding_gemma2_text": _GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 32, "embedding_dim": 32},
}
# The converter reads these keys, which Nomic's own files have.
_NOMIC = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
}
_NOMIC |= dict.fromkeys(("causal", "prenorm", "rotary_emb_interleaved"), False)
_NOMIC |= dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = [*map(chr, range(0x21, 0x7F))]


def _wordpiece():
    tokens = [*_SPECIAL, *_LETTERS, *(f"##{letter}" for letter in _LETTERS), "the", "##ing", "##in"]
    return BertTokenizer({token: index for index, token in enumerate(tokens)})


def _byte_level():
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ã", "©")]
    tokens = [*_SPECIAL, *_LETTERS, "Ġ", "Ã", "©", *map("".join, merges)]
    names = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), _SPECIAL, strict=True))
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = GPT2Tokenizer(vocab, merges, bos_token=None, eos_token=None, **names).backend_tokenizer
    backend.normalizer = normalizers.NFC()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
    )
    return TokenizersBackend(tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names)


def save_sample(folder, name):
    """An embedder is saved by sentence-transformers, and a reranker by transformers."""
    family, _, is_reranker = name.partition(" ")
    tokenizer = _wordpiece() if family in ("bert", "distilbert", "nomic_bert") else _byte_level()
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **_SIZES | SAMPLES[name])
    model = with_fixed_weights((AutoModelForSequenceClassification if is_reranker else AutoModel).from_config(config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if is_reranker:
        return folder
    parts = [modules.Transformer(str(folder)), modules.Pooling(32, "cls" if family == "modernbert" else "mean")]
    if family == "gemma3_text":
        linear = {"bias": False, "activation_function": torch.nn.Identity()}
        weights = model.layers[0].mlp.up_proj.weight.data, model.layers[0].mlp.down_proj.weight.data
        parts += [modules.Dense(*each.shape[::-1], init_weight=each.clone(), **linear) for each in weights]
    SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").save(
        str(folder / "whole"), create_model_card=False
    )
    if family == "nomic_bert":
        path = folder / "whole" / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | _NOMIC))
    return folder / "whole"


def _convert(folder, path):
    from conversion import get_model_class
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "modern-bert"  # it knows tokenizers by a hash of their ids
    name = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    converter = get_model_class(name.replace("Gemma2Text", "Gemma2"))
    if "Gemma2" in name:
        converter.set_vocab = TextModel._set_vocab_gpt2
    options = {"eager": True, "model_name": "sample", "sentence_transformers_dense_modules": True}
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, path, **options).write()
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pack(
            RECORDED,
            [_convert(save_sample(Path(scratch, name), name), Path(scratch, file_name(name))) for name in SAMPLES],
        )
