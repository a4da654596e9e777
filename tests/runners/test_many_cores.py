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
    """The rest is work on the one row itself, and merging a result for each KV head."""
    _, counts = tasks(llm, [random_ids(2000)])
    assert sum(count >= THREADS for count in counts) == 7  # K and V, Q, attention, output, gate and up, down, head
    assert max(count for count in counts if count < THREADS) <= SHAPE["num_key_value_heads"]


def test_threads_that_share_a_pair_of_blocks_give_the_same_bits(tmp_path):
    save_family(tmp_path, "qwen3_moe", moe_intermediate_size=128, intermediate_size=128, mlp_only_layers=[0])
    one, many = (all_logits(LLM(tmp_path, quantization="int8", num_threads=n), random_ids(30)) for n in (1, THREADS))
    assert (one == many).all()


def test_a_narrow_model_is_divided_by_rows_too(tmp_path):
    save_family(tmp_path, "llama", hidden_size=256, num_attention_heads=8, num_key_value_heads=8, head_dim=32)
    with LLM(tmp_path, quantization="int8", num_threads=THREADS) as llm:
        assert min(tasks(llm, [random_ids(9, seed, 200) for seed in range(THREADS)])[0][:8]) >= THREADS
