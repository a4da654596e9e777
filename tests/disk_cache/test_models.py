"""prefix_cache_dir with tsllm.LLM, on tiny models."""

import shutil
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from support.families import NATIVE, in_ci_unless, save_family
from support.loras import save_lora
from support.models import edit_json, random_ids, save_tiny
from support.prediction_heads import Mtp
from support.torchserve import wait_for
from support.vision_models import asking, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.disk_cache.folder import SUBFOLDER
from tsllm.errors import SettingsError
from tsllm.loading.disk_cache import open_folder
from tsllm.native.runtime import instruction_sets
from tsllm.settings import Settings

SCORED = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=3)
PROMPT = random_ids(110, vocab=200)
IN_CI = {"llama", "deepseek_v3", "gemma4_text", "mistral", "lfm2", "nemotron_h", "qwen3_5_text"}


def run(model, cache, prompt=PROMPT, params=SCORED, lora=None, **settings):
    """In an engine of its own."""
    with LLM(model, prefix_cache_dir=cache, **{"num_threads": 1} | settings) as llm:
        return llm.generate(prompt, params, lora=lora)[0]


@pytest.mark.parametrize("family", in_ci_unless(NATIVE.keys() - IN_CI, NATIVE))
def test_a_conversation_goes_on_after_a_restart_with_the_same_bits(family, tmp_path):
    save_family(model := tmp_path / "model", family)
    first = run(model, tmp_path, params=replace(SCORED, max_tokens=60), limit_mm_per_prompt=0)
    turn = PROMPT + first.token_ids + PROMPT[:9]
    again = run(model, tmp_path, turn, limit_mm_per_prompt=0, num_threads=2, max_num_batched_tokens=7)
    assert first.num_cached_tokens == 0 and again.num_cached_tokens > len(PROMPT)
    assert again.logprobs == run(model, None, turn, limit_mm_per_prompt=0).logprobs


def test_a_prediction_head_changes_no_bit_and_has_files_of_its_own(tmp_path):
    Mtp(model := tmp_path / "model", save_family(model, "qwen3_5_text"))
    hot = replace(SCORED, max_tokens=60, temperature=30, seed=5)  # so that some draft tokens are accepted
    turn = PROMPT + run(model, tmp_path, params=hot).token_ids + PROMPT[:9]
    again, plain = (run(model, tmp_path, turn, hot, speculation=name) for name in ("auto", "none"))
    assert again.num_cached_tokens > len(PROMPT) and (plain.num_cached_tokens, plain.logprobs) == (0, again.logprobs)


def test_each_format_and_instruction_set_has_files_of_its_own(tiny, tmp_path):
    variants = [{}, {"quantization": "int8"}, {"quantization": "int4"}]
    variants += [{"kv_cache_dtype": name, "quantization": "int8"} for name in ("float32", "int8")]
    variants += [{"dtype": "bfloat16"}, *[{"instruction_set": "portable"}] * (len(instruction_sets()) > 1)]
    firsts = [run(tiny, tmp_path, **settings) for settings in variants]
    assert {first.num_cached_tokens for first in firsts} == {0}
    for first, settings in zip(firsts, variants, strict=True):
        again = run(tiny, tmp_path, **settings)
        assert (again.num_cached_tokens, again.logprobs) == (96, first.logprobs)


def test_a_model_is_known_by_its_contents_and_not_by_its_path(tiny, tmp_path):
    run(tiny, tmp_path)
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert run(copy, tmp_path, max_model_len=200).num_cached_tokens == 96
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][50, 50] += 0.5
    save_file(tensors, copy / "model.safetensors")
    assert run(copy, tmp_path).num_cached_tokens == 0
    edit_json(copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 777.0})
    assert run(copy, tmp_path).num_cached_tokens == 0


def test_an_adapter_is_known_by_its_contents_and_not_by_its_name_or_number(tmp_path):
    base = save_tiny(model := tmp_path / "model")
    save_lora(a := tmp_path / "a", base, target_modules=["k_proj"])
    save_lora(b := tmp_path / "b", base, target_modules=["v_proj"])  # the same numbers, for another matrix
    first = run(model, tmp_path, lora="x", lora_modules={"x": a})
    with LLM(model, prefix_cache_dir=tmp_path, lora_modules={"x": b}, num_threads=1) as llm:
        llm.model.load_adapter("y", a)
        outputs = [llm.generate(PROMPT, SCORED, lora=name)[0] for name in (None, "x", "y")]
    assert [each.num_cached_tokens for each in outputs] == [0, 0, 96] and outputs[2].logprobs == first.logprobs


@pytest.mark.parametrize("family", in_ci_unless({"gemma3", "qwen3_5"}, ["qwen3_vl", "gemma3", "qwen3_5"]))
def test_an_image_is_known_by_its_embeddings(family, tmp_path):
    def chat(image):
        with LLM(model, prefix_cache_dir=tmp_path, num_threads=1) as llm:
            return llm.chat([asking(image, "What is this? " * 15)], SCORED)[0]

    (model := tmp_path / "model").mkdir()
    save_vision_model(model, family)
    first, other, again = chat(noise(70, 40)), chat(noise(70, 40, 1)), chat(noise(70, 40))
    assert (
        other.num_cached_tokens < 48 <= again.num_cached_tokens and again.logprobs == first.logprobs != other.logprobs
    )


def test_a_program_that_never_closes_its_model_still_writes_everything(tiny, tmp_path):
    script = "import sys, tsllm; tsllm.LLM(sys.argv[1], prefix_cache_dir='cache', num_threads=1)"
    script += f".generate({PROMPT}, tsllm.SamplingParams(max_tokens=1))"
    subprocess.run([sys.executable, "-c", script, tiny], cwd=tmp_path, check=True)
    assert run(tiny, tmp_path / "cache").num_cached_tokens == 96


def test_closing_frees_the_cache_and_the_threads(tiny, tmp_path):
    run(tiny, tmp_path)
    with LLM(tiny, prefix_cache_dir=tmp_path, num_threads=1) as llm:
        llm.generate(PROMPT, SCORED)
        cache = weakref.ref(llm.model.engine.runner._plan.caches[0][1])
    wait_for(lambda: not (cache() or any("tsllm-disk" in each.name for each in threading.enumerate())), 10)


def test_an_archive_cannot_say_where_to_write(tiny_text, tmp_path, caplog):
    settings = Settings.parse({"prefix_cache_dir": tmp_path / "theirs", "prefix_cache_dir_bytes": 1})
    archive = Build(Recipe(str(tiny_text), "stranger", store=tmp_path, zipped=False, settings=settings)).write()
    run(archive, None)
    assert not (tmp_path / "theirs").exists() and "only on stock TorchServe" in caplog.text
    assert [run(archive, tmp_path / "mine").num_cached_tokens for _ in range(2)] == [0, 96]


@pytest.mark.parametrize("runner", ["reference", "packed", "sequential"])
def test_other_runners_refuse_it(runner, tiny, tmp_path):
    with pytest.raises(SettingsError, match=f"needs the native runner on a CPU.*runner is {runner}"):
        LLM(tiny, prefix_cache_dir=tmp_path, runner=runner)


def test_a_gpu_refuses_it_and_a_model_without_prefixes_leaves_the_disk_alone(tmp_path):
    settings, gpu = Settings.parse({"prefix_cache_dir": tmp_path}), SimpleNamespace(name="H100")
    with pytest.raises(SettingsError, match="would run on the H100"):
        open_folder(settings, "generate", gpu, None)
    assert open_folder(settings, "embed", gpu, None) is None
    assert open_folder(replace(settings, prefix_cache_dir_bytes=0), "generate", gpu, None) is None
    assert open_folder(replace(settings, enable_prefix_caching=False), "generate", None, None) is None
    assert not (tmp_path / SUBFOLDER).exists()
