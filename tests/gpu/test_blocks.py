"""What the families' short steps leave out: long sequences, images, adapters, encoders, quantized weights, states."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from random_model import random_checkpoint
from transformers import AutoConfig, AutoModel

from support.families import BASE, NATIVE, save_family
from support.gpus import compare, errors_against_reference, open_gpu, runner_for, weights_of
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.lora import LowRank
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.reference.runner import ReferenceRunner
from tsllm.scheduling.sequence import MultimodalEmbedding, Span, Store

SHORT = ((9, 20, 1), (1, 1, 1))
ONE_LAYER = {"num_hidden_layers": 1, "max_position_embeddings": 1024}


@pytest.mark.parametrize(
    "changes",
    [
        {"window": 0, "softcap": 1.5},
        {"window": 150},  # so that a split may see no key at all
    ],
    ids=str,
)
def test_long_sequences_have_their_keys_split(changes, gpu, tmp_path):
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24}
    save_family(tmp_path, "gpt_oss", **ONE_LAYER, **heads, layer_types=["full_attention"], num_local_experts=2)
    weights = weights_of(tmp_path)
    weights.description = weights.description.with_attention(lambda block: replace(block, **changes))
    batch = DummyBatch([403, 3], 200)
    runner = runner_for(gpu, weights, batch)
    steps = list(batch.steps([(400, 0), (1, 2), (1, 1), (1, 0)]))
    assert errors_against_reference(runner, ReferenceRunner(weights), steps).max() < 1e-3
    assert runner.buffers.section(runner.packer.pack(steps[-1])[0], "merges")[:2, :2].tolist() == [[1, 0], [0, 3]]


def test_more_heads_in_a_group_than_a_tile_has_rows(gpu, tmp_path):
    save_family(tmp_path, "llama", **ONE_LAYER, hidden_size=40, num_attention_heads=20, num_key_value_heads=1)
    assert compare(gpu, weights_of(tmp_path), SHORT).max() < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_images_have_their_own_embeddings_positions_and_masks(family, gpu, tmp_path):
    vision = NATIVE[family]["vision_config"] | ({"deepstack_visual_indexes": [0]} if "qwen" in family else {})
    save_family(tmp_path, family, vision_config=vision)
    weights = weights_of(tmp_path)
    model = weights.description
    assert model.image_layers or model.attentions[0].looks_ahead

    def with_image(sequences):
        embeddings = np.random.default_rng(0).normal(0, 1, (6, 1 + model.image_layers, model.hidden)).astype(np.float32)
        sequences[1].mm_embeddings = (MultimodalEmbedding(11, 17, b"", embeddings, 3 * bool(model.image_layers)),)
        sequences[1].whole_runs = (range(11, 17),) * model.attentions[0].looks_ahead

    assert compare(gpu, weights, SHORT, change=with_image, takes_images=True).max() < 1e-3


@pytest.mark.parametrize("family", ["llama", "phi3", "deepseek_v3"])
def test_rows_of_different_adapters_share_a_step(family, gpu, tmp_path):
    save_family(tmp_path, family, **ONE_LAYER)
    weights, random = weights_of(tmp_path), np.random.default_rng(0)
    shapes = {matrix.weight.name: matrix.weight.shape for matrix in weights.description.parts(Matrix)[1:]}

    def adapter(rank, names):
        return {
            name: LowRank(*(tensor_of(random.normal(0, 0.1, size)) for size in ((rank, inputs), (outputs, rank))), 1.5)
            for name, (outputs, inputs) in shapes.items()
            if name in names
        }

    adapters = [adapter(3, list(shapes)[::2]), adapter(19, shapes)]
    assert "lm_head.weight" in adapters[1]
    assert compare(gpu, weights, SHORT, adapters).max() < 1e-3


def test_an_encoder_gives_hidden_states(gpu, tmp_path):
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model("bert", **BASE, initializer_range=0.15)).save_pretrained(tmp_path)

    def as_pairs(sequences):
        for sequence in sequences:
            sequence.whole_runs, sequence.second_text = (range(len(sequence.tokens)),), 5

    assert compare(gpu, weights_of(tmp_path, task="embed"), [(40, 7, 1)], change=as_pairs).max() < 1e-3


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_quantized_experts_and_layers(quantization, gpu, tmp_path):
    if quantization == "fp8" and not gpu.fp8:
        pytest.skip("needs a GPU with FP8")
    config = BASE | NATIVE["glm4_moe"] | {"model_type": "glm4_moe", "hidden_size": 128, "moe_intermediate_size": 128}
    weights = DescribedWeights(random_checkpoint(tmp_path, config, quantization, 0.1), None, keeps_fp8=True)
    assert weights.quantization == quantization
    assert compare(gpu, weights, ((5, 2, 1),)).max() < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["gemma4_text moe", "qwen3_5_text"])
def test_sixteen_bits(family, dtype, tmp_path):
    save_family(tmp_path, family)
    errors = compare(open_gpu(dtype), weights_of(tmp_path), ((9, 2, 1),))
    assert errors.isfinite().all()
    assert errors.median() < 40 * torch.finfo(getattr(torch, dtype)).eps


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "nemotron_h"])
def test_states_are_saved_within_a_span_and_draft_tokens_stay_out(family, gpu, tmp_path):
    save_family(tmp_path, family)
    weights, batch = weights_of(tmp_path), DummyBatch([24, 24], 200)
    one, other = batch.sequences
    other.tokens = one.tokens
    other.use_blocks(one.blocks[:1] + other.blocks[1:])
    steps = [
        [Span(one, 0, one.tokens[:19], 1, -1, (Store(16, 2), Store(17, 0)))],  # two draft tokens
        [
            Span(one, 17, one.tokens[17:18], 1, 0, (Store(0, 3), Store(1, 0))),
            Span(other, 16, one.tokens[16:17], 1, 2, (Store(1, 1),)),
        ],
        [
            Span(one, 18, one.tokens[18:19], 1, 0, (Store(1, 0),)),
            Span(other, 17, one.tokens[17:19], 2, 3, (Store(2, 1),)),
        ],
    ]
    assert errors_against_reference(runner_for(gpu, weights, batch), ReferenceRunner(weights), steps).max() < 1e-3
