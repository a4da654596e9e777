"""Tiny random embedders and rerankers, and the real ones."""

import json
import shutil

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from support.models import smol_folder
from tsllm.checkpoints.hub.sources import find_checkpoint

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
GRANITE, MPNET = "ibm-granite/granite-embedding-small-english-r2", "sentence-transformers/all-mpnet-base-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

SIZES = {"hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 30522, "max_position_embeddings": 600}
DECODER = {"num_key_value_heads": 2, "head_dim": 10, "pad_token_id": 0}
GEMMA2 = DECODER | {"sliding_window": 12, "global_head_dim": 20, "hidden_size_per_layer_input": 8, "embedding_dim": 40}
OPTIONS = {
    "bert": {},
    "camembert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 24},
    "distilbert": {"hidden_dim": 50},
    "mpnet": {},
    "modernbert": {"pad_token_id": 0, "local_attention": 16, "classifier_pooling": "mean"},
    "nomic_bert": {},
    "gte": {},
    "embedding_gemma2_text": GEMMA2,
    "gemma3_text": DECODER | {"use_bidirectional_attention": True, "sliding_window": 24, "sliding_window_pattern": 2},
    "electra": {"embedding_size": 24},
}
NATIVE = list(OPTIONS)[:-1]

LONG = "The river runs past the old stone bridge and into the valley. " * 60
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "  Ünïcode, CAPITALS and\ttabs: 日本語 🙂 ",
    "a",
    "New York City is famous for the Metropolitan Museum of Art. " * 18,
    "In 2014, the city state Berlin had 37,368 live births, a record number since 1991.",
]


def save_embedder(folder, family, *, scores=False, **changes):
    """With BERT's tokenizer, which gives token types only to models that have two."""
    config = AutoConfig.for_model(family, **SIZES | OPTIONS[family] | ({"num_labels": 1} if scores else {}) | changes)
    torch.manual_seed(0)
    model = (AutoModelForSequenceClassification if scores else AutoModel).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm.weight" in name.lower() and family != "gemma3_text" else 0, 0.2)
            if family == "embedding_gemma2_text" and "q_norm" in name:  # nothing else scales its scores
                parameter *= len(parameter) ** -0.5
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.normal_(1, 0.2)
    model.save_pretrained(folder)
    shutil.copyfile(find_checkpoint(MINILM).folder / "tokenizer.json", folder / "tokenizer.json")
    names = [
        "input_ids",
        "attention_mask",
        *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1 and "roberta" not in family),
    ]
    tokenizer = {"tokenizer_class": "BertTokenizer", "model_max_length": 560, "model_input_names": names}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def save_decoder(folder, template=None, *, scores=False):
    """With SmolLM2's tokenizer, whose padding token is the one that ends a turn."""
    save_embedder(folder, "qwen3", scores=scores, vocab_size=49152, pad_token_id=2)
    shutil.copyfile(smol_folder() / "tokenizer.json", folder / "tokenizer.json")
    config = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|im_end|>", "model_max_length": 200}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return str(folder)


def save_sentence_model(folder, family="bert", mode="mean", *, after=(), pools_prompt=True, **options):
    transformer = modules.Transformer(str(save_embedder(folder / "bare", family)))
    pooling = modules.Pooling(40, mode, include_prompt=pools_prompt)
    model = SentenceTransformer(modules=[transformer, pooling, *after], device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def in_order(ranked):
    return [each.relevance_score for each in sorted(ranked)]
