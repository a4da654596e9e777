"""Adapters that are loaded and unloaded while the model serves."""

import contextlib
import gc
import itertools
import json
import shutil
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from support.embedders import TEXTS, save_embedder
from support.families import save_family
from support.loras import save_lora
from support.models import SMOL, edit_json, random_ids, save_tiny
from tsllm import LLM, SamplingParams
from tsllm.engine.thread import EngineThread
from tsllm.errors import RequestError
from tsllm.loading import ledger, lora_manager
from tsllm.platform import memory

SCORED = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=2)
LONG = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, logprobs=2)
PROMPT = random_ids(50)
WEIGHTS = "adapter_model.safetensors"
RUNNERS = ["native", "reference", "packed", "sequential"]


def logprobs(llm, lora, params=SCORED):
    return llm.generate(PROMPT, params, lora=lora)[0].logprobs


def request(llm, lora, params=SCORED):
    generation = llm.model.input_processor.prepare(PROMPT, params)
    generation.adapter = llm.model.input_processor.adapter_number(lora)
    return generation


def finish(engine):
    while engine.busy:
        engine.step()


@pytest.mark.parametrize(
    "settings",
    [*({"runner": name} for name in RUNNERS), {"quantization": "int8"}, {"speculation": "ngram"}],
    ids=lambda settings: next(iter(settings.values())),
)
def test_a_loaded_adapter_gives_the_bits_of_one_given_at_the_start(settings, tuned, tmp_path):
    folder, _, loras = tuned
    settings |= {"enable_prefix_caching": False}
    given, llm = LLM(folder / "base", lora_modules=loras, **settings), LLM(folder / "base", **settings)
    base = logprobs(llm, None)
    for name, path in loras.items():
        llm.model.load_adapter(name, copy := shutil.copytree(path, tmp_path / name))
        shutil.rmtree(copy)
    assert llm.model.input_processor.loras == tuple(loras)
    for unloaded in loras:
        for name in llm.model.input_processor.loras:
            assert base != logprobs(llm, name) == logprobs(given, name)
        llm.model.unload_adapter(unloaded)
        assert logprobs(llm, None) == base
        with pytest.raises(RequestError, match=f"no adapter '{unloaded}'"):
            logprobs(llm, unloaded)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
def test_a_name_and_a_number_that_are_used_again_meet_nothing_of_the_old_adapter(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    for seed, name in enumerate(("old", "new")):
        save_lora(tmp_path / name, base, seed, target_modules=["v_proj", "w1"])
    llm = LLM(tmp_path / "base", lora_modules={"a": tmp_path / "old"})
    pool = llm.model.engine.scheduler.block_manager
    for name in (None, "a") * 2:
        llm.generate(PROMPT, SCORED, lora=name)
    assert llm.generate(PROMPT, SCORED, lora="a")[0].num_cached_tokens > 0
    llm.model.unload_adapter("a")
    pool.audit([])
    llm.model.load_adapter("a", tmp_path / "new")
    assert llm.model.input_processor.adapter_number("a") == 1
    (output,) = llm.generate(PROMPT, SCORED, lora="a")
    assert output.num_cached_tokens == 0
    assert output.logprobs == logprobs(LLM(tmp_path / "base", lora_modules={"a": tmp_path / "new"}), "a")
    assert llm.generate(PROMPT, SCORED)[0].num_cached_tokens > 0


def test_running_requests_finish_and_those_that_have_not_started_fail(tuned):
    folder, _, loras = tuned
    llm = LLM(folder / "base", lora_modules={"a": loras["all"]}, max_num_seqs=1)
    model, engine, expected = llm.model, llm.model.engine, logprobs(llm, "a")
    running, sibling, waiting, validated = (request(llm, "a") for _ in range(4))
    sibling.request, bystander = running.request, request(llm, None)
    engine.add(running)
    engine.step()
    for generation in (sibling, waiting, bystander):
        engine.add(generation)
    memory_of_old = weakref.ref(engine.runner.adapters.loaded[1].memory.base)

    model.unload_adapter("a")
    model.load_adapter("a", loras["two"])
    assert model.input_processor.adapter_number("a") == 2
    assert memory_of_old() is not None
    finish(engine)
    assert memory_of_old() is None
    model.load_adapter("b", loras["mixed"])
    assert model.input_processor.adapter_number("b") == validated.adapter
    engine.add(validated)

    assert running.output().logprobs == sibling.output().logprobs == expected
    assert bystander.output().logprobs == logprobs(llm, None)
    for generation in (waiting, validated):
        with pytest.raises(RequestError, match="'a' was unloaded before this request started") as caught:
            generation.output()
        assert caught.value.status == 404
    engine.scheduler.block_manager.audit([])


def test_streams_go_on_while_the_files_are_read(tuned, monkeypatch):
    folder, _, loras = tuned
    llm = LLM(folder / "base", lora_modules={"a": loras["two"]})
    expected = [logprobs(llm, name, LONG) for name in (None, "a")]
    host, threads = llm.model.engine.runner.adapters, {}
    prepare, add = host.prepare_adapter, host.add_adapter

    def run(generations):
        ended = threading.Semaphore(0)
        for generation in generations:
            generation.listener = lambda update: update.finish_reason and ended.release()
        thread.add(generations)
        return ended

    def whole_requests_then_prepare(changes):
        ended = run(during := [request(llm, name, LONG) for name in (None, "a")])
        assert all(ended.acquire(timeout=60) for _ in during)
        assert [each.output().logprobs for each in during] == expected
        return prepare(changes)

    def noting_the_thread(*arguments):
        threads["add"] = threading.current_thread().name
        add(*arguments)

    with contextlib.closing(EngineThread(llm.model.engine)) as thread, thread.reading():
        with monkeypatch.context() as patch:
            patch.setattr(host, "prepare_adapter", whole_requests_then_prepare)
            patch.setattr(host, "add_adapter", noting_the_thread)
            llm.model.load_adapter("b", loras["all"])
        assert threads == {"add": "tsllm-engine"}

        run(streams := [request(llm, name, LONG) for name in (None, "a")])
        stale = request(llm, "b")
        while not all(each.finish_reason for each in streams):
            llm.model.unload_adapter("b")
            llm.model.load_adapter("b", loras["all"])
        llm.model.unload_adapter("b")
        thread.news.clear()
        thread.add([stale])
        while not stale.finish_reason:
            assert thread.news.wait(60)
    assert [each.output().logprobs for each in streams] == expected
    assert stale.error.status == 404


def damaged(change):
    def make(folder):
        save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)

    return make


def with_last_value(value, dtype):
    def change(tensors):
        tensors[max(tensors)][-1, -1] = value
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}

    return damaged(change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is not a PEFT adapter"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "not a whole safet"),
        (lambda folder: (folder / "adapter_config.json").write_text("{"), "adapter_config.json"),
        (lambda folder: edit_json(folder / "adapter_config.json", use_dora=True), "lacks .*magnitude_vector"),
        (lambda folder: edit_json(folder / "adapter_config.json", base_model_name_or_path="x/y"), "trained on x/y"),
        (lambda folder: save_lora(folder, save_tiny(folder / "other", hidden_size=48)), "Give the original model"),
        (damaged(lambda tensors: dict(list(tensors.items())[1:])), "no matching lora_A and lora_B"),
        (with_last_value(torch.nan, torch.float32), "NaN or infinity"),
        (with_last_value(-torch.inf, torch.bfloat16), "NaN or infinity"),
    ],
)
def test_bad_files_are_refused_with_their_cause(spoil, message, tuned, tmp_path):
    folder, _, loras = tuned
    llm = LLM(folder / "base", lora_modules={"a": loras["two"]})
    before = logprobs(llm, "a")
    spoil(shutil.copytree(loras["all"], tmp_path / "b"))
    with pytest.raises(RequestError, match=f"^Cannot load the adapter 'b': .*{message}") as caught:
        llm.model.load_adapter("b", tmp_path / "b", source=SMOL)
    assert caught.value.status == 400
    assert (llm.model.input_processor.loras, [*llm.model.engine.runner.adapters.loaded]) == (("a",), [1])
    assert logprobs(llm, "a") == before


def test_names_and_limits_are_checked(tuned, monkeypatch):
    folder, _, loras = tuned
    model = LLM(folder / "base", lora_modules={"a": loras["two"]}).model
    monkeypatch.setattr(lora_manager, "MAX_LORAS", 1)
    for name, status, message in (
        ("a", 409, "has an adapter 'a' already"),
        *((name, 400, "cannot name an adapter") for name in ("", "../b", "b\n", "b" * 101)),
        ("b", 400, "1 adapters, which is the limit"),
    ):
        with pytest.raises(RequestError, match=message) as caught:
            model.load_adapter(name, loras["all"])
        assert caught.value.status == status
    with pytest.raises(RequestError, match=r"no adapter 'b'\. Its adapters are a") as caught:
        model.unload_adapter("b")
    assert (caught.value.status, model.input_processor.loras) == (404, ("a",))


def test_memory_is_claimed_before_it_is_touched_and_a_lack_of_it_is_refused(tuned, monkeypatch):
    folder, _, loras = tuned
    llm = LLM(folder / "base")
    host, rooms, claimed = llm.model.engine.runner.adapters, {"adaptertest": 1000}, []
    monkeypatch.setattr(memory, "memory_by_limit", lambda: rooms)
    prepare = host.prepare_adapter

    def noting_the_claim(changes):
        claimed.append((ledger.reserved_memory(), host.adapter_bytes(changes)))
        return prepare(changes)

    monkeypatch.setattr(host, "prepare_adapter", noting_the_claim)
    with pytest.raises(RequestError, match=r"needs .* of memory, and .* is available") as caught:
        llm.model.load_adapter("a", loras["all"])
    assert (caught.value.status, claimed, llm.model.input_processor.loras) == (507, [], ())
    rooms["adaptertest"] = 1 << 30
    llm.model.load_adapter("a", loras["all"])
    ((reserved, size),) = claimed
    assert (reserved, ledger.reserved_memory()) == (size, 0)


@pytest.mark.parametrize("cycles", [40, pytest.param(5000, marks=pytest.mark.large)])
def test_cycles_leave_nothing_behind(cycles, tuned):
    folder, _, loras = tuned
    llm, params = LLM(folder / "base"), SamplingParams(max_tokens=1, temperature=0)

    numbers = itertools.count()

    def usage_after(count):
        for number in itertools.islice(numbers, count):
            llm.model.load_adapter(name := f"a{number}", loras["two"])
            llm.generate(PROMPT, params, lora=name)
            llm.model.unload_adapter(name)
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive
        groups = llm.model.engine.scheduler.block_manager.groups.values()
        return tracemalloc.get_traced_memory()[0], memory.resident_bytes(), [each.num_touched for each in groups]

    usage_after(3)
    tracemalloc.start()
    try:
        before, after = usage_after(5), usage_after(cycles)
        # A table of the whole process, such as that of weakref.finalize, may be rebuilt once and so become traced.
        # A leak shows every time.
        for _ in range(2):
            if after[0] - before[0] >= 4000:
                before, after = after, usage_after(cycles)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 4000
    assert after[1] - before[1] < 4 << 20
    assert after[2] == before[2]


def test_transformers_modules_have_hooks_only_while_an_adapter_needs_them(tuned):
    folder, _, loras = tuned
    llm = LLM(folder / "base", runner="packed")
    modules = dict(llm.model.engine.runner.decoder.model.named_modules())

    def hooked():
        return {
            name.rpartition(".")[2] for name, each in modules.items() if each._forward_hooks or each._forward_pre_hooks
        }

    assert hooked() == set()
    for name in ("two", "head"):
        llm.model.load_adapter(name, loras[name])
    llm.model.unload_adapter("head")
    assert hooked() == {"", "q_proj", "v_proj"}
    llm.model.unload_adapter("two")
    assert hooked() == set()


def test_adapters_make_no_cycle_that_would_keep_a_closed_model(tuned):
    folder, _, loras = tuned
    llm = LLM(folder / "base")
    gc.collect()  # exceptions that were caught while the chat template was probed still hold the loader's frame
    llm.model.load_adapter("a", loras["all"])
    runner = weakref.ref(llm.model.engine.runner)
    llm.close()
    assert runner() is None


def test_an_embedder_loads_adapters_too(tmp_path):
    base = AutoModel.from_pretrained(save_embedder(tmp_path / "base", "bert"))
    tuned_model = save_lora(tmp_path / "a", base, target_modules=["query", "intermediate.dense"])
    llm = LLM(tmp_path / "base", pooling="mean")
    plain = llm.embed(TEXTS[0])
    llm.model.load_adapter("a", tmp_path / "a")
    with torch.no_grad():
        ids = torch.tensor([llm.encode(TEXTS[0], add_special_tokens=True)])
        np.testing.assert_allclose(llm.embed(TEXTS[0], lora="a"), tuned_model(ids).last_hidden_state.mean(1), atol=1e-5)

    (tmp_path / "a" / "1_Pooling").mkdir()
    (tmp_path / "a" / "1_Pooling" / "config.json").write_text('{"pooling_mode_cls_token": true}')
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (tmp_path / "a" / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(RequestError, match="saved with other pooling"):
        llm.model.load_adapter("b", tmp_path / "a")
    llm.model.unload_adapter("a")
    np.testing.assert_array_equal(llm.embed(TEXTS[0]), plain)
