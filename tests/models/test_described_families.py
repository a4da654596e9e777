"""Every described family against transformers' eager forward, and against the reference."""

import shutil

import numpy as np
import pytest

from support.families import NATIVE, REPEATS, assert_serves_as, in_ci_unless, save_family
from support.models import copy_tokenizer, random_ids
from support.rounded import with_archived_weights
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import all_logits
from tsllm.checkpoints.folder import Checkpoint
from tsllm.models.blocks import Filter
from tsllm.models.multimodal import WRAPPERS
from tsllm.models.registry import all_families, describe
from tsllm.native.runtime import instruction_sets
from tsllm.scheduling.cache_specs import FULL
from tsllm.settings import Settings

SMALL = {"max_num_batched_tokens": 32, "max_model_len": 128}
DECODERS = [name for name, options in NATIVE.items() if "text_config" not in options]
# Among the decoders alone, others have every kind of block that these have.
PLAIN_REPEATS = {"gemma4_unified_text", "ministral", "mistral", "mixtral", "olmo3", "qwen2", "qwen3", "qwen3_5_text"}
PLAIN_REPEATS |= {"granite_swa", "granitemoe_swa", "lfm2_moe", "minimax_m2", "qwen2_moe"}
PLAIN_REPEATS |= {"qwen4_moe_text", "qwen4_text"}
PLAIN_REPEATS |= {"granitemoehybrid moe", "granitemoeshared", "nemotron_h"}
BOTH_WAYS = ("gemma3", "gemma4 moe", "gpt_oss", "granitemoe", "idefics3", "lfm2", "mixtral", "qwen3_5_moe")
BOTH_WAYS += ("lfm2_moe", "lfm3", "minimax_m2", "qwen3_next", "nemotron_h moe", "qwen4_exp")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(family):
        if family not in made:
            folder = tmp_path_factory.mktemp("family")
            made[family] = folder, save_family(folder, family)
        return made[family]

    return save


def scores(outputs):
    return [[(each.token_id, each.top) for each in output.logprobs] for output in outputs]


def test_every_described_model_type_is_tested():
    standalone = {name for name, family in all_families().items() if family.architecture}
    assert {name.split()[0] for name in NATIVE} == standalone | set(WRAPPERS)


@pytest.mark.parametrize("family", NATIVE)
def test_logits_equal_those_of_transformers(family, saved):
    folder, model = saved(family)
    with LLM(folder, **SMALL) as llm:
        assert llm.model.runner_name == "native"
        assert_serves_as(llm, model)


@pytest.mark.parametrize("family", in_ci_unless(REPEATS, NATIVE))
def test_so_do_those_of_the_other_instruction_sets_and_the_reference(family, saved):
    folder, model = saved(family)
    for name in instruction_sets()[1:]:
        with LLM(folder, instruction_set=name, **SMALL) as llm:
            assert_serves_as(llm, model)
    with LLM(folder, runner="reference", **SMALL) as llm:
        assert_serves_as(llm, model)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("family", in_ci_unless(PLAIN_REPEATS, DECODERS))
def test_quantized_kernels_agree_with_the_reference_on_the_same_weights(family, quantization, saved):
    folder, ids = saved(family)[0], random_ids(60)
    expected = all_logits(LLM(folder, runner="reference", quantization=quantization), ids)
    for name in instruction_sets():
        got = all_logits(LLM(folder, instruction_set=name, quantization=quantization), ids)
        errors = (got - expected).std(-1) / expected.std(-1)
        # Activations are rounded, which sends some tokens to other experts.
        assert np.median(errors) < (0.12 if family == "gemma4_text moe" else 0.06), name


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((name, "int8") for name in DECODERS),
        *((name, None) for name in ("gemma4_text moe", "lfm2", "qwen3_5_moe_text")),
    ],
)
def test_the_bits_are_the_same_batched_preempted_cached_and_speculated(family, quantization, saved):
    folder, shared = saved(family)[0], random_ids(70)
    prompts = [[*shared, 5], [*shared[:50], *[7, 8, 9] * 9], [9], [*shared, 6, 6], shared[::-1]]
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=5, ignore_eos=True)
    with LLM(folder, quantization=quantization, enable_prefix_caching=False) as llm:
        alone = scores(llm.generate(prompt, params)[0] for prompt in prompts)

    with LLM(folder, quantization=quantization, **SMALL) as llm:
        assert scores(llm.generate(prompts, params)) == alone
        again = llm.generate(prompts, params)
        assert scores(again) == alone
        assert again[0].num_cached_tokens >= 48
        size = llm.model.plan.footprint
    with LLM(folder, quantization=quantization, speculation="ngram", **SMALL) as llm:
        assert scores(llm.generate(prompt, params)[0] for prompt in prompts) == alone

    tight = size.cache_bytes(128) + 2 * size.cache_bytes(1)
    with LLM(folder, quantization=quantization, **SMALL) as llm:
        pool = llm.model.engine.scheduler.block_manager
        for _ in range(pool.groups[FULL].num_free - 10):  # leaves room for little more than one request
            pool.groups[FULL].take()
        assert scores(llm.generate(prompts, params)) == alone
        assert llm.model.engine.scheduler.num_preemptions > 0
    with LLM(folder, quantization=quantization, kv_cache_memory_bytes=tight, **SMALL) as llm:
        assert scores(llm.generate(prompts, params)) == alone
        llm.model.engine.scheduler.block_manager.audit([])


@pytest.mark.parametrize("family", in_ci_unless(REPEATS.difference(BOTH_WAYS), NATIVE))
def test_an_archive_from_either_side_runs_on_the_other(family, saved, tmp_path, caplog):
    """The build's runner decides which code names the tensors. A GPU reads them with transformers' modules."""
    source, model = saved(family)
    shutil.copytree(source, folder := tmp_path / "model")
    copy_tokenizer(folder)
    is_recurrent = describe(Checkpoint(folder).config).parts(Filter)
    modules = "sequential" if is_recurrent or family == "gemma4_unified" else "packed"
    ways = [("ours", "native", modules), ("theirs", modules, "native")]
    for name, built_for, run_on in ways if family in BOTH_WAYS else ways[:1]:
        settings = Settings.parse({"quantize": "int8", "runner": built_for}, SMALL)
        archive, expected = (
            Build(Recipe(str(folder), name, store=tmp_path, zipped=False, settings=settings)).write(),
            model,
        )
        if family == "gemma4_text":
            # Its error is near the bound in any 8 bits: 0.055 to 0.091 over ten seeds in Q8_0. So the weights are
            # checked exactly, and the bound holds the rest.
            expected = with_archived_weights(model, archive)
            with LLM(archive, runner="reference", kv_cache_dtype="float32") as llm:
                assert_serves_as(llm, expected)
            for rounded, original in zip(expected.parameters(), model.parameters(), strict=True):
                assert (rounded - original).norm() <= 0.006 * original.norm()
        with LLM(archive, runner=run_on) as llm:
            assert_serves_as(
                llm, expected, tolerance=0.25 if "moe" in family or "n_routed_experts" in NATIVE[family] else 0.08
            )
    assert "Falling back" not in caplog.text
