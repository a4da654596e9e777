"""The native encoders beyond BERT: as they are published, at their full lengths, and against transformers itself."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from support.config_reads import INERT, keys_of_transformers, keys_of_tsllm
from support.embedders import GRANITE, LONG, MPNET, TEXTS, cosines, save_embedder
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.blocks import PositionBias
from tsllm.models.registry import describe
from tsllm.settings import Settings

FAMILIES = ["distilbert", "mpnet", "modernbert", "nomic_bert", "gte", "gemma3_text", "embedding_gemma2_text"]

# The keys of nomic-embed-text-v1.5 and gte-multilingual-base that are not transformers', at a tiny size.
NOMIC = {"model_type": "nomic_bert", "architectures": ["NomicBertModel"], "vocab_size": 30522, "type_vocab_size": 2}
NOMIC |= {"n_embd": 40, "n_head": 4, "n_inner": 50, "n_layer": 2, "n_positions": 8192, "max_trained_positions": 2048}
NOMIC |= {"activation_function": "swiglu", "layer_norm_epsilon": 1e-12, "causal": False, "prenorm": False}
NOMIC |= {"rotary_emb_base": 300, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "use_flash_attn": True}
NOMIC |= {"rotary_emb_scale_base": None, "rotary_scaling_factor": None, "use_rms_norm": False, "parallel_block": False}
NOMIC |= {"mlp_fc1_bias": False, "mlp_fc2_bias": False, "qkv_proj_bias": False, "pad_vocab_size_multiple": 64}
NOMIC["auto_map"] = {
    "AutoConfig": "nomic-ai/nomic-bert-2048--configuration_hf_nomic_bert.NomicBertConfig",
    "AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel",
}
NEW = {"model_type": "new", "architectures": ["NewModel"], "vocab_size": 30522, "type_vocab_size": 1, "pack_qkv": True}
NEW |= {"hidden_size": 40, "num_attention_heads": 4, "intermediate_size": 50, "num_hidden_layers": 2}
NEW |= {"max_position_embeddings": 8192, "rope_scaling": {"factor": 8.0, "type": "ntk"}, "rope_theta": 20000}
NEW |= {"layer_norm_type": "layer_norm", "position_embedding_type": "rope", "unpad_inputs": False}
NEW |= {"logn_attention_clip1": False, "logn_attention_scale": False, "use_memory_efficient_attention": False}
NEW["auto_map"] = {
    "AutoConfig": "Alibaba-NLP/new-impl--configuration.NewConfig",
    "AutoModel": "Alibaba-NLP/new-impl--modeling.NewModel",
}
# The same ropes, as transformers' own classes take them.
ROPES = {
    "nomic_bert": {"rope_type": "default", "rope_theta": 300.0},
    "gte": {"rope_type": "linear", "rope_theta": 160000.0, "factor": 8 ** (2 / 10)},
}


def token_ids(*lengths):
    return [np.random.default_rng(length).integers(5, 30000, length).tolist() for length in lengths]


def embed_ids(llm, texts):
    poolings = llm.model.embedder.texts(texts)
    llm._run(poolings)
    return np.stack([each.vector() for each in poolings])


@torch.no_grad()
def mean_states(folder, texts):
    model = AutoModel.from_pretrained(folder)
    return np.stack([model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in texts])


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_is_close_to_the_reference_and_the_same_bits_in_any_batch(family, tmp_path):
    save_embedder(tmp_path, family)
    texts, settings = (
        token_ids(1, 2, 17, 300, 33, 590),
        {"pooling": "mean", "quantization": "int8", "max_model_len": 598},
    )
    llm = LLM(tmp_path, runner="native", **settings)
    together = embed_ids(llm, texts)
    np.testing.assert_array_equal(together, np.concatenate([embed_ids(llm, [ids]) for ids in texts]))
    assert cosines(together, embed_ids(LLM(tmp_path, runner="reference", **settings), texts)).min() > 0.999


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "local_attention": 7}),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"], "hidden_activation": "silu"}),
        ("gte", {"type_vocab_size": 0}),
        ("gemma3_text", {"sliding_window": 9, "query_pre_attn_scalar": 7}),
        ("embedding_gemma2_text", {"embedding_dim": 70, "attention_bias": True, "num_global_key_value_heads": 4}),
    ],
)
def test_options(family, options, tmp_path):
    save_embedder(tmp_path, family, **options)
    texts, llm = token_ids(3, 70), LLM(tmp_path, pooling="mean", runner="native")
    np.testing.assert_allclose(embed_ids(llm, texts), mean_states(tmp_path, texts), atol=2e-5)


@pytest.mark.parametrize("family", ["modernbert", pytest.param("gte", marks=pytest.mark.large)])
def test_a_text_of_the_full_length(family, tmp_path):
    save_embedder(tmp_path, family, max_position_embeddings=8192, num_attention_heads=1)
    texts, llm = token_ids(8192, 5), LLM(tmp_path, pooling="mean", runner="native", max_model_len=8192)
    np.testing.assert_allclose(embed_ids(llm, texts), mean_states(tmp_path, texts), atol=2e-5)


@pytest.mark.parametrize(("family", "published"), [("nomic_bert", NOMIC), ("gte", NEW)])
def test_a_model_with_its_publishers_keys_names_and_code(family, published, tmp_path):
    folder = save_embedder(tmp_path / "model", family, rope_parameters=ROPES[family])
    expected = LLM(folder, pooling="mean", runner="packed").embed(TEXTS)
    assert any("Wqkv" in name or "qkv_proj" in name for name in load_file(folder / "model.safetensors"))
    (folder / "config.json").write_text(json.dumps(published))
    archive = Build(Recipe(str(folder), "m", store=tmp_path, settings=Settings(pooling="mean"))).write()
    for llm in (LLM(folder, pooling="mean"), LLM(archive)):
        assert llm.model.runner_name == "native"
        np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=2e-5)
    assert describe(published, task="embed").max_positions == 8192


def test_gtes_published_reranker(tmp_path):
    save_embedder(tmp_path, "gte", scores=True, rope_parameters=ROPES["gte"])
    expected, path = LLM(tmp_path, runner="packed").rerank(TEXTS[0], TEXTS), tmp_path / "model.safetensors"
    tensors = {name.removeprefix("gte.").removeprefix("new."): tensor for name, tensor in load_file(path).items()}
    save_file({"new." * ("classifier" not in name) + name: tensor for name, tensor in tensors.items()}, path)
    own = {"architectures": ["NewForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    (tmp_path / "config.json").write_text(json.dumps(NEW | own))
    np.testing.assert_allclose(LLM(tmp_path).rerank(TEXTS[0], TEXTS), expected, atol=2e-5)


def test_embedding_gemma2_within_its_multimodal_model(tmp_path):
    save_embedder(tmp_path, "embedding_gemma2_text")
    text = json.loads((tmp_path / "config.json").read_text())
    expected, path = mean_states(tmp_path, token_ids(40)), tmp_path / "model.safetensors"
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(path).items()}
    save_file(tensors | {"embed_vision.embedding_projection.weight": torch.ones(40, 8)}, path)
    config = {"model_type": "embedding_gemma2", "architectures": ["EmbeddingGemma2Model"], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = LLM(tmp_path, pooling="mean", runner="native")
    np.testing.assert_allclose(embed_ids(llm, token_ids(40)), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (NOMIC | {"prenorm": True}, "prenorm"),
        (NOMIC | {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        (NOMIC | {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        (NOMIC | {"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        (NEW | {"logn_attention_scale": True}, "logn_attention_scale"),
        (NEW | {"rope_scaling": {"type": "ntk", "factor": 2, "mixed_b": 0.6}}, "mixed_b"),
        ({"model_type": "modernbert", "auto_map": {"AutoModel": "mine.ModernBertModel"}}, "code of its own"),
    ],
)
def test_what_the_blocks_do_not_compute_is_not_native(config, reason):
    with pytest.raises(UnsuitedError, match=reason):
        describe(config, task="embed")


def test_code_that_is_trusted_is_run():
    with pytest.raises(UnsuitedError, match="code of its own"):
        describe(NEW, task="embed", trust_remote_code=True)


def test_a_fused_matrix_of_the_wrong_size_is_an_error(tmp_path):
    path = save_embedder(tmp_path, "nomic_bert") / "model.safetensors"
    save_file({name: tensor[:-1] if "Wqkv" in name else tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ModelError, match="v_proj"):
        LLM(tmp_path, pooling="mean")


@pytest.mark.parametrize("family", ["bert", "roberta", *FAMILIES])
def test_every_key_that_transformers_reads_is_read(family, tmp_path):
    scores = family != "embedding_gemma2_text"
    saved = json.loads((save_embedder(tmp_path, family, scores=scores, vocab_size=9) / "config.json").read_text())
    theirs = keys_of_transformers(saved, AutoModelForSequenceClassification if scores else AutoModel)[1]
    unread = theirs - keys_of_tsllm(saved, task="rerank" if scores else "embed")[1]
    assert {key for key in unread if not INERT.fullmatch(key)} == set()


def test_mpnets_buckets_are_those_of_transformers():
    (bias,) = describe({"model_type": "mpnet", "vocab_size": 9, "max_position_embeddings": 514}, task="embed").parts(
        PositionBias
    )
    assert list(bias.buckets) == MPNetEncoder.relative_position_bucket(torch.arange(-511, 512)).tolist()


@pytest.mark.large
@pytest.mark.parametrize("name", [GRANITE, MPNET])
def test_real_weights(name):
    texts = [*TEXTS, LONG[:1500], "", "cat", "42"]
    expected = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32}).encode(texts)
    with LLM(name, dtype="float32", runner="native") as llm:
        np.testing.assert_allclose(llm.embed(texts), expected, atol=1e-5, rtol=1e-5)
    assert cosines(LLM(name, quantization="int8").embed(texts), expected).min() >= 0.999
