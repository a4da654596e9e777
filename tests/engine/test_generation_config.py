"""generation_config.json against transformers' generate, and the request options of the same make."""

import re
import shutil
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from support.models import edit_json, random_ids
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.folder import Checkpoint
from tsllm.engine.defaults import Defaults
from tsllm.engine.engine import Engine
from tsllm.engine.generation_config import APPLIED, HARMLESS, REFUSED
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.engine.stats import Stats
from tsllm.errors import ModelError, RequestError, SettingsError
from tsllm.native.runtime import Runtime
from tsllm.runners.base import RunnerOutput
from tsllm.sampling.base import sample_row
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.sampling.torch_sampler import TorchSampler
from tsllm.settings import Settings

PROMPT, LENGTH = [*random_ids(6), 2, *random_ids(6)[:3]], 24
GREEDY = SamplingParams(max_tokens=LENGTH, temperature=0)

# Each is made from the tokens that the model gives without it, so that it changes them.
CONFIGS = {
    "bad word": lambda t: {"bad_words_ids": [[t[2]], [2]]},
    "bad phrases": lambda t: {"bad_words_ids": [t[1:4], t[4:6], [t[0], 9, t[2]]]},
    "bad phrase begun in the prompt": lambda t: {"bad_words_ids": [[*PROMPT[-2:], *t[:2]]]},
    "an end is no bad word": lambda t: {"eos_token_id": t[3], "bad_words_ids": [[t[3]]]},
    "sequence_bias": lambda t: {"sequence_bias": [[[t[0]], -1.5], [[PROMPT[-1], 7], 4.0], [[7], 1.0], [[7, 8], 9.0]]},
    "bias, then penalty": lambda t: {"sequence_bias": [[[7], 4.0]], "repetition_penalty": 1.7},
    "suppress_tokens": lambda t: {"suppress_tokens": [*t[:4], 9999]},
    "begin_suppress_tokens": lambda t: {"begin_suppress_tokens": t[:4]},
    **{
        f"no_repeat_ngram_size {size}": lambda t, size=size: {"no_repeat_ngram_size": size} | loop(*PROMPT[:4])
        for size in (1, 2, 3)
    },
    "encoder_no_repeat_ngram_size": lambda t: {"encoder_no_repeat_ngram_size": 2} | loop(*PROMPT[:2], 7, 8),
    "encoder_repetition_penalty": lambda t: {"encoder_repetition_penalty": 3.0, "repetition_penalty": 1.2},
    "min_new_tokens": lambda t: {"min_new_tokens": 5, "min_length": 30, "sequence_bias": [[[2], 30.0]]},
    "min_length": lambda t: {"min_length": len(PROMPT) + 4, "sequence_bias": [[[2], 30.0]]},
    "max_new_tokens": lambda t: {"max_new_tokens": 5, "max_length": 12},
    "max_length": lambda t: {"max_new_tokens": None, "max_length": len(PROMPT) + 3},
    "forced_eos_token_id": lambda t: {"forced_eos_token_id": [5, 2], "min_new_tokens": LENGTH},
    "decay": lambda t: {"exponential_decay_length_penalty": [3, 1.3], "repetition_penalty": 1.5},
    "decay and a least length": lambda t: {"exponential_decay_length_penalty": [0, 2.0], "min_new_tokens": 9},
}


def loop(*tokens):
    """A bias that makes the model go round these, which gives n-gram speculation something to draft."""
    pairs = zip(tokens, [*tokens[1:], tokens[0]], strict=True)
    return {"sequence_bias": [[[tokens[0]], 10.0], *([list(pair), 30.0] for pair in pairs)]}


class Queued:
    """A runner for the overlapped engine, and one whose logits the torch sampler takes."""

    def __init__(self, runner):
        self.vocab_size, self._runner = runner.vocab_size, runner

    def run(self, spans):
        return RunnerOutput(torch.tensor(self._runner.run(spans).logits))

    def start(self, spans, sampled):
        filled = [array("i", [int(sampled[-1 - t]) if t < 0 else t for t in span.tokens]) for span in spans]
        return self.run([span._replace(tokens=tokens) for span, tokens in zip(spans, filled, strict=True)])


@pytest.fixture(scope="module")
def original(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_model_len=64)


@pytest.fixture(scope="module")
def engines(tiny):
    def engine(**settings):
        return LLM(tiny, max_model_len=64, **settings).model.engine

    other, ahead, drafted = engine(), engine(), engine(speculative_model=tiny)
    drafted.drafter.clock = lambda: drafted.stats.draft_tokens * 0.01 + steps[0]  # so that drafting always pays
    steps, run = [0], drafted.runner.run
    drafted.runner.run = lambda spans: steps.__setitem__(0, steps[0] + 1) or run(spans)
    made = {
        "native": engine(speculation="none"),
        "n-grams": engine(speculation="ngram"),
        "draft": drafted,
        "torch": Engine(Queued(other.runner), other.scheduler, TorchSampler(), max_draft_tokens=4),
        "overlapped": OverlappedEngine(Queued(ahead.runner), ahead.scheduler, TorchSampler()),
    }
    for each in made.values():
        each.stats = Stats()
    return made


@pytest.fixture
def saved(tiny, tmp_path):
    """Makes a copy of the model with a generation config that transformers has written."""

    def save(source=tiny, **keys):
        folder = shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        GenerationConfig(**{"eos_token_id": 2} | keys).to_json_file(folder / "generation_config.json")
        return folder

    return save


def inputs_for(llm, folder, **override):
    inputs = llm.model.input_processor
    return replace(inputs, defaults=Defaults.read(Checkpoint(folder), inputs.tokenizer, override, inputs.vocab_size))


def generated(model, folder, prompt, **options):
    model.generation_config = GenerationConfig.from_pretrained(folder)
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def run(engine, generation):
    engine.add(generation)
    while engine.busy:
        engine.step()
    return generation.output()


def test_every_key_of_transformers_is_accounted_for():
    ours = [key for key in (*APPLIED, *REFUSED, *HARMLESS) if not key.startswith("general.")]
    assert sorted(ours) == sorted({*GenerationConfig().to_dict(), "presence_penalty", "frequency_penalty"})


@pytest.mark.parametrize("name", CONFIGS)
def test_greedy_tokens_are_those_of_generate(name, original, llm, engines, saved):
    usual = generated(original, saved(max_new_tokens=LENGTH), PROMPT)
    folder = saved(**{"max_new_tokens": LENGTH} | CONFIGS[name](usual))
    expected, inputs = generated(original, folder, PROMPT), inputs_for(llm, folder)
    assert expected != usual
    for kind, engine in engines.items():
        assert run(engine, inputs.prepare(PROMPT, SamplingParams(temperature=0))).token_ids == expected, kind


@pytest.mark.parametrize("kind", ["n-grams", "draft", "torch"])
def test_bans_hold_after_draft_tokens_that_came_true(kind, original, llm, engines, saved):
    folder, engine = saved(max_new_tokens=50, no_repeat_ngram_size=7, **loop(7, 8, 9, 10)), engines[kind]
    before = engine.stats.accepted_tokens
    output = run(engine, inputs_for(llm, folder).prepare(PROMPT, SamplingParams(temperature=0)))
    assert output.token_ids == generated(original, folder, PROMPT)
    assert engine.stats.accepted_tokens > before


def test_a_forced_first_token_puts_off_those_suppressed_at_the_beginning(original, llm, saved):
    second = generated(original, saved(max_new_tokens=4, forced_bos_token_id=0), [9])[1]
    folder = saved(max_new_tokens=4, forced_bos_token_id=0, begin_suppress_tokens=[second])
    for prompt in ([9], [9, 0], PROMPT):
        output = run(llm.model.engine, inputs_for(llm, folder).prepare(prompt, SamplingParams(temperature=0)))
        assert output.token_ids == generated(original, folder, prompt)


@pytest.mark.parametrize(
    "keys",
    [
        {"typical_p": 0.4},
        {"top_h": 0.5},
        {"epsilon_cutoff": 0.01},
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.1},
        {"top_h": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "temperature": 1.4},
        {"top_k": 30, "top_p": 0.9, "typical_p": 0.8, "epsilon_cutoff": 0.03, "eta_cutoff": 0.2, "temperature": 0.8},
        {"encoder_repetition_penalty": 2.0, "repetition_penalty": 1.3, "top_k": 9, "suppress_tokens": [3, 4]},
    ],
    ids=str,
)
def test_sampling_has_the_odds_of_generate(keys, original, llm, saved):
    folder = saved(**{"do_sample": True, "top_k": 0, "max_new_tokens": 1} | keys)
    original.generation_config = GenerationConfig.from_pretrained(folder)
    result = original.generate(
        torch.tensor([PROMPT]), return_dict_in_generate=True, output_scores=True, output_logits=True
    )
    expected, logits, inputs = result.scores[0][0].softmax(-1).numpy(), result.logits[0], inputs_for(llm, folder)
    generations = [inputs.prepare(PROMPT, SamplingParams(seed=seed)) for seed in range(400)]
    rows = [sample_row(at, each, each.tokens, logits.shape[1]) for at, each in enumerate(generations)]
    assert TorchSampler().adjusted(logits, rows[:1], {})[0].softmax(-1).numpy() == pytest.approx(expected, abs=1e-6)
    for sampler in (NativeSampler(Runtime()), TorchSampler()):
        counts = np.bincount(sampler.choose(logits.repeat(len(rows), 1), rows, [])[0], minlength=len(expected))
        assert not counts[expected == 0].any()
        assert (abs(counts - len(rows) * expected) <= 4.5 * np.sqrt(len(rows) * expected) + 3).all()


def test_stop_strings_end_a_reply_where_generate_does(tiny_text, saved):
    llm, model = LLM(tiny_text, max_model_len=64), AutoModelForCausalLM.from_pretrained(tiny_text)
    tokenizer, prompt = AutoTokenizer.from_pretrained(tiny_text), llm.encode("Once upon a time")
    pieces = [tokenizer.decode(token) for token in llm.generate(prompt, GREEDY)[0].token_ids]
    across, begun = pieces[3][-2:] + pieces[4][:2], "time" + pieces[0] + pieces[1][0]
    for stops, text in ((across, "".join(pieces[:4])[:-2]), (["nowhere", begun], "".join(pieces[:2]))):
        folder = saved(tiny_text, stop_strings=stops, max_new_tokens=LENGTH)
        inputs = inputs_for(llm, folder)
        output = run(llm.model.engine, generation := inputs.prepare(prompt, replace(GREEDY, stop="elsewhere")))
        assert output.token_ids == generated(model, folder, prompt, tokenizer=tokenizer)
        assert (output.text, output.finish_reason, generation.stop_string) == (text, "stop", None)
        assert run(llm.model.engine, inputs.prepare(prompt, replace(GREEDY, ignore_eos=True))).text == "".join(pieces)


def test_a_request_wins_over_the_config(llm, saved):
    def output(inputs, **options):
        return run(llm.model.engine, inputs.prepare(PROMPT, SamplingParams(temperature=0, **options)))

    eager = inputs_for(llm, saved(min_new_tokens=5, sequence_bias=[[[2], 30.0]]))
    assert [len(output(eager, min_tokens=least).token_ids) for least in (None, 0, 8)] == [6, 1, 9]
    short = inputs_for(llm, saved(max_new_tokens=3, forced_eos_token_id=2))
    cut = output(short, max_tokens=7)
    assert (len(cut.token_ids), cut.token_ids[-1], cut.finish_reason) == (7, 2, "length")
    assert output(short, allowed_token_ids=[8]).token_ids == [8, 8, 8]
    assert (
        output(inputs_for(llm, saved(no_repeat_ngram_size=1)), allowed_token_ids=[8], max_tokens=3).token_ids == [8] * 3
    )
    assert len(output(inputs_for(llm, saved(max_length=4))).token_ids) > 4  # the prompt is past it
    with pytest.raises(RequestError, match="No token may come next") as caught:
        output(inputs_for(llm, saved(bad_words_ids=[[8, 8]])), allowed_token_ids=[8])
    assert caught.value.status == 400


def test_a_model_that_asks_for_nothing_has_no_bias(llm, saved):
    neutral = GenerationConfig._get_default_generation_params() | {"do_sample": True, "penalty_alpha": 0.6}
    neutral |= {"min_length": -1, "top_k": 0.0}  # as fine-tuning scripts leave them
    generation = inputs_for(llm, saved(**neutral, chat_format="chatml")).prepare(PROMPT, SamplingParams())
    assert (generation.rules, generation.warpers, sample_row(0, generation, generation.tokens, 9).bias) == (None,) * 3


def test_config_json_serves_where_there_is_no_other(saved):
    folder = saved()
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", max_length=20, do_sample=False, no_repeat_ngram_size=2, **loop(7, 8))
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=LENGTH)[0, len(PROMPT) :].tolist()
    llm = LLM(folder, max_model_len=64)
    assert llm.generate(PROMPT, GREEDY)[0].token_ids == expected
    assert not llm.model.input_processor.defaults.sampling


def test_sequence_bias_as_save_pretrained_writes_a_mapping(llm, saved):
    inputs = inputs_for(llm, saved(sequence_bias={(7,): 20.0, (7, 8): 50.0}))
    assert run(llm.model.engine, inputs.prepare(PROMPT, GREEDY)).token_ids[:4] == [7, 8, 7, 8]


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 4, "max_time": 5.0},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"force_words_ids": [[5]]},
        {"dola_layers": "high"},
        {"guidance_scale": 2.0},
        {"watermarking_config": {"bias": 2.0}},
        {"token_healing": True},
        {"bad_words_ids": [5, 6]},
        {"forced_eos_token_id": 9999},
        {"no_repeat_ngram_size": 2.5},
        {"sequence_bias": [[[5], float("nan")]]},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_what_is_not_applied_is_refused_with_the_override_that_drops_it(keys, llm, saved):
    edit_json((folder := saved()) / "generation_config.json", **keys)
    with pytest.raises(ModelError, match=f"generation_config.json.* {next(iter(keys))} ") as caught:
        inputs_for(llm, folder, top_p=0.5)
    advised = Settings.parse(dict(re.findall(r"--set '(\w+)=(.*)'", str(caught.value))))
    assert inputs_for(llm, folder, **advised.override_generation_config).defaults.sampling["top_p"] == 0.5
    with pytest.raises(SettingsError, match=f"override_generation_config.* {next(iter(keys))} "):
        inputs_for(llm, saved(), **keys)


def test_a_build_and_a_load_refuse_it_and_an_archive_keeps_the_override(tiny_text, saved, tmp_path):
    folder = saved(tiny_text, num_beams=4, **loop(7, 8))
    with pytest.raises(ModelError, match="beam search"):
        LLM(folder)
    with pytest.raises(ModelError, match="beam search"):
        Build(Recipe(str(folder), "m", store=tmp_path))
    settings = Settings.parse({"override_generation_config": {"num_beams": None}, "max_model_len": 64})
    path = Build(Recipe(str(folder), "m", store=tmp_path, settings=settings)).write()
    assert LLM(path).generate(PROMPT, GREEDY)[0].token_ids[:4] == [7, 8, 7, 8]
