"""The families with Mamba-2. What holds for every family is tested with the others."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.families import BASE, NATIVE, assert_serves_as, save_family
from support.models import ROOT, random_ids, reference_logits
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import all_logits
from tsllm.errors import ModelError
from tsllm.models.blocks import Experts, Mamba2
from tsllm.models.registry import describe
from tsllm.native.runtime import instruction_sets
from tsllm.scheduling.cache_specs import STATE

PUBLISHED = ROOT.parent / "shared/data/configs/nemotron-3-nano-30b-a3b.json"
IDS = random_ids(70)
CASES = {
    "heads of 80": ("nemotron_h", {"mamba_num_heads": 4, "mamba_head_dim": 80, "ssm_state_size": 33}),
    "a group for each head": ("nemotron_h", {"n_groups": 8, "mamba_head_dim": 3, "conv_kernel": 2}),
    "many slices": ("nemotron_h", {"n_groups": 1, "mamba_num_heads": 19, "mamba_head_dim": 32}),
    "limited steps": ("nemotron_h", {"time_step_limit": (0.4, 0.9), "layer_norm_epsilon": 0.05}),
    "other biases": ("nemotron_h moe", {"use_bias": True, "use_conv_bias": False, "mlp_bias": True}),
    "no latent": ("nemotron_h moe", {"moe_latent_size": None, "n_group": 2, "norm_topk_prob": False}),
    "an MLP first": ("nemotron_h moe", {"hybrid_override_pattern": "-*ME", "moe_latent_size": 20}),
    "no attention": ("granitemoehybrid", {"layer_types": None, "mamba_expand": 1, "mamba_conv_bias": False}),
    "no Mamba": ("granitemoehybrid", {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}),
    "no shared MLP": ("granitemoeshared", {"shared_intermediate_size": 0}),
}


def with_long_memory(folder, family, **changes):
    """Random heads forget within a few tokens. A trained layer has some that last for thousands."""
    model = save_family(folder, family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-7, 1, len(parameter))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("case", CASES)
def test_logits_equal_those_of_transformers(case, tmp_path):
    family, changes = CASES[case]
    model = with_long_memory(tmp_path, family, **changes)
    with torch.no_grad():
        expected = model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()
    for settings in [
        {"runner": "reference"},
        *({"runner": "native", "instruction_set": n} for n in instruction_sets()),
    ]:
        with LLM(tmp_path, max_num_batched_tokens=23, max_model_len=128, **settings) as llm:
            np.testing.assert_allclose(all_logits(llm, IDS), expected, atol=5e-4, err_msg=str(settings))


@pytest.mark.parametrize("case", ["heads of 80", "many slices"])
def test_the_bits_do_not_depend_on_the_steps_or_the_threads(case, tmp_path):
    with_long_memory(tmp_path, CASES[case][0], **CASES[case][1])
    for name in instruction_sets():
        results = []
        for tokens, threads in ((128, 1), (1, 1), (7, 3), (21, 24)):
            sizes = {"max_num_batched_tokens": tokens, "max_num_seqs": 1, "max_model_len": 128}
            with LLM(tmp_path, instruction_set=name, num_threads=threads, **sizes) as llm:
                results.append(all_logits(llm, IDS))
        assert all(np.array_equal(each, results[0]) for each in results), name


def test_a_state_has_the_size_that_was_planned(tmp_path):
    save_family(tmp_path, "nemotron_h")
    with LLM(tmp_path) as llm:
        llm.generate(IDS, SamplingParams(max_tokens=1))
        (planned,) = (spec.block_bytes for spec in llm.model.plan.footprint.groups if spec.name == STATE)
    assert planned == 2 * 4 * (3 * 160 + 2 * 64 * 10)  # layers, bytes, the filter's history and two padded groups


def test_nemotron_as_it_is_published(tmp_path):
    """With code of its own, older keys, a tensor for each expert, and a prediction head that is not run."""
    model = save_family(tmp_path, "nemotron_h moe")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "time_step_limit": [0.0, 1e308]}
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(tmp_path / "model.safetensors")
    assert "backbone.layers.2.mixer.experts.3.up_proj.weight" in tensors
    save_file(tensors | {"mtp.layers.0.enorm.weight": torch.ones(64)}, tmp_path / "model.safetensors")
    with LLM(tmp_path) as llm:
        assert llm.model.runner_name == "native"
        assert_serves_as(llm, model)
    np.testing.assert_allclose(
        all_logits(LLM(tmp_path, runner="reference"), IDS), reference_logits(model, IDS), atol=5e-4
    )


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configurations")
def test_the_configuration_of_nemotron_3_nano():
    description = describe(json.loads(PUBLISHED.read_text()))
    assert [len(description.parts(kind)) for kind in (Mamba2, Experts)] == [23, 23]
    assert (len(description.attentions), description.ropes) == (6, [])
    assert round(sum(math.prod(tie[0].shape) for tie in description.ties()) / 1e9, 1) == 31.6


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "layers are 'MX'"),
        ("nemotron_h", {"n_groups": 3}, "8 Mamba heads do not form 3 groups"),
        ("nemotron_h", {"time_step_limit": [1, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
        ("granitemoehybrid", {"mamba_d_head": 8}, "mamba_d_head"),
        ("granitemoehybrid", {"layer_types": ["mamba", "conv"]}, "layer_types"),
    ],
)
def test_a_value_that_cannot_be_run_is_named(family, change, message):
    with pytest.raises(ModelError, match=message):
        describe(BASE | NATIVE[family] | {"model_type": family} | change)
