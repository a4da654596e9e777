import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import random_ids, reference_logits, save_tiny, smol_folder
from support.rounded import with_archived_weights
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import PROSE, all_logits, compare
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.parameters import Layout
from tsllm.checkpoints.quantization import Weight, dequantize, rotation
from tsllm.errors import SettingsError
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime, instruction_sets
from tsllm.runners.hf.modeling.packed_weights import NativePackedWeights, TorchPackedWeights
from tsllm.settings import Settings


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def built(folder, store, quantization, calibration=None, **settings):
    settings = Settings(quantization, **settings)
    return Build(
        Recipe(str(folder), "m", store=store, zipped=False, settings=settings, calibration=calibration)
    ).write()


def with_stored_weights(folder, archive):
    """transformers' model with the archive's matrices, and how far the worst is from its original."""
    rounded = with_archived_weights(model := AutoModelForCausalLM.from_pretrained(folder), archive)
    pairs = zip(rounded.state_dict().values(), model.state_dict().values(), strict=True)
    return rounded, max(relative_error(*pair) for pair in pairs)


@pytest.mark.parametrize(("quantization", "calibration", "most"), [("int8", None, 0.006), ("int4", "none", 0.085)])
def test_stored_weights_mean_what_the_plain_path_says(tiny_text, tmp_path, quantization, calibration, most):
    model, error = with_stored_weights(tiny_text, archive := built(tiny_text, tmp_path, quantization, calibration))
    assert error < most
    logits = all_logits(LLM(archive), ids := random_ids(30))
    assert relative_error(logits, reference_logits(model, ids)) < 0.04  # the kernels round activations too
    assert (logits == all_logits(LLM(tiny_text, quantization=quantization), ids)).all()
    with pytest.raises(SettingsError, match=f"already {quantization}"):
        LLM(archive, quantization="int4" if quantization == "int8" else "int8")


def test_so_do_calibrated_weights(tiny_text, tmp_path):
    """Calibration moves weights away from their originals on purpose, so only their meaning is checked here."""
    (text := tmp_path / "text.txt").write_text(PROSE.read_text("utf-8"), "utf-8")
    model, _ = with_stored_weights(tiny_text, archive := built(tiny_text, tmp_path, "int4", str(text)))
    assert relative_error(all_logits(LLM(archive), ids := random_ids(30)), reference_logits(model, ids)) < 0.04


def test_int8_is_closer_to_the_real_model_than_q8_0_is(exact_smol):
    """Q8_0's divergence on this text is 0.0037. benchmarks/accuracy.py measures both, on any model and text."""
    ids = exact_smol.encode(PROSE.read_text("utf-8"))[:1024]
    with LLM(smol_folder(), quantization="int8", max_model_len=1024) as llm:
        assert compare(all_logits(exact_smol, ids), all_logits(llm, ids), ids).kl_divergence < 0.0025


def rotated_weight(matrix):
    tensor = Tensor("F32", matrix.shape, lambda start, stop: matrix[start:stop])
    return Weight("w", tensor, "int8", wanted_group=2 - -(-matrix.shape[1] // 32) % 2, wants_rotation=True)


def as_q8_0(x):
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    unit = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.round(blocks / unit) * unit).reshape(len(x), -1)


@pytest.mark.parametrize("inputs", [72, 100, 256])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_product_with_large_channels_loses_less_than_in_q8_0(instruction_set, inputs):
    random = np.random.default_rng(0)
    matrix, x = random.standard_normal((70, inputs), np.float32), random.standard_normal((13, inputs), np.float32)
    x[:, 5::64] *= 30
    matrix[:, 5::64] /= 30
    packed = NativePackedWeights(rotated_weight(matrix), Layout(1, 70, inputs), Runtime(instruction_set, 1))
    got, exact = packed.multiply(torch.tensor(x), 0).numpy(), x @ matrix.T
    assert relative_error(got, exact) < 0.7 * relative_error(as_q8_0(x) @ as_q8_0(matrix).T, exact)


@pytest.mark.parametrize("inputs", [72, 100])
def test_the_kernels_and_torch_read_rotated_weights_as_dequantize_does(inputs):
    random, runtime, layout = np.random.default_rng(0), Runtime(threads=1), Layout(1, 40, inputs)
    weight = rotated_weight(random.standard_normal((40, inputs), np.float32))
    ((_, values, scales),) = weight.rows(runtime)
    plain, x = dequantize(values, scales, inputs), random.standard_normal((5, inputs), np.float32)
    native = NativePackedWeights(weight, layout, runtime)
    native.precise = True
    for packed in (native, TorchPackedWeights(weight, layout, runtime, torch.device("cpu"), torch.float32)):
        assert relative_error(packed.rows(torch.arange(40)).numpy(), plain) < 1e-6
        assert relative_error(packed.multiply(torch.tensor(x), 0).numpy(), x @ plain.T) < 1e-4


def test_the_rotation_is_orthogonal_and_spreads_one_value_and_equal_ones():
    assert np.allclose(rotation() @ rotation().T, np.eye(32), atol=1e-6)
    assert np.allclose(np.abs(rotation()), 32**-0.5) and np.abs(rotation().sum(0)).max() < 1.5


def test_a_gpu_gets_plain_int8_from_any_source(tmp_path):
    model = save_tiny(folder := tmp_path / "model", tokenizer=True, tie_word_embeddings=True)
    for_gpu = DescribedWeights(Checkpoint(built(folder, tmp_path / "gpu", "int8", device="cuda") / "model"), None)
    assert for_gpu.formats == {"int8"}
    for source, most in ((folder, 0.006), (built(folder, tmp_path / "cpu", "int8") / "model", 0.006 * 2**0.5)):
        weights = DescribedWeights(Checkpoint(source), "int8")
        assert weights.formats == {"int8_rotated"}
        weights.unrotate()
        assert weights.formats == {"int8"}
        for slot in (each for each in weights.slots if each.layout):
            plain = [dequantize(values, scales, slot.layout.inputs) for _, values, scales in slot.weight.rows(None)]
            assert relative_error(np.concatenate(plain), model.get_parameter(slot.names[0]).detach().numpy()) < most
