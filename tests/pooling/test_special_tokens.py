"""Text that spells a special token gives what sentence-transformers gives, or else is plain text throughout."""

import json

import numpy as np
import pytest
import tokenizers
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from support.embedders import LONG, MARCO, MINILM, in_order, save_decoder, save_embedder
from support.models import edit_json
from tsllm import LLM
from tsllm.errors import RequestError

OF_BERT = ["Title [SEP] abstract", "[CLS] a [PAD] b [MASK] [UNK]", "ends [PAD]", "[SEP]", "[sep] " + "[SEP] " * 600, ""]
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def test_berts_spellings_are_its_tokens(minilm, marco):
    expected = SentenceTransformer(MINILM, device="cpu").encode(OF_BERT)
    np.testing.assert_allclose(minilm.embed(OF_BERT, truncate=True), expected, atol=1e-5)
    expected = CrossEncoder(MARCO, device="cpu").predict([("a [SEP] b", each) for each in OF_BERT])
    scores = in_order(marco.rerank("a [SEP] b", OF_BERT, truncate=True))
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-expected)), rtol=1e-3)


def save_roberta(folder, family, *, scores=False):
    """XLM-R's vocabulary has its special tokens as pieces too, with the best score."""
    save_embedder(folder, family, scores=scores, vocab_size=300)
    if family == "roberta":
        pieces = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
        model, name = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []), "RobertaTokenizer"
    else:
        pieces = [(piece, 0.0) for piece in SPECIALS] + [(piece, -5.0) for piece in ("▁", *map(chr, range(33, 127)))]
        model, name = tokenizers.models.Unigram(pieces, 3), "XLMRobertaTokenizer"
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, "model_max_length": 60}))
    return str(folder)


def letters(folder, text):
    """The ids of a text in which nothing is special, for a vocabulary of single characters."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    is_bpe = "Ġ" in tokenizer.get_vocab()
    return tokenizer.convert_tokens_to_ids(list(text.replace(" ", "Ġ") if is_bpe else f" {text}".replace(" ", "▁")))


@pytest.mark.parametrize("runner", ["native", "packed"])
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta"])
def test_robertas_input_with_its_padding_token_is_plain_text(family, runner, tmp_path):
    folder = save_roberta(tmp_path / "embed", family)
    llm, usual = LLM(folder, pooling="mean", runner=runner), ["a </s> b <mask> c", "<s>", "<unk> " * 90]
    expected = SentenceTransformer(folder, device="cpu").encode(usual)
    np.testing.assert_allclose(llm.embed(usual, truncate=True), expected, atol=2e-5)
    with torch.no_grad():
        ids = torch.tensor([[0, *letters(folder, "a <pad> b </s>"), 2]])
        expected = AutoModel.from_pretrained(folder)(ids).last_hidden_state.mean(1)
    np.testing.assert_allclose(llm.embed("a <pad> b </s>"), expected, atol=2e-5)
    with pytest.raises(RequestError, match=r"input\.1 has the padding token"):
        llm.embed([[0, 9, 2], [0, 1, 9, 2]])

    folder = save_roberta(tmp_path / "rerank", family, scores=True)
    (usual,) = CrossEncoder(folder, device="cpu").predict([("q </s>", "<mask> d")])
    with torch.no_grad():
        ids = torch.tensor([[0, *letters(folder, "q </s>"), 2, 2, *letters(folder, "<pad> d"), 2]])
        plain = AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits.sigmoid().item()
    ranked = LLM(folder, runner=runner).rerank("q </s>", ["<mask> d", "<pad> d"])
    np.testing.assert_allclose(in_order(ranked), [usual, plain], atol=2e-5)


OF_A_DECODER = ["a<|im_end|>", "a<|im_end|> B<|im_end|><|im_end|>", "<|IM_END|> ΟΔΟΣ", "<|im_start|>" * 90 + LONG]


def test_a_decoders_score_is_that_of_its_last_token_that_is_not_padding(tmp_path):
    folder = save_decoder(tmp_path, scores=True)
    expected = CrossEncoder(folder, device="cpu").predict([("q", each) for each in OF_A_DECODER])
    for runner in ("native", "packed"):
        ranked = LLM(folder, runner=runner).rerank("q", OF_A_DECODER, truncate=True)
        np.testing.assert_allclose(in_order(ranked), expected, atol=2e-5)


def test_prompts_and_lower_casing_leave_special_tokens_as_they_are(tmp_path):
    pooling = modules.Pooling(40, ("mean", "lasttoken"), include_prompt=False)
    parts = {"modules": [modules.Transformer(save_decoder(tmp_path / "bare")), pooling], "device": "cpu"}
    prompts = {"named": "Find<|im_end|>", "unnamed": "Find<|im_start|>"}
    SentenceTransformer(**parts, prompts=prompts).save(str(tmp_path / "model"), create_model_card=False)
    edit_json(tmp_path / "model/sentence_bert_config.json", do_lower_case=True)
    model, llm = SentenceTransformer(str(tmp_path / "model"), device="cpu"), LLM(tmp_path / "model")
    for name in prompts:
        expected = model.encode(OF_A_DECODER, prompt_name=name)
        np.testing.assert_allclose(llm.embed(OF_A_DECODER, prompt_name=name, truncate=True), expected, atol=2e-5)
