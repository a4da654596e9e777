"""Tiny random language models that rerank by answering yes or no, with SmolLM2's tokenizer."""

import json
import shutil

import torch
from sentence_transformers import CrossEncoder
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.models import ROOT, smol_folder

TEMPLATES = ROOT / "examples" / "rerank_templates"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# As the model card of Qwen3-Reranker puts a pair together.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
_SIZES |= {"num_key_value_heads": 1, "vocab_size": 49152, "max_position_embeddings": 256, "pad_token_id": 0}


def qwen_prompt(query, document, instruction=INSTRUCTION):
    return f"{PREFIX}<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}{SUFFIX}"


def save_language_model(folder, family="qwen3", template=None, **changes):
    """Returns a function from a prompt and some tokens to their logits after it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **_SIZES | changes)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm.weight" in name else 0, 0.2)
    model.save_pretrained(folder)
    shutil.copyfile(smol_folder() / "tokenizer.json", folder / "tokenizer.json")
    config = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|endoftext|>", "bos_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    tokenizer = AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def logits(prompt, *tokens):
        ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
        return model(ids, logits_to_keep=1).logits[0, -1, tokenizer.convert_tokens_to_ids(list(tokens))]

    return logits


def save_as_published(folder):
    """With sentence-transformers' files, as Qwen3-Reranker has them. Returns its folder, its logits, and the model."""
    logits = save_language_model(folder / "bare", template=(TEMPLATES / "qwen3.jinja").read_text())
    model = CrossEncoder(
        str(folder / "bare"), prompts={"query": INSTRUCTION}, default_prompt_name="query", device="cpu"
    )
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", logits, model
