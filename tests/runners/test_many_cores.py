"""Whether each phase of a step could keep 64 threads busy, by counting its tasks."""

import pytest

from support.families import save_family
from support.models import random_ids
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import all_logits

THREADS = 64
# Narrower than any model of a few billion parameters.
SHAPE = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 2048}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 256}


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def llm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    save_family(folder, request.param, **SHAPE, **EXPERTS if "moe" in request.param else {})
    with LLM(folder, quantization="int8", num_threads=THREADS) as llm:
        llm.has_router = "moe" in request.param
        yield llm


def tasks(llm, prompts):
    """How many tasks each job of the threads had, in the step that ends the prompts and in the one after it."""
    engine, steps = llm.model.engine, []
    for prompt in prompts:
        engine.add(llm.model.input_processor.prepare(prompt, SamplingParams(max_tokens=2, ignore_eos=True)))
    while engine.busy:
        with engine.runner.runtime.counting_tasks() as counts:
            engine.step()
        steps.append(counts)
    return steps[-2:]


def test_every_phase_of_a_batch_but_a_routers_small_product(llm):
    for counts in tasks(llm, [random_ids(9, seed) for seed in range(THREADS)]):
        assert len(counts) > 15 and sum(count < THREADS for count in counts) == llm.has_router


def test_one_stream_wherever_it_reads_weights_or_its_cache(llm):
    """The rest is work on the one row itself. Its heads' norms and RoPE, and a merge, have a task for each KV head."""
    _, counts = tasks(llm, [random_ids(2000)])
    assert sum(count >= THREADS for count in counts) == 7  # K and V, Q, attention, output, gate and up, down, head
    assert max(count for count in counts if count < THREADS) <= SHAPE["num_key_value_heads"]
    assert counts.count(SHAPE["num_key_value_heads"]) == 3  # keys and values, queries, the merge


def test_threads_that_share_a_pair_of_blocks_give_the_same_bits(tmp_path):
    save_family(tmp_path, "qwen3_moe", moe_intermediate_size=128, intermediate_size=128, mlp_only_layers=[0])
    one, many = (all_logits(LLM(tmp_path, quantization="int8", num_threads=n), random_ids(30)) for n in (1, THREADS))
    assert (one == many).all()


def hybrid(folder, family, **changes):
    """Value heads of two slices and a half, and filters of several parts, of which the last is short."""
    if family == "lfm2":
        return save_family(folder, family, hidden_size=1096, **changes)
    heads = {"linear_num_value_heads": 16, "linear_key_head_dim": 24, "linear_value_head_dim": 80}
    return save_family(folder, family, **heads | changes)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_threads_that_share_a_head_or_a_row_give_the_same_bits(family, tmp_path):
    """Also after states that were saved on the way, which the second round resumes from."""
    hybrid(tmp_path, family)
    prompts = [random_ids(70), random_ids(70)[:50] + random_ids(9, seed=1), random_ids(3, seed=2)]
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=3)

    def outputs(threads):
        with LLM(tmp_path, num_threads=threads) as llm:
            return [llm.generate(prompts, params), *(llm.generate(prompt, params) for prompt in prompts)]

    assert outputs(1) == outputs(24) == outputs(THREADS)


@pytest.mark.parametrize(("family", "kv_format"), [("gemma4_text", "int8"), ("olmo2", "float16")])
def test_threads_that_share_a_rows_norms_give_the_same_bits(family, kv_format, tmp_path):
    """Gemma has a norm for each head, and OLMo one over all heads, which cannot be shared."""
    save_family(tmp_path, family)
    one, many = (all_logits(LLM(tmp_path, kv_cache_dtype=kv_format, num_threads=n), random_ids(3)) for n in (1, 8))
    assert (one == many).all()


def test_the_delta_rule_of_one_stream_is_divided_within_its_heads(tmp_path):
    sizes = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}  # Qwen3.5-2B's
    hybrid(tmp_path, "qwen3_5_text", **sizes)
    with LLM(tmp_path, num_threads=THREADS) as llm:
        _, counts = tasks(llm, [random_ids(9)])
    # The filter's history and the filter, by channels; the rule, by slices of heads; the norm, by heads.
    assert (12, 12, THREADS, 16) in zip(counts, counts[1:], counts[2:], counts[3:], strict=False)


def test_a_narrow_model_is_divided_by_rows_too(tmp_path):
    save_family(tmp_path, "llama", hidden_size=256, num_attention_heads=8, num_key_value_heads=8, head_dim=32)
    with LLM(tmp_path, quantization="int8", num_threads=THREADS) as llm:
        assert min(tasks(llm, [random_ids(9, seed, 200) for seed in range(THREADS)])[0][:8]) >= THREADS
