"""int4 that is fitted to a text, against int4 that is rounded to the nearest levels."""

import numpy as np
import pytest
import torch

from support.families import save_family
from support.models import random_ids, reference_logits, save_tiny
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.bench.quality import PROSE, all_logits, compare
from tsllm.calibration import passes
from tsllm.calibration.rounding import Rounding
from tsllm.calibration.samples import MOST_TOKENS, OWN_TEXT, read_samples
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.quantization import ROUNDING_LEVELS, dequantize, quantize
from tsllm.errors import SettingsError
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.reference.runner import ReferenceRunner
from tsllm.scheduling.sequence import Sequence, Span
from tsllm.settings import Settings
from tsllm.text.tokenizer.tokenizer import Tokenizer

INT4 = Settings.parse({"quantization": "int4"})


def test_products_with_unseen_inputs_lose_far_less():
    torch.manual_seed(0)
    mixing, matrix = torch.randn(100, 100) * torch.logspace(0, -2, 100)[:, None], torch.randn(70, 100)
    seen, unseen = (torch.randn(2000, 100) @ mixing for _ in range(2))
    plain = quantize(Runtime(), Tensor("F32", (70, 100), lambda start, stop: matrix.numpy()), 0, 70, "int4")
    fitted = Rounding(seen).round(matrix, Runtime())
    errors = [
        np.square(unseen.numpy() @ (dequantize(*each, 100, ROUNDING_LEVELS) - matrix.numpy()).T).mean()
        for each in (plain, fitted)
    ]
    assert errors[1] < 0.5 * errors[0]


def test_inputs_that_are_all_zero_leave_the_nearest_levels():
    matrix = torch.linspace(-1, 1, 64 * 3).view(3, 64)
    rounded = dequantize(*Rounding(torch.zeros(5, 64)).round(matrix, Runtime()), 64, ROUNDING_LEVELS)
    np.testing.assert_allclose(rounded, matrix, atol=0.12)


def logits_of(weights, ids):
    sequence = Sequence(ids)
    sequence.use_blocks(range(99))
    return ReferenceRunner(weights).run([Span(sequence, 0, sequence.tokens, len(ids))]).logits


@pytest.mark.parametrize(
    "family",
    [
        "phi3",
        "deepseek_v3",
        "gemma4_text",
        "gemma4_text moe",
        "gpt_oss",
        "lfm2",
        "nemotron_h moe",
        "qwen3_5_moe_text",
        "qwen4_exp_text",
    ],
)
def test_every_kind_of_block_gains(family, tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "WIDENED_SHARE", 0)
    model, layers = save_family(tmp_path, family, tie_word_embeddings=True), []
    ids = random_ids(200, vocab=12)
    weights = DescribedWeights(Checkpoint(tmp_path), "int4")
    plain, size = logits_of(weights, ids), weights.nbytes
    with (tmp_path / "scratch").open("w+b") as scratch:
        samples = [random_ids(128, seed, vocab=12) for seed in range(1, 7)]
        weights.replace_weights(passes.calibrate(weights, samples, scratch, lambda: layers.append(1)))
        fitted = logits_of(weights, ids)
    before, after = (compare(reference_logits(model, ids), each, ids).kl_divergence for each in (plain, fitted))
    assert after < 0.8 * before and weights.nbytes <= size and len(layers) == len(weights.description.layers)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "ours.txt").write_text(OWN_TEXT.read_text("utf-8")[:4000], "utf-16")
    return str(path)


def test_an_archive_has_some_matrices_in_int8_and_runs_on_every_runner(text, tmp_path):
    model = save_tiny(tmp_path / "model", tokenizer=True, num_hidden_layers=3)
    job = Build(Recipe(str(tmp_path / "model"), "llm", store=tmp_path, settings=INT4, calibration=text))
    path = job.write()
    formats = {slot.names[0]: slot.weight.format for slot in job.weights.slots if slot.layout}
    assert (formats.pop("model.embed_tokens.weight"), formats.pop("lm_head.weight")) == ("int4", "int8")
    assert 0 < list(formats.values()).count("int8") < 4
    assert Archive(path).manifest.footprint.weight_bytes == job.weights.nbytes
    assert sorted(each.name for each in tmp_path.iterdir()) == ["llm.mar", "model", "ours.txt"]
    for runner in ("native", "packed"):
        with LLM(path, runner=runner) as llm:
            ids = llm.model.input_processor.encode(PROSE.read_text("utf-8"))[:60]
            assert compare(reference_logits(model, ids), all_logits(llm, ids), ids).kl_divergence < 0.15


def test_none_gives_the_nearest_levels_and_another_text_another_recipe(tiny_text, text, tmp_path):
    def job(calibration):
        return Build(Recipe(str(tiny_text), "llm", store=tmp_path, settings=INT4, calibration=calibration))

    assert [job(each).layers_to_calibrate for each in (None, text, "none")] == [2, 2, 0]
    path, ids = job("none").write(), random_ids(9)
    assert np.array_equal(all_logits(LLM(path), ids), all_logits(LLM(tiny_text, quantization="int4"), ids))
    assert [job(each).is_rebuild() for each in (None, text, "none")] == [False, False, True]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [("Too short.", INT4, "3 tokens.*at least 512"), (None, INT4, "Cannot read"), ("", Settings(), "only for .*int4")],
)
def test_refusals(tiny_text, tmp_path, content, settings, message):
    if content is not None:
        (tmp_path / "text").write_text(content)
    with pytest.raises(SettingsError, match=message):
        Build(Recipe(str(tiny_text), "llm", store=tmp_path, settings=settings, calibration=str(tmp_path / "text")))


def test_a_long_text_is_sampled_from_end_to_end(tiny_text, tmp_path):
    (tmp_path / "text").write_text("first " * 400_000 + "last " * 400_000)
    tokenizer = Tokenizer(tiny_text)
    samples = read_samples(tmp_path / "text", tokenizer, [1, 2], 4096)
    assert sum(map(len, samples)) == MOST_TOKENS and samples[1][:2] == [1, 2]
    assert [tokenizer.backend.decode(samples[i][9:10]) for i in (0, -1)] == [" first", " last"]


def test_quality_is_measured_on_text_that_calibration_never_sees():
    ours = OWN_TEXT.read_text("utf-8")
    assert not [
        sentence for sentence in PROSE.read_text("utf-8").split(". ") if len(sentence) > 30 and sentence in ours
    ]
