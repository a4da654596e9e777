"""A GGUF model with the mmproj file that llama.cpp's converter wrote for it, against the original in transformers."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from support.commands import run_tsllm
from support.families import in_ci_unless
from support.gguf_samples import rewrite, unpacked
from support.gguf_vision import RECORDED, SAMPLES, SMALLER, sample_model
from support.vision_models import asking, noise
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.formats.gguf.header import read_header
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError, RequestError, SettingsError
from tsllm.settings import Settings

CHAT = [asking(noise(120, 150), "What is this?", noise(33, 60, 1), " And this?")]
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
EXACT = {"max_model_len": 512, "num_threads": 1, "kv_cache_dtype": "float32"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return unpacked(RECORDED, tmp_path_factory.mktemp("mmproj"))


def settings_for(name):
    options = next((options for start, options in SMALLER.items() if name.startswith(start)), None)
    return EXACT | {"mm_processor_kwargs": options}


def scores(source, name="idefics3", **settings):
    """The prompt's ids, and their log-probabilities."""
    with LLM(source, **settings_for(name) | settings) as llm:
        assert llm.model.runner_name == settings.get("runner", "native")
        (output,) = llm.chat(CHAT, SCORED)
    return np.array(output.prompt_token_ids), np.array([each.logprob for each in output.prompt_logprobs])


def assert_as_the_original(source, name, folder, **settings):
    model, processor = sample_model(folder / "original", name)
    images = [part["image"] for part in CHAT[0]["content"] if "image" in part]
    text = processor.apply_chat_template(CHAT, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
    del inputs["attention_mask"]
    ids = inputs["input_ids"][0]
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    got_ids, got = scores(source, name, **settings)
    is_text = (ids != model.config.image_token_id).numpy()
    np.testing.assert_array_equal(got_ids[is_text], ids[is_text])
    np.testing.assert_allclose(got[is_text[1:]], expected[is_text[1:]], atol=2e-3)


def place(converted, folder, model="m-Q4_0.gguf", projector="mmproj-F16.gguf", name="idefics3", **changes):
    """Copies of a sample's two files. `changes` are to the mmproj."""
    if model:
        shutil.copy(converted(name), folder / model)
    if projector:
        copy_projector(converted(f"mmproj-{name}"), folder / projector, **changes)
    return folder / (model or projector)


def copy_projector(source, target, kind=None, **changes):
    target.parent.mkdir(exist_ok=True)
    return rewrite(source, target, kind, **changes)


def taken(model, mmproj="auto"):
    return find_checkpoint(model, mmproj=mmproj).mmproj


@pytest.mark.parametrize("name", in_ci_unless({"gemma4 moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen4_exp"}, SAMPLES))
def test_each_family(name, converted, tmp_path):
    assert_as_the_original(converted(name), name, tmp_path)


@pytest.mark.parametrize("name", ["idefics3", "llava"])
def test_on_transformers_modules(name, converted, tmp_path):
    assert_as_the_original(converted(name), name, tmp_path, runner="packed")


@pytest.mark.parametrize(("name", "token"), [("gemma3", "<image_soft_token>"), ("llava", "<image>")])
def test_a_vocabulary_without_the_images_token(name, token, converted, tmp_path):
    tokens = ["<other>" if each == token else each for each in read_header(converted(name))[0]["tokenizer.ggml.tokens"]]
    place(converted, tmp_path, None, "mmproj-m.gguf", name)
    path = rewrite(converted(name), tmp_path / "m.gguf", keys={"tokenizer.ggml.tokens": tokens})
    assert_as_the_original(path, name, tmp_path)


def test_an_old_file_with_its_mlps_names_swapped(converted, tmp_path):
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    stored = gguf.GGUFReader(converted("mmproj-idefics3")).tensors
    swapped = {t.name.replace(old, new): (t.data, None) for t in stored for old, new in other.items() if old in t.name}
    np.testing.assert_array_equal(
        scores(place(converted, tmp_path, tensors=swapped))[1], scores(converted("idefics3"))[1]
    )


def test_an_archive_of_quantized_files_takes_images(converted, tmp_path):
    path = rewrite(converted("qwen3_vl"), tmp_path / "m.gguf", Type.Q8_0)
    projector = copy_projector(converted("mmproj-qwen3_vl"), tmp_path / "other" / "tower.gguf", Type.Q8_0)
    expected = scores(path, "qwen3_vl", mmproj=projector)[1]
    assert np.abs(expected - scores(converted("qwen3_vl"), "qwen3_vl")[1]).mean() < 0.1
    result = run_tsllm("build", path, "--store", tmp_path / "store", "--name", "m", "--set", f"mmproj={projector}")
    assert "Its vision tower is that of tower.gguf." in result.stdout
    path.unlink(), projector.unlink()
    np.testing.assert_array_equal(scores(archive := tmp_path / "store" / "m.mar", "qwen3_vl")[1], expected)
    with pytest.raises(SettingsError, match="mmproj changes the weights"):
        LLM(archive, mmproj="tower.gguf")


OTHER = {"keys": {"general.name": "another"}}


@pytest.mark.parametrize(
    ("model", "projector", "changes", "is_taken"),
    [
        ("Smol-2B-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", {}, True),
        ("Smol-2B.IQ4_XS.gguf", "mmproj-model-f16.gguf", OTHER, False),
        ("Smol-2B-Q4_K_M.gguf", "mmproj-smol-2b-Q8_0.gguf", OTHER, True),
        ("Smol-2B-Q4_K_M.gguf", "Smol-2B.mmproj-bf16.gguf", OTHER, True),
        ("Smol-2B-tuned-Q4_0.gguf", "mmproj-Smol-2B-f16.gguf", OTHER, False),
        ("Smol-2B-Q4_0.gguf", "mmproj-Smol-2B-tuned-f16.gguf", {}, False),
    ],
)
def test_a_file_beside_the_model_must_be_its_own(model, projector, changes, is_taken, converted, tmp_path):
    path = place(converted, tmp_path, model, projector, **changes)
    assert taken(path) == (projector if is_taken else None)
    assert taken(path, projector) == projector


def test_a_file_that_was_not_taken_is_named_in_the_warning_and_in_the_refusal(converted, tmp_path):
    path, reason = place(converted, tmp_path, **OTHER), "mmproj-F16.gguf fits it, but may be another model's"
    assert any(reason in each.message for each in Build(Recipe(str(path), "m", store=tmp_path)).findings)
    with LLM(path, **EXACT) as llm, pytest.raises(RequestError, match=reason):
        llm.chat(CHAT)


def test_other_files_beside_the_model(converted, tmp_path):
    (tmp_path / "mmproj-damaged.gguf").write_bytes(b"GGUF")
    place(converted, tmp_path, None, "mmproj-q.gguf", "qwen2_vl")
    checkpoint = find_checkpoint(path := place(converted, tmp_path, projector=None), mmproj="auto")
    assert (checkpoint.mmproj, checkpoint.why_no_mmproj) == (None, "")
    for name in ("mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf", "mmproj-BF16.gguf"):
        place(converted, tmp_path, None, name)
    assert taken(path) == "mmproj-m-f16.gguf"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"clip.projector_type": "pixtral"}}, "of the type 'pixtral', and tsllm reads"),
        ({"keys": {"clip.projector_type": "gemma3"}}, "type gemma3, and the model of the architecture llama"),
        ({"keys": {"clip.has_vision_encoder": False}}, "no vision tower"),
        ({"keys": {"clip.vision.novel": 2}}, "clip.vision.novel"),
        ({"keys": {"clip.vision.patch_size": None}}, "no 'vision.patch_size'"),
        ({"keys": {"clip.vision.projector.scale_factor": 0}}, "do not fit together"),
        ({"keys": {"clip.vision.block_count": 1}}, "v.blk.1.* no place"),
        ({"tensors": {"v.novel.weight": (np.ones(4, np.float32), None)}}, "'v.novel.weight'"),
        ({"tensors": {"mm.model.fc.weight": (np.ones((32, 64), np.float32), None)}}, "32 values, and the model's 64"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error_only_if_it_was_named(changes, message, converted, tmp_path):
    path = place(converted, tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        LLM(path, mmproj="mmproj-F16.gguf")
    checkpoint = find_checkpoint(path, mmproj="auto")
    assert not checkpoint.mmproj
    assert "mmproj-F16.gguf, cannot be used" in checkpoint.why_no_mmproj


def test_a_setting_that_cannot_apply(converted, tiny):
    with pytest.raises(ModelError, match="no such file"):
        LLM(converted("idefics3"), mmproj="absent.gguf")
    with pytest.raises(SettingsError, match="for a model in a GGUF file"):
        LLM(tiny, mmproj=converted("mmproj-idefics3"))


@pytest.mark.parametrize(
    ("others", "settings", "expected"),
    [
        (["mmproj-Q8_0.gguf", "mmproj-F16.gguf"], {}, "mmproj-F16.gguf"),
        (["mmproj-base-F16.gguf", "m-Q8_0.gguf"], {}, "mmproj-base-F16.gguf"),
        (["mmproj-n-F16.gguf", "n-Q8_0.gguf"], {}, None),
        (["mmproj-n-F16.gguf", "mmproj-m-Q8_0.gguf", "n-Q8_0.gguf"], {}, "mmproj-m-Q8_0.gguf"),
        (["mmproj-Q8_0.gguf", "mmproj-F16.gguf"], {"mmproj": "mmproj-Q8_0.gguf"}, "mmproj-Q8_0.gguf"),
        (["mmproj-F16.gguf"], {"limit_mm_per_prompt": 0}, None),
    ],
)
def test_a_hub_repository_gives_one_file_at_most(others, settings, expected, converted, hub, tmp_path):
    place(converted, hub.folder, projector=None)
    for name in others:
        place(converted, hub.folder, *((None, name) if "mmproj" in name else (name, None)), **OTHER)
    recipe = Recipe("owner/model:Q4_0", "m", store=tmp_path / "store", settings=Settings.parse(settings))
    assert Build(recipe).checkpoint.mmproj == expected
    assert hub.fetched == {"m-Q4_0.gguf", expected} - {None}
    hub.is_online = False
    assert Build(recipe).checkpoint.mmproj == expected
