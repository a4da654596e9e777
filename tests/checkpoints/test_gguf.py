"""GGUF files that llama.cpp's converter wrote, quantized by the gguf package."""

import io
import random
import shutil
import struct

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from gguf import GGMLQuantizationType as Type

from support.gguf_samples import (
    FUSED,
    SAMPLES,
    rewrite,
    round_model,
    sample_model,
    sample_tokenizer,
)
from support.models import reference_logits
from support.published import IDS, SMALL, assert_as_close_as_int8, bits_per_weight, build, logits, stored_floats
from tsllm import LLM
from tsllm.checkpoints.formats.gguf.ggml_types import read_tensor
from tsllm.checkpoints.formats.gguf.header import read_header
from tsllm.checkpoints.formats.gguf.vocabulary import write_tokenizer
from tsllm.checkpoints.hub.sources import find_checkpoint, revision_of
from tsllm.checkpoints.parameters import Layout
from tsllm.checkpoints.quantized.report import conversion_report
from tsllm.errors import ModelError, SettingsError
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime, instruction_sets
from tsllm.runners.hf.modeling.packed_weights import NativePackedWeights
from tsllm.text.tokenizer.tokenizer import Tokenizer

KEPT = {"Q4_0": 4.5, "Q4_1": 5, "Q4_K": 5, "IQ4_NL": 4.5, "IQ4_XS": 4.5, "MXFP4": 4.5, "Q8_0": 8.5}  # bits a weight
KEPT |= {"Q5_0": 5.5, "Q5_1": 6, "Q5_K": 6, "Q6_K": 7}
WIDENED = ("Q2_K", "Q3_K", "IQ2_XS", "IQ3_S", "TQ2_0")
TEXTS = ("Hello the  world, it's 2200!\n\n café", "<|im_start|>user\n  all's well<|im_end|>", " ", "")


def weights_of(path):
    return DescribedWeights(find_checkpoint(path), None)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_family_in_16_bits_and_in_4(name, sample, tmp_path):
    model = sample_model(tmp_path / "original", name)
    with LLM(sample(name), **SMALL) as llm:
        assert llm.model.runner_name == "native"
    np.testing.assert_allclose(logits(sample(name), kv_cache_dtype="float32"), reference_logits(model, IDS), atol=2e-3)
    if name == "qwen3_5_text narrow":
        return
    round_model(model, Type.Q4_0)
    path = rewrite(sample(name), tmp_path / "q.gguf", Type.Q4_0)
    assert_as_close_as_int8(path, model, tmp_path)
    weights = weights_of(path)
    sizes = {slot.names[0]: bits_per_weight(slot) for slot in weights.slots if slot.weight.quantization}
    assert {size for name, size in sizes.items() if "shared_expert_gate" not in name} == {4.5}
    assert conversion_report(weights) is None


@pytest.mark.parametrize("name", FUSED)
def test_fused_matrices(name, sample, tmp_path):
    apart, fused = (rewrite(sample(name, fused=each), tmp_path / f"{each}.gguf", Type.Q4_1) for each in (False, True))
    assert len(read_header(fused)[1]) < len(read_header(apart)[1])
    np.testing.assert_array_equal(logits(fused), logits(apart))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llama llama3", "Q4_1"),
        ("lfm2", "Q5_1"),
        ("gpt_oss", "MXFP4"),
        ("qwen3_5_moe_text", "Q4_1"),
        ("qwen3_moe", "Q8_0"),
    ],
)
def test_an_archive_gives_the_same_logits(name, kind, sample, tmp_path):
    path = rewrite(sample(name), tmp_path / "model.gguf", Type[kind])
    round_model(model := sample_model(tmp_path / "original", name), Type[kind])
    assert_as_close_as_int8(path, model, tmp_path)
    archive, expected = build(path, tmp_path).write(), logits(path)
    path.unlink()
    np.testing.assert_array_equal(logits(archive), expected)
    if name == "llama llama3":
        assert_as_close_as_int8(archive, model, tmp_path, runner="packed")


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "MXFP4", "Q8_0"])
def test_each_instruction_set(kind, sample, tmp_path):
    path = rewrite(sample("qwen3_moe"), tmp_path / "model.gguf", Type[kind])
    round_model(model := sample_model(tmp_path / "original", "qwen3_moe"), Type[kind])
    for name in instruction_sets():
        assert_as_close_as_int8(path, model, tmp_path, instruction_set=name)


def random_blocks(kind, rows, columns):
    """The gguf package reads more types than it writes. Any bytes will do, but for their float16 scales."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 256, (rows * columns // size, block_bytes), np.uint8)
    halves = {"Q2_K": (-4, -2), "Q3_K": (-2,), "Q6_K": (-2,), "TQ2_0": (-2,), "MXFP4": ()}
    for at in halves.get(kind.name, (0, 2) if kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K") else (0,)):
        blocks[:, [at, at + 1]] = generator.uniform(1e-4, 1e-3, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = generator.integers(115, 130, len(blocks))
    return blocks.reshape(rows, -1)


def with_down_projection(sample, path, blocks, kind):
    name, wider = "blk.0.ffn_down.weight", np.full((512, 64), 0.01, np.float32)
    tensors = {f"blk.{i}.ffn_{side}.weight": (wider, None) for i in range(2) for side in ("gate", "up")}
    tensors |= {name: (blocks, kind), "blk.1.ffn_down.weight": (wider.T.copy(), None)}
    return rewrite(sample("qwen3"), path, keys={"qwen3.feed_forward_length": 512}, tensors=tensors)


@pytest.mark.parametrize("kind", [*KEPT, *WIDENED])
def test_each_type_of_block(kind, sample, tmp_path):
    name, kind = "blk.0.ffn_down.weight", Type[kind]
    path = with_down_projection(sample, tmp_path / "model.gguf", blocks := random_blocks(kind, 64, 512), kind)
    expected = gguf.dequantize(blocks, kind)
    tensor = read_tensor(next(each for each in read_header(path)[1] if each.name == name))
    np.testing.assert_allclose(tensor.read(3, 9), expected[3:9], rtol=1e-6, atol=1e-7)

    weights = weights_of(path)
    slot = next(slot for slot in weights.slots if slot.names == ("model.layers.0.mlp.down_proj.weight",))
    assert bits_per_weight(slot) == KEPT.get(kind.name, 8.5)
    # Some types have scales that are products, which float16 rounds.
    tolerance = 1 / 120 if kind.name in WIDENED else 1e-3 if kind.name in ("Q4_K", "Q5_K", "Q6_K", "IQ4_XS") else 1e-6
    np.testing.assert_allclose(stored_floats(slot.weight), expected, atol=tolerance * np.abs(expected).max(), rtol=0)
    note = (
        f"Widened 1 of the 16 matrices to int8: 1 from {kind.name}. Rounded 15 that were not quantized to int8 as well."
    )
    assert conversion_report(weights) == (note if kind.name in WIDENED else None)


@pytest.mark.parametrize("kind", [Type.Q5_0, Type.Q5_1, Type.Q5_K, Type.Q6_K])
def test_five_and_six_bits_in_the_kernels_in_an_archive_and_as_int8(kind, sample, tmp_path):
    path = with_down_projection(sample, tmp_path / "model.gguf", blocks := random_blocks(kind, 64, 512), kind)
    name, expected = ("model.layers.0.mlp.down_proj.weight",), gguf.dequantize(blocks, kind)

    def weight_in(weights):
        return next(slot.weight for slot in weights.slots if slot.names == name)

    weight = weight_in(weights := weights_of(path))
    assert weights.layer_format == f"int{kind.name[1]}"
    for instruction_set in instruction_sets():
        packed = NativePackedWeights(weight, Layout(1, 64, 512), Runtime(instruction_set, 1))
        np.testing.assert_allclose(packed.rows(torch.arange(64)), stored_floats(weight), rtol=1e-6, atol=1e-7)
    np.testing.assert_array_equal(logits(build(path, tmp_path).write()), logits(path))

    weights.unrotate()  # as for a GPU
    for widened in (weight_in(weights), weight_in(DescribedWeights(find_checkpoint(path), "int8"))):
        assert widened.format == "int8"
        np.testing.assert_allclose(stored_floats(widened), expected, atol=np.abs(expected).max() / 120)


def test_integers_that_cannot_be_kept_are_widened_and_not_rounded_to_four_bits_again(sample, tmp_path):
    """Value heads of 8 inputs are reordered within blocks, and a gate and an up projection share a format."""
    narrow = rewrite(sample("qwen3_5_text narrow"), tmp_path / "narrow.gguf", Type.Q4_0)
    weights, floats = weights_of(narrow), find_checkpoint(narrow).tensors
    widened = next(slot.weight for slot in weights.slots if "out_proj" in slot.names[0])
    np.testing.assert_allclose(stored_floats(widened), floats[widened.name].read(), atol=0.6 / 120)
    assert conversion_report(weights).endswith("matrices to int8: 1 from Q4_0.")

    mixed = rewrite(sample("mixtral"), tmp_path / "mixed.gguf", lambda name: Type.Q4_1 if "up" in name else Type.Q4_0)
    assert conversion_report(weights_of(mixed)).endswith("matrices to int8: 2 from Q4_0 beside Q4_1.")


@pytest.mark.parametrize(("kind", "asked"), [("Q4_0", "int8"), ("Q5_0", "int4")])
def test_quantizing_again_is_refused(kind, asked, sample, tmp_path):
    with pytest.raises(SettingsError, match="already quantized with GGUF"):
        LLM(rewrite(sample("llama"), tmp_path / "model.gguf", Type[kind]), quantization=asked)


def test_a_file_of_floats_can_be_quantized(sample, tmp_path):
    sample_model(tmp_path, "qwen3").save_pretrained(tmp_path)
    path = rewrite(sample("qwen3"), tmp_path / "model.gguf", Type.F32)
    np.testing.assert_allclose(logits(path, quantization="int4"), logits(tmp_path, quantization="int4"), atol=0.02)


def test_an_archive_has_the_tokenizer_the_template_and_the_sampling(sample, tmp_path):
    path = rewrite(sample("qwen3"), tmp_path / "model.gguf", Type.Q4_0, keys={"general.sampling.temp": 0.6})
    original, messages = sample_tokenizer(), [{"role": "user", "content": "Hello the world"}]
    with LLM(archive := build(path, tmp_path).write(), **SMALL) as llm:
        tokenizer = Tokenizer(archive / "model")
        assert [tokenizer.encode(text) for text in TEXTS] == [original.encode(text) for text in TEXTS]
        prompt = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert llm.chat(messages)[0].prompt_token_ids == prompt
    checkpoint = find_checkpoint(archive / "model")
    assert checkpoint.config["eos_token_id"] == sorted(original.encode("<|endoftext|><|im_end|>"))
    assert checkpoint.generation_config == {"temperature": 0.6}


@pytest.mark.parametrize("architecture", ["llama", "phi3"])
def test_a_sentencepiece_vocabulary(architecture, tmp_path):
    words = ["the", "then", "hello", "world", "other", "low", "there"]
    lines = [" ".join(random.Random(seed).choices(words, k=9)) for seed in range(30)]
    options = {"model_type": "bpe", "vocab_size": 295, "byte_fallback": True, "remove_extra_whitespaces": False}
    options |= {"normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=(model := io.BytesIO()), **options
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    types = [
        2 if original.is_unknown(i) else 3 if original.is_control(i) else 6 if original.is_byte(i) else 1 for i in ids
    ]
    keys = {"model": "llama", "tokens": [*map(original.id_to_piece, ids)], "scores": [*map(original.get_score, ids)]}
    keys |= {"token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert write_tokenizer(metadata | {"general.architecture": architecture}, tmp_path) == [2]
    tokenizer = Tokenizer(tmp_path)
    for text in ("hello  there world", " otherlow\nthé 😀"):
        assert tokenizer.encode(text) == [1, *original.encode(text)]
        assert tokenizer.backend.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("</s>\nthe") == [1, 2, *original.encode("the" if architecture == "phi3" else "\nthe")]


@pytest.fixture(scope="module")
def parts(sample, tmp_path_factory):
    """Of a split file. The first has no tensors."""
    folder = tmp_path_factory.mktemp("split")
    rewrite(sample("llama"), folder / "m-Q4_K_M.gguf", Type.Q4_0, split_max_tensors=10, small_first_shard=True)
    return sorted(folder.iterdir())


def test_a_split_file(sample, parts, tmp_path):
    expected = logits(rewrite(sample("llama"), tmp_path / "whole.gguf", Type.Q4_0))
    np.testing.assert_array_equal(logits(parts[0]), expected)
    np.testing.assert_array_equal(logits(build(parts[2], tmp_path).write()), expected)
    first, last = shutil.copy(parts[0], tmp_path), shutil.copy(parts[3], tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match=f"Cannot read .*{parts[1].name}"):
        LLM(first)
    with pytest.raises(ModelError, match="must lie together under their own names"):
        LLM(last)


@pytest.fixture
def repository(hub, sample, parts):
    for name in ("m-Q4_0", "m-Q8_0", "m-UD-Q8_0", "m.f16", "m-BF16", "mmproj-F16"):
        shutil.copyfile(sample("llama"), hub.folder / f"{name}.gguf")
    shutil.copytree(parts[0].parent, hub.folder / "big")
    return hub


PARTS = {f"big/m-Q4_K_M-0000{number}-of-00004.gguf" for number in range(1, 5)}


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        ("/m-Q4_0.gguf", {"m-Q4_0.gguf"}),
        (":q4_0", {"m-Q4_0.gguf"}),
        (":F16", {"m.f16.gguf"}),
        (":Q4_K_M", PARTS),
        ("/big/m-Q4_K_M.gguf", PARTS),
        ("/big/m-Q4_K_M-00002-of-00004.gguf", PARTS),
    ],
)
def test_a_file_in_a_hub_repository(ending, files, repository):
    assert revision_of(find_checkpoint(f"owner/model{ending}")) == repository.commit
    assert repository.fetched == files


def test_an_archive_from_the_hub_is_current_also_offline(repository, parts, tmp_path):
    archive = build("owner/model:Q4_K_M", tmp_path).write()
    np.testing.assert_array_equal(logits(archive), logits(parts[0]))
    repository.is_online = False
    assert build("owner/model:Q4_K_M", tmp_path).is_current()


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":Q8_0", "several GGUF files for 'Q8_0'. Name one of m-Q8_0.gguf, m-UD-Q8_0.gguf, as in"),
        (":Q2_K", "no GGUF file for 'Q2_K'. Name one of .*m-Q4_0.gguf"),
        ("/other.gguf", "no GGUF file for 'other.gguf'"),
        ("", "For GGUF, name the file"),
    ],
)
def test_a_hub_name_that_is_not_one_file_downloads_nothing(ending, message, repository):
    with pytest.raises(ModelError, match=message):
        find_checkpoint(f"owner/model{ending}")
    assert not repository.fetched


def after(data, key, skipped, new):
    start = data.index(key) + len(key) + skipped
    return data[:start] + new + data[start + len(new) :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a whole GGUF file"),
        (lambda data: data[:1000], "not a whole GGUF file"),
        (lambda data: data[:-40], "ends before .*weight does"),
        (lambda data: b"<html>" + data, "does not start with GGUF"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (lambda data: after(data, b"GGUF", 0, struct.pack("<I", 9)), "version 9"),
        (lambda data: after(data, b"GGUF", 0, struct.pack(">I", 3)), "big-endian"),
        (lambda data: after(data, b"token_type", 8, struct.pack("<Q", 1 << 60)), "header is longer"),
        (lambda data: after(data, b"token_embd.weight", 20, struct.pack("<I", 200)), "token_embd.weight .* type 200"),
        (lambda data: after(data, b"token_embd.weight", 20, struct.pack("<I", Type.Q4_K)), "does not suit its type"),
    ],
)
def test_damaged_files(damage, message, sample, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(damage(sample("llama").read_bytes()))
    with pytest.raises(ModelError, match=message):
        LLM(path)


NAN_BLOCKS = np.full((64, 54), 0xFF, np.uint8), Type.Q4_0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'"),
        ({"keys": {"general.type": "adapter"}}, "type 'adapter'"),
        ({"keys": {"prism.hadamard.version": 1}}, "inputs rotated"),
        ({"keys": {"llama.attention.causal": False}}, "embedding model"),
        ({"keys": {"llama.block_count": None}}, "has no 'block_count'"),
        ({"keys": {"llama.block_count": "two"}}, "do not fit together"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "block_count"),
        ({"keys": {"llama.block_count": 1}}, "blk.1.* no place"),
        ({"keys": {"llama.feed_forward_length": 128}}, r"gate_proj.weight is F16 \[96, 64\]"),
        ({"keys": {"tokenizer.ggml.pre": "novel"}}, "pre-tokenizer is 'novel'"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "kind 'rwkv'"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no model.layers.1.mlp.up_proj.weight"),
        ({"tensors": {"blk.0.novel.weight": (np.ones(4, np.float32), None)}}, "'novel.weight'"),
        ({"tensors": {"blk.0.ffn_up.scale": (np.ones(1, np.float32), None)}}, "up_proj.scale, for which"),
        ({"tensors": {"blk.0.ffn_down.weight": (np.ones((64, 96), np.int8), None)}}, "type I8"),
        ({"tensors": {"blk.0.ffn_down.weight": NAN_BLOCKS}}, "scale .* is NaN"),
    ],
)
def test_contents_that_cannot_be_run(changes, message, sample, tmp_path):
    with pytest.raises(ModelError, match=message):
        LLM(rewrite(sample("llama"), tmp_path / "model.gguf", **changes))
