"""A prediction head computes what transformers' does, and changes none of a reply's tokens."""

import itertools
import logging
import shutil
import tarfile
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import gguf_samples
from support.families import in_ci_unless, save_family
from support.loras import save_lora
from support.models import edit_json, random_ids
from support.prediction_heads import Assistant, Mtp
from support.speculation import Clock
from support.vision_models import asking, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError
from tsllm.loading import draft as draft_loading
from tsllm.loading.backends import opening
from tsllm.models.registry import describe
from tsllm.models.weights import DescribedWeights
from tsllm.settings import Settings
from tsllm.speculation.drafter import DraftSampler
from tsllm.speculation.head_drafter import HeadDrafter

# A head draws with the request's random numbers. So at a high temperature, even a random one is often right.
HOT = SamplingParams(max_tokens=30, temperature=30, seed=5, ignore_eos=True, logprobs=1)
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=1)
PENALISED = replace(HOT, repetition_penalty=1.3, logit_bias={5: 3.0}, min_tokens=9, prompt_logprobs=0)
PROMPTS = [random_ids(40, vocab=200), random_ids(1, 1, vocab=200), random_ids(21, 2, vocab=200)]
MTP_FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "glm4_moe", "deepseek_v3"]
MTP_FAMILIES += ["qwen3_5", "qwen3_5_moe", "glm4v_moe", "glm4_moe_lite", "qwen3_next"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, transformers' head for it, and the settings that turn ours on."""
    made = {}

    def save(family, clusters=0):
        if (family, clusters) not in made:
            folder = tmp_path_factory.mktemp("heads")
            if family.startswith("gemma4"):
                model = save_family(folder / "model", family, vocab_size=210)
                head = Assistant(folder / "assistant", model, clusters=clusters)
                made[family, clusters] = folder / "model", head, {"speculative_model": folder / "assistant"}
            else:
                made[family, clusters] = folder, Mtp(folder, save_family(folder, family)), {}
        return made[family, clusters]

    return save


@pytest.fixture
def passes(monkeypatch):
    """For each row of logits that a head gives: the known tokens, the draft tokens before it, and the row."""
    seen, extend = [], DraftSampler.extend

    def recorded(self, drafts, logits):
        for draft, row in zip(drafts, logits, strict=True):
            seen.append((draft.generation.tokens.tolist(), draft.tokens.tolist(), row.copy()))
        return extend(self, drafts, logits)

    monkeypatch.setattr(DraftSampler, "extend", recorded)
    return seen


def draft_eagerly(llm):
    Clock(llm, row_cost=0)
    llm.model.engine.drafter.policy.is_worth_extending = lambda chance: True


def assert_logits_are_those_of(head, passes):
    chained = [each for each in passes if len(each[1]) > 1]
    assert chained
    for tokens, drafted, got in (*passes[:2], *passes[-3:], chained[0], chained[-1]):
        expected, has_logit = head.logits(tokens, drafted), np.isfinite(got)
        assert has_logit.all() or np.array_equal(has_logit, expected > expected.min())
        np.testing.assert_allclose(got[has_logit], expected[has_logit], atol=3e-4)


def assert_same_tokens(model, own, calls, **settings):
    """Each call is a function of an LLM. Returns the engine that drafted."""
    with LLM(model, speculation="none", **settings) as plain, LLM(model, **own, **settings) as drafted:
        engine, _ = drafted.model.engine, Clock(drafted)
        assert isinstance(engine.drafter, HeadDrafter)
        for call in calls:
            outputs = ([replace(each, num_cached_tokens=0) for each in call(llm)] for llm in (drafted, plain))
            assert next(outputs) == next(outputs)
        engine.scheduler.block_manager.audit([])
    assert 0 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    return engine


@pytest.mark.parametrize("family", in_ci_unless(MTP_FAMILIES[4:], MTP_FAMILIES))
def test_logits_are_those_of_transformers_in_chunks_and_from_the_prefix_cache(family, saved, passes):
    folder, head, _ = saved(family)
    with LLM(folder, max_num_batched_tokens=16) as llm:
        draft_eagerly(llm)
        llm.generate(PROMPTS, HOT)
        assert_logits_are_those_of(head, passes)
        passes.clear()
        assert llm.generate([[*PROMPTS[0], 9, 8, 7]], HOT)[0].num_cached_tokens == 32
        assert_logits_are_those_of(head, passes)


@pytest.mark.parametrize(
    ("family", "clusters"),
    [("gemma4_text", 0), ("gemma4_text", 7), pytest.param("gemma4_unified_text", 0, marks=pytest.mark.large)],
)
def test_an_assistants_logits_are_those_of_transformers(family, clusters, saved, passes, monkeypatch):
    folder, head, own = saved(family, clusters)

    def unrounded(checkpoint, quantization, **options):
        return DescribedWeights(checkpoint, None, **options)

    monkeypatch.setattr(draft_loading, "DescribedWeights", unrounded)
    with LLM(folder, **own, max_num_batched_tokens=16) as llm:
        draft_eagerly(llm)
        llm.generate(PROMPTS, HOT)
    assert_logits_are_those_of(head, passes)


@pytest.mark.parametrize("quantization", in_ci_unless({"int4"}, [None, "int8", "int4"]))
@pytest.mark.parametrize("family", ["qwen3_5_text", "glm4_moe", "gemma4_text", "deepseek_v3"])
def test_the_same_tokens_and_bits_as_without(family, quantization, saved):
    folder, _, own = saved(family)
    calls = [lambda llm, params=params: llm.generate(PROMPTS, params) for params in (HOT, PENALISED, GREEDY)]
    calls.append(lambda llm: llm.generate([PROMPTS[0][:32]], replace(PENALISED, max_tokens=0, min_tokens=0)))
    assert_same_tokens(folder, own, calls, quantization=quantization)


@pytest.mark.parametrize("family", ["glm4_moe", "gemma4_text"])
def test_a_cache_that_forces_preemption(family, saved):
    folder, _, own = saved(family)
    size = LLM(folder, **own, max_num_batched_tokens=16).model.plan.footprint
    memory = size.cache_bytes(64) + 2 * size.cache_bytes(32)
    calls = [lambda llm: llm.generate([random_ids(20, seed, 200) for seed in range(3)], replace(HOT, max_tokens=44))]
    settings = {"kv_cache_memory_bytes": memory, "max_num_batched_tokens": 16, "max_model_len": 64}
    assert assert_same_tokens(folder, own, calls, **settings).scheduler.num_preemptions


@pytest.mark.parametrize("caching", [True, False])
def test_a_hybrid_models_head_is_right_after_preemptions(caching, saved, passes):
    """Its cache has few states, and so seldom has enough sequences to run out of blocks."""
    folder, head, _ = saved("qwen3_5_text")
    with LLM(folder, enable_prefix_caching=caching) as llm:
        scheduler, steps = llm.model.engine.scheduler, itertools.count(1)

        def schedule(usual=scheduler.schedule):
            if next(steps) % 4 == 0 and scheduler.running:
                scheduler._preempt(scheduler.running[-1])
            return usual()

        scheduler.schedule = schedule
        draft_eagerly(llm)
        outputs = llm.generate(PROMPTS, HOT)
    assert scheduler.num_preemptions and outputs == LLM(folder, speculation="none").generate(PROMPTS, HOT)
    assert_logits_are_those_of(head, passes)


def test_a_head_that_does_not_fit_is_left_out(saved):
    folder, _, _ = saved("glm4_moe")
    size = LLM(folder, speculation="none").model.plan.footprint
    with LLM(folder, max_model_len=96, kv_cache_memory_bytes=size.cache_bytes(96)) as llm:
        assert llm.model.plan.footprint == size and not isinstance(llm.model.engine.drafter, HeadDrafter)
        assert llm.generate(PROMPTS, HOT) == LLM(folder).generate(PROMPTS, HOT)


def test_a_prefix_from_disk_has_the_heads_keys(saved, tmp_path, passes):
    folder, head, _ = saved("glm4_moe")
    prompt, cached = random_ids(200, vocab=200), []
    for speculation in ("none", "auto", "auto"):
        passes.clear()
        with LLM(folder, speculation=speculation, prefix_cache_dir=tmp_path / "prefixes") as llm:
            if speculation == "auto":
                draft_eagerly(llm)
            cached.append(llm.generate(prompt, HOT)[0].num_cached_tokens)
    assert cached[:2] == [0, 0] and cached[2] > 100
    assert_logits_are_those_of(head, passes)


def test_a_head_in_another_format_does_not_change_how_the_model_computes(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved("qwen3_5_text")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v if "mtp" in k else v.bfloat16() for k, v in tensors.items()}, folder / "model.safetensors")
    monkeypatch.setattr(opening, "multiplies_in_bfloat16", lambda settings: None)  # as where the processor can
    assert_same_tokens(folder, {}, [lambda llm: llm.generate(PROMPTS, HOT)])


def test_with_an_adapter(saved, tmp_path):
    folder, head, _ = saved("qwen3_5_text")
    save_lora(tmp_path, head.model)
    calls = [lambda llm: llm.generate(PROMPTS, HOT, lora="tuned"), lambda llm: llm.generate(PROMPTS, HOT)]
    assert_same_tokens(folder, {}, calls, lora_modules={"tuned": tmp_path})


def test_a_head_that_is_never_right_costs_under_three_percent(saved):
    folder, _, _ = saved("glm4_moe")
    params = replace(GREEDY, max_tokens=200, frequency_penalty=2)
    with LLM(folder) as llm:
        clock = Clock(llm)
        llm.generate([5], params)
    assert clock.stats.draft_tokens and clock.now < 200 * 1.03


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    model, processor = save_vision_model(folder, "qwen3_5")
    return folder, Mtp(folder, model), processor


def test_an_images_embeddings_and_positions_reach_the_head(seeing, passes):
    folder, head, processor = seeing
    image, token = noise(70, 40), head.model.config.image_token_id
    chat, params = (
        [asking(image, "What is this?")],
        replace(HOT, logit_bias={token: -100}, allowed_token_ids=[*range(9, 99)]),
    )
    assert_same_tokens(folder, {}, [lambda llm: llm.chat(chat, params)], max_num_batched_tokens=16)

    tokens, _, got = passes[0]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=[text], images=[image], add_special_tokens=False, return_tensors="pt")
    ids, given = torch.tensor([tokens]), {}
    decoder = head.model.get_decoder()
    decoder.register_forward_pre_hook(lambda module, _, keywords: given.update(keywords), with_kwargs=True)
    with torch.no_grad():
        pixels = {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
        states = head.model.model(ids, mm_token_type_ids=(ids == token).int(), **pixels).last_hidden_state
        positions, embeddings = given["position_ids"][..., 1:], given["inputs_embeds"][:, 1:]
        last = head.head.forward_layer(0, states[:, :-1], positions, None, inputs_embeds=embeddings)[0, -1]
        has_logit = np.isfinite(got)
        np.testing.assert_allclose(got[has_logit], head.head.shared_head(last).numpy()[has_logit], atol=1e-3)


@pytest.mark.parametrize("quantization", in_ci_unless({"int4", None}, ["int8", "int4", None]))
def test_the_head_travels_in_the_archive_and_is_counted(quantization, seeing, tmp_path):
    def built(name, **settings):
        settings = Settings.parse({"quantization": quantization, **settings})
        return Archive(Build(Recipe(str(seeing[0]), name, store=tmp_path, settings=settings)).write())

    archive, alone = built("llm"), built("alone", speculation="none")
    size, without = archive.manifest.footprint, alone.manifest.footprint
    assert size.weight_bytes > without.weight_bytes and size.cache_bytes(16) > without.cache_bytes(16)
    assert_same_tokens(archive.path, {}, [lambda llm: llm.generate(PROMPTS, HOT)])
    with LLM(archive.path) as llm, LLM(alone.path, speculation="auto") as plain:
        assert llm.generate(PROMPTS, GREEDY) == plain.generate(PROMPTS, GREEDY)
        assert isinstance(plain.model.engine.drafter, HeadDrafter) == (not quantization)  # whose files are copied
    for runner in ("reference", "sequential"):
        assert LLM(archive.path, runner=runner, limit_mm_per_prompt=0).generate([5], GREEDY)[0].token_ids


def test_an_assistant_travels_in_the_archive(saved, tmp_path, passes):
    folder, _, own = saved("gemma4_text", 7)
    shutil.copytree(folder, tmp_path / "model")
    gguf_samples.sample_tokenizer().save_pretrained(tmp_path / "model")
    path = Build(Recipe(str(tmp_path / "model"), "llm", store=tmp_path, settings=Settings.parse(own))).write()
    rows = []
    for llm in (LLM(path), LLM(folder, **own)):
        Clock(llm)
        llm.generate(PROMPTS[0], GREEDY)
        rows.append(passes[0][2])
        passes.clear()
    np.testing.assert_array_equal(*rows)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"backbone_hidden_size": 32}, "is for a width"), ({"text_config": None}, "cannot draft for the model")],
)
def test_another_models_assistant_is_refused(changes, message, saved, tiny, tmp_path):
    folder, _, own = saved("gemma4_text")
    edit_json(shutil.copytree(own["speculative_model"], tmp_path / "other") / "config.json", **changes)
    for model in (folder, tiny):
        with pytest.raises(ModelError, match=message):
            LLM(model, speculative_model=tmp_path / "other")


@pytest.mark.parametrize("fault", ["missing", "misshapen", "not finite"])
def test_a_broken_head_does_not_stop_the_model(fault, saved, tmp_path, caplog):
    folder, name = shutil.copytree(saved("qwen3_5_text")[0], tmp_path / "model"), "mtp.layers.0.mlp.up_proj.weight"
    tensors = load_file(folder / "model.safetensors")
    whole = tensors.pop(name)
    tensors |= {"missing": {}, "misshapen": {name: whole[1:]}, "not finite": {name: whole * torch.nan}}[fault]
    save_file(tensors, folder / "model.safetensors")
    with caplog.at_level(logging.WARNING), LLM(folder, allow_fallbacks=False) as llm:
        assert llm.generate(PROMPTS, HOT) == LLM(folder, speculation="none").generate(PROMPTS, HOT)
    assert not caplog.records


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text"])
def test_a_gguf_files_nextn_tensors_are_the_head(family, tmp_path):
    """The head's layer is a copy of the last one, which llama.cpp's converter wrote."""
    with tarfile.open(gguf_samples.RECORDED) as recorded:
        recorded.extract(name := gguf_samples.file_name(family), tmp_path, filter="data")
    reader = gguf.GGUFReader(tmp_path / name)
    architecture = reader.fields["general.architecture"].contents()
    tensors = {each.name.replace("blk.1.", "blk.2."): each.data for each in reader.tensors if "blk.1." in each.name}
    parts = {"eh_proj": (64, 128), "enorm": (64,), "hnorm": (64,), "shared_head_norm": (64,)}
    generator = np.random.default_rng(0)
    own = {part: generator.normal(len(shape) == 1, 0.15, shape).astype(np.float32) for part, shape in parts.items()}
    tensors |= {f"blk.2.nextn.{part}.weight": values for part, values in own.items()}
    keys = {f"{architecture}.block_count": 3, f"{architecture}.nextn_predict_layers": 1}
    path = gguf_samples.rewrite(
        tmp_path / name, tmp_path / "with.gguf", keys=keys, tensors={key: (each, None) for key, each in tensors.items()}
    )
    assert_same_tokens(path, {}, [lambda llm: llm.generate(PROMPTS, HOT)])

    checkpoint = find_checkpoint(path)
    weights = DescribedWeights(checkpoint, None, description=describe(checkpoint.config, with_prediction_head=True))
    head = weights.description.prediction_head
    for part, norm in (
        ("enorm", head.embedding_norm),
        ("hnorm", head.hidden_norm),
        ("shared_head_norm", head.final_norm),
    ):
        np.testing.assert_allclose(weights.floats(norm.weight), own[part], atol=1e-6)
