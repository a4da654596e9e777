import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from support.models import random_ids, reference_logits
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.quantization import dequantize
from tsllm.errors import SettingsError
from tsllm.quality import all_logits
from tsllm.settings import Settings


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.007), ("int4", 0.085)])
def test_stored_weights_mean_what_the_plain_path_says(tiny_text, tmp_path, quantization, most):
    recipe = Recipe(
        str(tiny_text), "m", store=tmp_path, zipped=False, settings=Settings(quantization), calibration="none"
    )
    stored = load_file((archive := Build(recipe).write()) / "model" / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(tiny_text)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            plain = dequantize(stored[name], stored[f"{name}_scale"], parameter.shape[1])
            assert relative_error(plain, parameter.detach().numpy()) < most
            parameter.data = torch.tensor(plain)

    logits = all_logits(LLM(archive), ids := random_ids(30))
    assert relative_error(logits, reference_logits(model, ids)) < 0.04  # the kernels round activations too
    assert (logits == all_logits(LLM(tiny_text, quantization=quantization), ids)).all()
    with pytest.raises(SettingsError, match=f"already {quantization}"):
        LLM(archive, quantization="int4" if quantization == "int8" else "int8")
