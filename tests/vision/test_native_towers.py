"""The native towers and processors, against transformers' own."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from support.families import QWEN_VISION, VISION
from support.vision_models import SMOLVLM, VISION_MODELS, asking, noise, save_vision_model
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime, instruction_sets
from tsllm.settings import Settings
from tsllm.text.tokenizer.auto_tokenizer import load_tokenizer
from tsllm.vision.hf_processor import HfImageProcessor
from tsllm.vision.hf_tower import HfTower
from tsllm.vision.native import layers
from tsllm.vision.native.processors import open_processor
from tsllm.vision.native.tower import NativeTower

# Heads of 72 and 80, as SigLIP's and Qwen's are, and MLPs that are not whole blocks.
SIGLIP = VISION | {"hidden_size": 144, "intermediate_size": 100, "num_hidden_layers": 3}
QWEN = QWEN_VISION | {"hidden_size": 160, "intermediate_size": 100, "depth": 3}
TOWERS = {
    "idefics3": {"vision_config": SIGLIP | {"image_size": 32}},
    "gemma3": {"vision_config": SIGLIP | {"image_size": 48}, "mm_tokens_per_image": 9},
    "llava": {"vision_config": SIGLIP | {"image_size": 32}},
    "llava siglip": {
        "vision_config": SIGLIP | {"image_size": 32, "patch_size": 6, "model_type": "siglip_vision_model"},
        "vision_feature_layer": [-1, 0, 2],
        "vision_feature_select_strategy": "full",
        "multimodal_projector_bias": False,
    },
    "qwen2_vl": {"vision_config": {"embed_dim": 160, "depth": 2}},
    "qwen2_5_vl": {"vision_config": QWEN | {"window_size": 24, "fullatt_block_indexes": [1]}},
    "qwen3_vl": {"vision_config": QWEN | {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 49}},
    "qwen3_5": {"vision_config": QWEN | {"hidden_size": 144}},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(name):
        if name not in made:
            family, changes = name.split()[0], TOWERS[name]
            vision = VISION_MODELS[family][0]["vision_config"] | changes["vision_config"]
            folder = made[name] = tmp_path_factory.mktemp("tower")
            save_vision_model(folder, family, **changes | {"vision_config": vision})
        return Checkpoint(made[name])

    return save


def native_tower(checkpoint, quantization=None, **settings):
    tower = NativeTower(checkpoint, None, DescribedWeights(checkpoint, quantization), Settings.parse(settings))
    tower.load_on_cpu(2, may_round=False)
    return tower


def expected_embeddings(checkpoint, inputs):
    tower = HfTower(checkpoint, None)
    tower.load("cpu", "float32", torch.get_num_threads())
    return tower.embed({name: torch.as_tensor(value) for name, value in inputs.items()})


def processed(checkpoint, image, **options):
    return open_processor(checkpoint, load_tokenizer(checkpoint), options)(image).inputs


def cosines(one, other):
    return (one * other).sum(-1) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)


def copy_of(checkpoint, folder, file, change):
    """With one of its JSON files changed."""
    for path in checkpoint.folder.iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    change(values := json.loads((folder / file).read_text()))
    (folder / file).write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("name", TOWERS)
def test_embeddings_equal_those_of_transformers(name, saved, monkeypatch):
    checkpoint = saved(name)
    inputs = processed(checkpoint, noise(80, 56))
    expected, tower = expected_embeddings(checkpoint, inputs), native_tower(checkpoint)
    whole = tower.embed(inputs)
    np.testing.assert_allclose(whole, expected, atol=1e-4 * np.abs(expected).max())
    assert {each.name for each in tower.weights} == {each.name for each in HfTower(checkpoint, None).weights}
    for dtype in ("auto", "bfloat16", "int16"):
        rounded = native_tower(checkpoint, "int4", mm_encoder_dtype=dtype).embed(inputs)
        assert cosines(rounded, expected).min() > 0.999 and not np.array_equal(rounded, whole), dtype
    assert cosines(native_tower(checkpoint, mm_encoder_dtype="int8").embed(inputs), expected).mean() > 0.995
    monkeypatch.setattr(layers, "STEP_ROWS", 7)  # so that every tile takes several steps
    np.testing.assert_array_equal(tower.embed(inputs), whole)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_every_instruction_set_runs_a_rounded_tower(instruction_set, saved):
    inputs = processed(checkpoint := saved("qwen2_5_vl"), noise(80, 56))
    tower = native_tower(checkpoint, instruction_set=instruction_set, mm_encoder_dtype="int16")
    assert tower.runtime.instruction_set == instruction_set
    assert cosines(tower.embed(inputs), native_tower(checkpoint).embed(inputs)).min() > 0.9999
    if expected := {"avx2": "int16", "amx": "bfloat16", "portable": "bfloat16"}.get(instruction_set):
        assert native_tower(checkpoint, "int8", instruction_set=instruction_set).dtype == expected


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("idefics3", (50, 50), {"max_image_size": {"longest_edge": 48}}),  # with the nearest positions
        ("qwen2_5_vl", (8, 200), {}),  # whose windows are cut short
        ("qwen3_vl", (8, 8), {}),
        ("qwen2_5_vl", (170, 130), {"size": {"shortest_edge": 64, "longest_edge": 40_000}}),  # over a step's rows
    ],
)
def test_unusual_grids(name, size, options, saved):
    inputs = processed(checkpoint := saved(name), noise(*size), **options)
    expected, tower = expected_embeddings(checkpoint, inputs), native_tower(checkpoint)
    np.testing.assert_allclose(tower.embed(inputs), expected, atol=1e-4 * np.abs(expected).max())
    assert tower.runtime.scratch_bytes + expected.nbytes + inputs["pixel_values"].nbytes < tower.host_bytes(inputs)


def test_a_tile_that_the_tower_cannot_take_is_an_error(saved):
    inputs = processed(checkpoint := saved("gemma3"), noise(9, 9), size={"height": 32, "width": 48})
    with pytest.raises(ModelError, match=r"shape \[1, 3, 32, 48\].*mm_processor_kwargs"):
        native_tower(checkpoint).embed(inputs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("idefics3", "gemma3", "llava", "qwen3_vl")),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 101}}),
        ("llava", {"size": {"shortest_edge": 37}}),
        ("qwen3_vl", {"size": {"shortest_edge": 2000, "longest_edge": 3000}}),
    ],
)
def test_processors_equal_those_of_transformers(name, options, saved):
    checkpoint = saved(name)
    tokenizer = load_tokenizer(checkpoint)
    ours, theirs = open_processor(checkpoint, tokenizer, options), HfImageProcessor(checkpoint, tokenizer, options)
    assert ours.marker == theirs.marker
    for size in ((1, 1), (5, 4), (70, 41), (33, 60), (64, 64), (400, 2), (7, 900), (301, 299)):
        got, expected = ours(image := noise(*size)), theirs(image)
        assert got.text == expected.text, size
        for key, values in got.inputs.items():
            np.testing.assert_array_equal(values, expected.inputs[key].numpy())


@pytest.mark.parametrize(
    ("file", "change", "kinds"),
    [
        ("config.json", lambda values: values["vision_config"].update(use_qk_norm=True), "HfTower HfImageProcessor"),
        ("config.json", lambda values: values["vision_config"].update(hidden_act="relu"), "HfTower HfImageProcessor"),
        ("preprocessor_config.json", lambda values: values.update(do_flip=True), "NativeTower HfImageProcessor"),
    ],
)
def test_what_is_not_described_is_left_to_transformers(file, change, kinds, saved, tmp_path):
    llm = LLM(copy_of(saved("idefics3"), tmp_path, file, change))
    images = llm.model.image_encoder
    assert [type(images._tower).__name__, type(images._processor).__name__] == kinds.split()
    assert llm.encode_chat([asking(noise(40, 30))]).mm_embeddings


def test_a_tower_that_lacks_a_tensor_is_refused_at_load(saved, tmp_path):
    weights = copy_of(saved("idefics3"), tmp_path, "config.json", dict) / "model.safetensors"
    save_file(
        {name: value for name, value in load_file(weights).items() if "layers.1.mlp.fc2.bias" not in name}, weights
    )
    model = LLM(tmp_path).model
    assert not model.image_encoder and "layers.1.mlp.fc2.bias" in model.why_text_only


def test_the_tower_follows_the_limit_on_threads(saved, monkeypatch):
    llm, limits = LLM(saved("idefics3").folder, num_threads=3), {}
    monkeypatch.setattr(Runtime, "limit_threads", lambda runtime, count: limits.update({runtime: count}))
    llm.model.set_threads(2)
    runtime = llm.model.image_encoder._tower.runtime
    assert (runtime.threads, limits[runtime]) == (3, 2) and runtime is not llm.model.engine.runner.runtime


def test_an_archive_sees_without_torch(saved, tmp_path):
    settings = Settings(quantization="int8")
    archive = Build(Recipe(str(saved("qwen3_vl").folder), "m", store=tmp_path, zipped=False, settings=settings)).write()
    script = f"""
import sys
from PIL import Image
from tsllm import LLM, SamplingParams
content = [{{"type": "image", "image": Image.new("RGB", (40, 30), "red")}}]
LLM({str(archive)!r}).chat([{{"role": "user", "content": content}}], SamplingParams(max_tokens=1))
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.large
def test_each_of_smolvlms_tokens_keeps_its_cosine():
    from sklearn.datasets import load_sample_image  # a photo, from a package that is slow to import

    checkpoint, drawing = find_checkpoint(SMOLVLM), Image.new("RGB", (700, 300), "white")
    ImageDraw.Draw(drawing).ellipse((250, 50, 450, 250), "red")
    images = Image.fromarray(load_sample_image("china.jpg")), drawing
    tiles = [processed(checkpoint, image, size={"longest_edge": 512})["pixel_values"] for image in images]
    inputs = {"pixel_values": np.concatenate(tiles, 1)}
    expected = expected_embeddings(checkpoint, inputs)
    for dtype in ("auto", "int16", "bfloat16"):
        assert cosines(native_tower(checkpoint, "int8", mm_encoder_dtype=dtype).embed(inputs), expected).min() > 0.999
    assert cosines(native_tower(checkpoint, mm_encoder_dtype="int8").embed(inputs), expected).mean() > 0.999
