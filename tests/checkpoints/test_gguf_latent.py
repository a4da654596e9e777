"""llama.cpp's deepseek2 and mistral4."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer

from support.gguf_latent import RECORDED, SAMPLES
from support.gguf_samples import rewrite, round_model, sample_model, unpacked
from support.models import reference_logits
from support.published import IDS, SMALL, assert_as_close_as_int8, logits
from tsllm import LLM
from tsllm.checkpoints.formats.gguf.header import read_header
from tsllm.checkpoints.formats.gguf.vocabulary import write_tokenizer
from tsllm.errors import ModelError


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("latent"))


@pytest.mark.parametrize("name", SAMPLES)
def test_each_family(name, sample, tmp_path):
    with LLM(sample(name), **SMALL) as llm:
        assert llm.model.runner_name == "native"
    expected = reference_logits(sample_model(tmp_path, name, SAMPLES), IDS)
    np.testing.assert_allclose(logits(sample(name), kv_cache_dtype="float32"), expected, atol=2e-3)


def older(source, target, model, kind=None):
    """With attn_kv_b whole, and the sizes of the expanded heads."""
    tensors = {}
    for index, layer in enumerate(model.model.layers):
        whole = layer.self_attn.kv_b_proj.weight.detach().numpy()
        tensors[f"blk.{index}.attn_kv_b.weight"] = (
            (gguf.quantize(whole, kind), kind) if kind else (whole.astype("f2"), None)
        )
        tensors |= {f"blk.{index}.attn_{part}_b.weight": None for part in "kv"}
    sizes = {"key_length": 40, "value_length": 16, "head_count_kv": 4, "key_length_mla": None, "value_length_mla": None}
    return rewrite(
        source, target, kind, keys={f"deepseek2.attention.{k}": v for k, v in sizes.items()}, tensors=tensors
    )


def test_an_older_file_has_the_up_projection_whole(sample, tmp_path):
    model = sample_model(tmp_path / "original", "deepseek_v2", SAMPLES)
    path = older(sample("deepseek_v2"), tmp_path / "older.gguf", model)
    np.testing.assert_array_equal(logits(path), logits(sample("deepseek_v2")))
    path = older(sample("deepseek_v2"), tmp_path / "q.gguf", model, Type.Q4_1)
    round_model(model, Type.Q4_1)
    assert_as_close_as_int8(path, model, tmp_path)


def test_four_bits_with_the_up_projection_split(sample, tmp_path):
    """Its keys are rounded along the other side, so the model takes their values from the file."""
    model = sample_model(tmp_path / "original", "deepseek_v3", SAMPLES)
    path = rewrite(sample("deepseek_v3"), tmp_path / "q.gguf", Type.Q4_0)
    round_model(model, Type.Q4_0)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for index, layer in enumerate(model.model.layers):
        keys = gguf.dequantize(stored[f"blk.{index}.attn_k_b.weight"].data, Type.Q4_0)
        layer.self_attn.kv_b_proj.weight.detach().numpy().reshape(4, 48, 32)[:, :32] = keys.swapaxes(1, 2)
    assert_as_close_as_int8(path, model, tmp_path)


@pytest.mark.parametrize(("key", "value"), [("expert_gating_func", 3), ("attention.temperature_scale", 0.1)])
def test_what_no_family_has_is_refused_by_name(key, value, sample, tmp_path):
    with pytest.raises(ModelError, match=key):
        LLM(rewrite(sample("deepseek_v3"), tmp_path / "model.gguf", keys={f"deepseek2.{key}": value}))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("deepseek-llm", ["it", "'", "s", " camelCase", "中文", " ", *"1234", ".", "py", "\n"]),
        ("deepseek-v3", ["it", "'s", " camelCase", "中文", " ", "123", "4", ".py", "\n"]),
        ("kimi-k2", ["it's", " camel", "Case", "中文", " ", "123", "4", ".py", "\n"]),
    ],
)
def test_their_tokenizers_words(name, words, sample, tmp_path):
    path = rewrite(sample("deepseek_v3"), tmp_path / "model.gguf", keys={"tokenizer.ggml.pre": name})
    write_tokenizer(read_header(path)[0], tmp_path)
    text, splitter = "".join(words), Tokenizer.from_file(str(tmp_path / "tokenizer.json")).pre_tokenizer
    assert [text[slice(*span)] for _, span in splitter.pre_tokenize_str(text)] == words
