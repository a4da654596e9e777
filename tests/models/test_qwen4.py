"""What Qwen4 has beyond the other families: sparse attention far past its budget, and a huge table of n-grams."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel
from transformers.models.qwen4_exp import modeling_qwen4_exp

from support.families import BASE, QWEN4_MOE, save_family
from support.models import edit_json, random_ids, reference_logits
from support.prediction_heads import randomize
from support.speculation import Clock
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import all_logits
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.blocks import NgramEmbedding
from tsllm.models.registry import describe
from tsllm.models.weights import DescribedWeights
from tsllm.native.abi import check, library
from tsllm.native.objects import PackedWeights
from tsllm.native.runtime import Runtime, instruction_sets
from tsllm.speculation.drafter import DraftSampler

FAMILY, EOS = "qwen4_exp_text", BASE["eos_token_id"]
CONFIG = BASE | QWEN4_MOE | {"model_type": FAMILY}
HASH = "model.layers.0.ple.ple_embedding"
THREE_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Its chosen keys are two segments. The only attention comes last, so nothing that it computes moves its choice."""
    folder = tmp_path_factory.mktemp("long")
    return folder, save_family(folder, FAMILY, indexer_budget=256, max_position_embeddings=1024), random_ids(700)


def test_it_equals_transformers_far_past_the_budget(long, monkeypatch):
    (folder, model, ids), select, gaps = long, modeling_qwen4_exp.select_topk_indices, []

    def note_gaps(scores, budget):
        last, next_best = scores[0].topk(budget + 1).values[:, -2:].T
        gaps.append((last - next_best) / last)
        return select(scores, budget)

    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", note_gaps)
    expected = reference_logits(model, ids)
    clear = ~(gaps[0] < 1e-5).numpy()  # float32's rounding settles a nearer tie either way
    assert clear.mean() > 0.98
    for name in instruction_sets():
        with LLM(folder, instruction_set=name, max_num_batched_tokens=150) as llm:
            np.testing.assert_allclose(all_logits(llm, ids)[clear], expected[clear], atol=5e-4, err_msg=name)


@pytest.mark.parametrize(("kv_format", "most"), [("float16", 0.01), ("int16", 0.02), ("int8", 0.15)])
def test_chosen_keys_are_read_from_every_format_of_cache(kv_format, most, long):
    folder, _, ids = long
    exact, got = (all_logits(LLM(folder, kv_cache_dtype=each), ids) for each in ("float32", kv_format))
    # Rounding may send a few tokens to another expert. Keys that are not the chosen ones would move every token.
    assert np.quantile(np.abs(got - exact).max(1)[300:], 0.9) < most


def test_the_bits_are_the_same_however_threads_and_steps_divide_the_keys(long):
    folder, _, ids = long
    whole, *others = (
        all_logits(LLM(folder, quantization="int8", num_threads=threads, max_num_batched_tokens=tokens), ids)
        for threads, tokens in ((1, 700), (7, 17))
    )
    assert all(np.array_equal(whole, other) for other in others)


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_compress_ratio": 2, "indexer_n_heads": 1, "indexer_head_dim": 16, "output_gate_type": None},
        {"indexer_compress_ratio": 16, "indexer_n_heads": 2, "hc_count": 2, "norm_topk_prob": False, "seed": 7}
        | {"ngram_size": 4, "ple_conv_kernel_size": 2, "ple_layer_ids": [3, 1], "eos_token_id": [EOS, 5]}
        | THREE_LAYERS,
        {"indexer_compress_ratio": 8, "ngram_size": 2, "ple_embed_dim": None, "hidden_size": 42, "attention_bias": True}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}},
    ],
)
def test_other_options_and_ends_of_texts_within_a_prompt(changes, tmp_path, monkeypatch):
    """Few heads give many groups a score of zero. transformers' stable choice lets the earliest win, as ours does."""
    stable = functools.partial(modeling_qwen4_exp.select_topk_indices, deterministic=True)
    monkeypatch.setattr(modeling_qwen4_exp, "select_topk_indices", stable)
    model, ids = save_family(tmp_path, FAMILY, **changes), random_ids(90)
    for at in (1, 9, 10, 18, 37, 39):
        ids[at] = EOS
    for runner in ("native", "reference"):
        with LLM(tmp_path, runner=runner, max_num_batched_tokens=19) as llm:
            np.testing.assert_allclose(all_logits(llm, ids), reference_logits(model, ids), atol=5e-4, err_msg=runner)


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def test_the_hash_is_the_checkpoints_even_where_it_overflows(tmp_path):
    model, ids = save_family(tmp_path, FAMILY), random_ids(30)
    model.get_buffer(f"{HASH}.layer_multipliers").copy_(torch.tensor([(1 << 62) + 12345, -987654321987654321, 77]))
    model.save_pretrained(tmp_path)
    for runner in ("native", "reference"):
        got = all_logits(LLM(tmp_path, runner=runner), ids)
        np.testing.assert_allclose(got, reference_logits(model, ids), atol=5e-4, err_msg=runner)


def test_a_table_in_fp8_has_one_scale_for_all_its_shards(tmp_path):
    table = save_family(tmp_path, FAMILY).get_parameter(name := f"{HASH}.ngram_embedding.weight")

    def to_fp8(tensors):
        tensors |= {key: (each * 64).to(torch.float8_e4m3fn) for key, each in tensors.items() if ".shard_" in key}
        tensors[f"{name}_scale"] = torch.tensor([1 / 64])

    rewrite(tmp_path, to_fp8)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    weights = DescribedWeights(Checkpoint(tmp_path), None)
    (block,) = weights.description.parts(NgramEmbedding)
    expected = (table.detach() * 64).to(torch.float8_e4m3fn).float() / 64
    assert np.array_equal(weights.slot(block.table.weight).weight.tensor.read_floats(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{HASH}.ngram_embedding.shard_2.weight"), r"up to .*shard_1.weight have 256 rows.* for 512"),
        (lambda t: t[f"{HASH}.ngram_heads_offsets"].add_(200), "rows from row .* on, in a table of 512"),
        (lambda t: t[f"{HASH}.ngram_heads_vocab_sizes"].zero_(), "gives a head 0 rows"),
        (lambda t: t.update({f"{HASH}.layer_multipliers": torch.ones(3)}), "layer_multipliers is F32"),
    ],
)
def test_a_damaged_table_is_refused(change, message, tmp_path):
    save_family(tmp_path, FAMILY)
    rewrite(tmp_path, change)
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indexer_compress_ratio": 3}, UnsuitedError, "indexer_compress_ratio is 3"),
        ({"ple_conv_kernel_size": 30}, UnsuitedError, "more than 64 tokens"),
        ({"indexer_budget": 18}, ModelError, "not whole groups of 4"),
        ({"ngram_vocab_size_base": 1 << 29}, ModelError, "a table holds at most"),
        ({"ple_layer_ids": [3]}, ModelError, "ple_layer_ids is 3"),
        ({"eos_token_id": None}, ModelError, "eos_token_id is None"),
    ],
)
def test_a_configuration_beyond_the_limits_is_named(change, error, message):
    with pytest.raises(error, match=message):
        describe(CONFIG | change)


def test_the_published_table_is_held_to_its_last_row():
    """Of its 54 GB, only the pages that are written take memory."""
    sizes = {"ple_embed_dim": 2560, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000}
    (block,) = describe(CONFIG | sizes).parts(NgramEmbedding)
    assert block.table.weight.shape == (320_001_536, 160)
    table, values = PackedWeights(Runtime(threads=1), "int8", 1, *block.table.weight.shape), np.arange(-80, 80)
    table.set_rows(320_001_535, values[None].astype(np.int8), np.ones((1, 5), np.float16))
    row, got = np.array([320_001_535]), np.zeros(160, np.float32)
    check(library().tsllm_packed_read_rows(table.handle, row.ctypes.data, 1, got.ctypes.data))
    assert np.array_equal(got, values)


class Head:
    """Adds a prediction head to a saved model. Its hidden states are the residual streams before they are mixed."""

    def __init__(self, folder, model):
        model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["indexed_attention"]
        self._model, self._head = model, MtpModel(model, 1).eval()
        randomize(layer := self._head.layers[0])
        names = {"mtp_block": "layers.0", "e_proj": "fc_embedding", "h_proj": "fc_hidden"}
        names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        parts = ((name.partition("."), tensor) for name, tensor in layer.state_dict().items())
        own = {f"mtp.{names.get(first, first)}.{rest}": tensor for (first, _, rest), tensor in parts}
        rewrite(folder, lambda tensors: tensors.update(own))
        for mixer in (model.model.hyper_connection_mixer, layer.hyper_connection_mixer):
            mixer.register_forward_pre_hook(lambda _, inputs: setattr(self, "_streams", inputs[0]))

    @torch.no_grad()
    def logits(self, tokens, drafted):
        ids = torch.tensor([[*tokens, *drafted]])
        self._model.model(ids[:, : len(tokens) - 1], use_cache=False)
        streams = self._streams
        for end in range(len(tokens), ids.shape[1] + 1):
            positions = torch.arange(1, end).expand(4, 1, -1)
            last = self._head.forward_layer(0, streams, positions, None, input_ids=ids[:, 1:end])[0, -1]
            streams = torch.cat([streams, self._streams[:, -1:]], 1)
        return self._head.shared_head(last).numpy()


def test_its_prediction_head_drafts_as_in_transformers_and_changes_no_token(tmp_path, monkeypatch):
    head = Head(tmp_path, save_family(tmp_path, FAMILY, indexer_budget=48))
    passes, extend = [], DraftSampler.extend

    def recorded(self, drafts, logits):
        rows = zip(drafts, logits, strict=True)
        passes.extend((each.generation.tokens.tolist(), each.tokens.tolist(), row.copy()) for each, row in rows)
        return extend(self, drafts, logits)

    monkeypatch.setattr(DraftSampler, "extend", recorded)
    prompts = [random_ids(21, vocab=200), random_ids(60, 1, vocab=200)]
    params = SamplingParams(max_tokens=20, temperature=30, seed=5, ignore_eos=True, logprobs=1)
    with LLM(tmp_path, max_num_batched_tokens=16) as llm:
        Clock(llm, row_cost=0)
        llm.model.engine.drafter.policy.is_worth_extending = lambda chance: True
        assert llm.generate(prompts, params) == LLM(tmp_path, speculation="none").generate(prompts, params)
        assert llm.model.engine.stats.accepted_tokens
    within_budget = [each for each in passes if len(each[0]) + len(each[1]) < 48]
    chained = [each for each in within_budget if len(each[1]) > 1]
    for tokens, drafted, got in (within_budget[0], within_budget[-1], chained[0], chained[-1]):
        np.testing.assert_allclose(got, head.logits(tokens, drafted), atol=3e-4)
