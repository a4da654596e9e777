"""What cannot be run is refused by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.models import edit_json, save_tiny
from tsllm import LLM
from tsllm.errors import ModelError


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel_family"}, "does not know the model_type 'novel_family'"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "not a causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "no score.weight"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu", "intermediate_size": 101}, r"gate_proj.weight is F32 \[100, 72\]"),
        ({"hidden_act": "gelu", "mlp_bias": True}, "no model.layers.0.mlp.gate_proj.bias"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq and bits 3"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "code of its own"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"intermediate_size": 101}, r"gate_proj.weight is F32 \[100, 72\]"),
        ({"num_hidden_layers": 3}, "no model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* no place"),
    ],
)
def test_configs(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize("runner", ["native", "packed"])
def test_a_bias_that_the_config_denies(tmp_path, runner):
    save_tiny(tmp_path, attention_bias=True)
    edit_json(tmp_path / "config.json", attention_bias=False)
    with pytest.raises(ModelError, match=r"_proj.bias, for which .* no place"):
        LLM(tmp_path, runner=runner)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "not a whole safetensors"),
        (lambda data: b"", "not a whole safetensors"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_damaged_weights(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def test_a_missing_shard(tmp_path):
    save_tiny(tmp_path, shard="60KB")
    (shard := max(tmp_path.glob("model-*"))).unlink()
    with pytest.raises(ModelError, match=shard.name):
        LLM(tmp_path)


@pytest.mark.parametrize(("quantization", "message"), [(None, "NaN"), ("int8", "up_proj.weight: a weight is NaN")])
def test_weights_that_are_not_numbers(tiny, folder, quantization, message):
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] = torch.full((100, 72), torch.nan)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        LLM(folder, quantization=quantization)
