"""GPTQ, AWQ, compressed-tensors, FP8 and MXFP4, against transformers on their dequantized weights."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.commands import run_tsllm
from support.families import HEADS, VISION, save_family, wrapped
from support.gguf_samples import sample_tokenizer
from support.models import edit_json
from support.packers import RECORDED, awq, compressed, fp8, gptq, publish, write_checkpoint
from support.published import assert_as_close_as_int8, bits_per_weight, build, logits, stored_floats
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import read_header
from tsllm.checkpoints.quantized.coded import Coded
from tsllm.checkpoints.quantized.report import conversion_report
from tsllm.checkpoints.quantized.schemes import decoded, published_scheme
from tsllm.errors import ModelError, SettingsError
from tsllm.models.weights import DescribedWeights

PACKED = "pack-quantized"
# Each with the bits that a weight then takes in a matrix of 256 inputs, or else with what it is widened from.
SCHEMES = {
    "gptq": (gptq(), 4.5),
    "gptq 128": (gptq(group_size=128), 4.125),
    "gptq short group": (gptq(group_size=192), 4.25),
    "gptq channels": (gptq(group_size=-1), 4.0625),
    "gptq zeros": (gptq(group_size=64, sym=False), 4.5),
    "gptq_v2": (gptq(sym=False, checkpoint_format="gptq_v2"), 5),
    "gptq 2 bits": (gptq(2), 4.5),
    "gptq 8 bits": (gptq(8), "8-bit integers"),
    "gptq 16": (gptq(group_size=16), "4-bit integers in groups of 16"),
    "gptq desc_act": (gptq(desc_act=True), "4-bit integers in activation order"),
    "awq": (awq(), 5),
    "awq 128": (awq(128), 4.25),
    "w4a16": (compressed(PACKED, num_bits=4, strategy="group", group_size=32), 4.5),
    "w4a16 zeros": (compressed(PACKED, "W4A16_ASYM"), 4.25),
    "w4a16 channels": (compressed(PACKED, num_bits=4, strategy="channel", symmetric=False), 4.125),
    "w4a16 tensor": (compressed(PACKED, num_bits=4, strategy="tensor"), 4.0625),
    "w8a16": (compressed(PACKED, "W8A16"), "8-bit integers"),
    "w8a8": (compressed("int-quantized", "W8A8"), "8-bit integers"),
    "int8 zeros": (compressed("naive-quantized", num_bits=8, strategy="channel", symmetric=False), "8-bit integers"),
    "fp8 tensor": (compressed("float-quantized", "FP8"), "FP8"),
    "fp8 channels": (compressed("float-quantized", "FP8_DYNAMIC"), "FP8"),
    "fp8 short tiles": (compressed("float-quantized", "FP8_BLOCK"), "FP8"),
    "mxfp8": (compressed("mxfp8-quantized", "MXFP8A16"), "FP8"),
    "mxfp4": (compressed("mxfp4-pack-quantized", "MXFP4A16"), 4.5),
    "nvfp4": (compressed("nvfp4-pack-quantized", "NVFP4A16"), "NVFP4"),
    "fp8": (fp8(weight_block_size=(32, 32)), "FP8"),
    "fp8 exponents": (fp8(weight_block_size=(32, 32), scale_fmt="ue8m0"), "FP8"),
}
KEPT_FOR_A_GPU = ("fp8 tensor", "fp8 channels", "fp8 short tiles")
WHOLE_BLOCKS = {
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 32},
    "lfm2": {"block_multiple_of": 32},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "mistral3": wrapped(HEADS | {"model_type": "mistral"}, VISION),
}


def published(tmp_path, family, scheme):
    """The checkpoint's folder, and transformers' model of its dequantized weights."""
    model = save_family(original := tmp_path / "original", family, **WHOLE_BLOCKS.get(family, {}))
    publish(original, folder := tmp_path / "published", SCHEMES[scheme][0])
    sample_tokenizer().save_pretrained(folder)
    return folder, type(model).from_pretrained(original, attn_implementation="eager", experts_implementation="eager")


def read_matrix(tmp_path, parts, config):
    save_file(
        {f"m.{key}": part.contiguous().clone() for key, part in parts.items()}, path := tmp_path / "m.safetensors"
    )
    config = {"quantization_config": config}
    assert published_scheme(config)
    (matrix,) = decoded(read_header(path), config).values()
    return matrix


@pytest.mark.parametrize("name", SCHEMES)
def test_a_matrix_is_what_its_packer_meant(name, tmp_path):
    (config, pack), outcome = SCHEMES[name]
    parts, expected = pack(torch.randn(160, 256, generator=torch.Generator().manual_seed(0)) * 0.05)
    matrix, precision = read_matrix(tmp_path, parts, config), torch.finfo(expected.dtype).eps
    expected = expected.float().numpy()
    rows = np.concatenate([matrix.read(start, stop) for start, stop in ((0, 3), (3, 133), (133, 160))])
    np.testing.assert_allclose(rows, expected, rtol=2 * precision, atol=1e-7)
    if isinstance(outcome, str):
        assert matrix.origin == outcome
        assert isinstance(matrix, Coded) == (name in KEPT_FOR_A_GPU)
        if name in KEPT_FOR_A_GPU:
            assert np.array_equal(matrix.codes.widen(matrix.codes.tensor.read(), matrix.codes.scales.read(), 256), rows)
    else:
        assert 8 * (matrix.codes.tensor.nbytes + matrix.codes.scales.nbytes) / expected.size == outcome
        np.testing.assert_allclose(stored_floats(matrix.codes), expected, atol=1.5e-4)  # float16 rounds an offset


@pytest.mark.parametrize("name", ["gptq-2", "gptq-4", "gptq-4-desc_act", "gptq-8", "awq-4"])
def test_matrices_that_autogptq_and_autoawq_packed(name, tmp_path):
    parts = {key.split(".")[1]: part for key, part in load_file(RECORDED).items() if key.startswith(f"{name}.")}
    expected, (method, bits, *_) = parts.pop("expected"), name.split("-")
    matrix = read_matrix(tmp_path, parts, {"quant_method": method, "bits": int(bits), "group_size": 32})
    np.testing.assert_allclose(matrix.read(), expected, rtol=1e-3, atol=1e-6)


MATRIX = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("stored", ["gptq", "gptq_v2", "never filled in"])
def test_a_symmetric_matrix_has_its_zero_in_the_middle_whatever_is_stored(bits, stored, tmp_path):
    config, pack = gptq(bits, checkpoint_format=stored)
    parts, expected = pack(MATRIX)
    parts["qzeros"] *= stored != "never filled in"
    del config["checkpoint_format"], config["sym"]
    for stated in (
        {"sym": True, "checkpoint_format": "gptq"},
        {"sym": True, "checkpoint_format": "gptq_v2"},
        {"sym": False, "dynamic": {"+:m": {"sym": True}, "-:other": {}}},
        {},
    ):
        np.testing.assert_allclose(read_matrix(tmp_path, parts, config | stated).read(), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("stored", "stated"),
    [
        ("gptq", {"sym": True, "dynamic": {"+:m": {"sym": False}}}),
        ("gptq", {"format": "gptq_v2"}),
        ("gptq_v2", {"checkpoint_format": "GPTQ_V2"}),
        ("gptq_v2", {"checkpoint_format": None, "format": "gptq_v2"}),
    ],
)
def test_zeros_that_differ_follow_the_format(stored, stated, tmp_path):
    config, pack = gptq(sym=False, checkpoint_format=stored)
    parts, expected = pack(MATRIX)
    np.testing.assert_allclose(read_matrix(tmp_path, parts, config | stated).read(), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", "gptq desc_act"),
        ("phi3", "awq"),
        ("gemma4_text", "w4a16"),
        ("mistral3", "fp8 tensor"),
        ("mixtral", "gptq zeros"),
        ("qwen3_moe", "awq"),
        ("glm4_moe", "fp8"),
        ("lfm2", "w8a8"),
        ("nemotron_h moe", "fp8 tensor"),
        ("qwen3_5_moe_text", "gptq"),
    ],
)
def test_a_model_and_its_archive(family, scheme, tmp_path):
    folder, model = published(tmp_path, family, scheme)
    assert_as_close_as_int8(folder, model, tmp_path)
    made, outcome = build(folder, tmp_path), SCHEMES[scheme][1]
    np.testing.assert_array_equal(logits(made.write()), logits(folder))
    projections = [slot for slot in made.weights.slots if slot.names[0].endswith(("o_proj.weight", "down_proj"))]
    note = conversion_report(made.weights)
    if isinstance(outcome, str):
        assert f" from {outcome}." in note
        assert made.weights.layer_format == "int8"
    else:
        assert note is None
        assert 4 < max(map(bits_per_weight, projections)) <= 5


@pytest.mark.parametrize(("family", "scheme"), [("llama", "fp8 channels"), ("qwen3_moe", "fp8 short tiles")])
def test_an_archive_for_a_gpu_keeps_fp8_and_runs_on_a_cpu_too(family, scheme, tmp_path):
    inner = "moe_intermediate_size" if "moe" in family else "intermediate_size"
    save_family(tmp_path / "original", family, hidden_size=128, head_dim=32, **{inner: 128})
    publish(tmp_path / "original", folder := tmp_path / "published", SCHEMES[scheme][0])
    sample_tokenizer().save_pretrained(folder)
    archive = Build(Recipe(str(folder), "m", store=tmp_path, zipped=False, keeps_fp8=True)).write()
    stored, given = (
        DescribedWeights(Checkpoint(each), None, keeps_fp8=True)
        for each in (next(archive.rglob("config.json")).parent, folder)
    )
    formats = {slot.names[0]: slot.weight.format for slot in stored.slots}
    assert (stored.quantization, formats["model.embed_tokens.weight"]) == ("fp8", "float32")
    assert {form for name, form in formats.items() if name.endswith(("down_proj", "q_proj.weight"))} == {"fp8"}
    for one, other in zip(stored.slots, given.slots, strict=True):
        assert one.weight.tensor.equals(other.weight.tensor)
        assert not one.weight.scales or one.weight.scales.equals(other.weight.scales)
    for runner in ("native", "packed"):
        np.testing.assert_allclose(logits(archive, runner=runner), logits(folder, runner=runner), atol=0.3)


@pytest.mark.parametrize(("family", "scheme"), [("starcoder2", "awq 128"), ("phimoe", "w4a16")])
def test_transformers_modules_run_them_too(family, scheme, tmp_path):
    folder, model = published(tmp_path, family, scheme)
    assert_as_close_as_int8(folder, model, tmp_path, runner="packed")
    made = build(folder, tmp_path)
    np.testing.assert_array_equal(logits(made.write(), runner="packed"), logits(folder, runner="packed"))
    assert (conversion_report(made.weights) is None) == (family != "phimoe")  # transformers stacks experts as floats


def test_gpt_oss_in_mxfp4(tmp_path):
    model, generator = save_family(original := tmp_path / "original", "gpt_oss"), torch.Generator().manual_seed(0)
    tensors = load_file(original / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    write_checkpoint(folder := tmp_path / "published", original, tensors, {"quant_method": "mxfp4"})
    sample_tokenizer().save_pretrained(folder)
    for runner in ("native", "packed"):
        assert_as_close_as_int8(folder, model, tmp_path, runner=runner)
    made = build(folder, tmp_path)
    np.testing.assert_array_equal(logits(made.write()), logits(folder))
    experts = [slot for slot in made.weights.slots if slot.names[0].endswith("_proj")]
    assert [bits_per_weight(slot) for slot in experts] == [4.5] * 4
    for slot in experts:
        np.testing.assert_array_equal(
            stored_floats(slot.weight), model.get_parameter(slot.names[0]).data.mT.flatten(0, 1)
        )


def test_an_adapter_widens_only_the_matrices_that_it_changes(tmp_path):
    folder, model = published(tmp_path, "qwen2", "awq")
    tuned = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    made = Build(Recipe(str(folder), "tuned", store=tmp_path, zipped=False, adapter=str(tmp_path / "adapter")))
    assert_as_close_as_int8(made.write(), tuned.merge_and_unload(), tmp_path)
    assert conversion_report(made.weights) == (
        "Widened 2 of the 16 matrices to int8: 2 from awq. Rounded 2 that were not quantized to int8 as well."
    )


def test_the_command_says_what_it_widened(tmp_path):
    folder, _ = published(tmp_path, "llama", "gptq desc_act")
    result = run_tsllm("build", folder, "--store", tmp_path)
    assert "Widened 14 of the 16 matrices to int8: 14 from 4-bit integers in activation order." in result.stdout


def test_our_own_quantization_has_no_note(tiny):
    assert conversion_report(DescribedWeights(Checkpoint(tiny), "int8")) is None


@pytest.mark.parametrize(("scheme", "asked"), [("gptq desc_act", "int4"), ("awq", "int8")])
def test_quantizing_again_is_refused(scheme, asked, tmp_path):
    with pytest.raises(SettingsError, match=f"already quantized with {scheme.split()[0]}.*Leave out --quantize"):
        LLM(published(tmp_path, "llama", scheme)[0], quantization=asked)


def change_tensors(folder, changes):
    """Each is a function of the tensor, if there is one. None takes it out."""
    tensors = load_file(path := folder / "model.safetensors")
    for ending, change in changes.items():
        name = f"model.layers.0.mlp.up_proj.{ending}"
        old = tensors.pop(name, None)
        tensors |= {name: change(old).contiguous()} if change else {}
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        ("gptq", {"bias": lambda _: torch.zeros(96, dtype=torch.float16)}),
        ("gptq short group", {"g_idx": None}),
        ("gptq", {"g_idx": torch.zeros_like}),
        ("gptq", {"qzeros": lambda old: old + 0x11111111}),
        ("w8a8", {"weight_zero_point": lambda _: torch.ones(96, 1, dtype=torch.int8)}),
        ("w4a16", {"weight_g_idx": lambda _: torch.full((64,), -1, dtype=torch.int32)}),
    ],
)
def test_what_older_tools_wrote(scheme, changes, tmp_path):
    folder = published(tmp_path, "llama", scheme)[0]
    expected = logits(folder)
    change_tensors(folder, changes)
    np.testing.assert_array_equal(logits(folder), expected)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("gptq", {"qzeros": None}, "up_proj.weight do not fit gptq: it has no 'qzeros'"),
        ("gptq", {"qweight": lambda old: old[:, :-1]}, r"one is I32 \[8, 95\], not I32 \[8, 96\]"),
        ("gptq", {"g_idx": lambda old: old + 1}, "not all in a group"),
        ("gptq", {"g_idx": lambda old: old.float()}, "not all in a group"),
        ("gptq", {"scales": lambda old: old * torch.nan}, "scale .* is NaN"),
        ("gptq", {"bias": lambda _: torch.ones(96)}, "up_proj.bias, for which .* no place"),
        ("gptq desc_act", {"g_idx": None}, "activation order, and no g_idx"),
        ("w4a16 channels", {"weight_zero_point": None}, "not symmetric, and it has no zero_point"),
        ("int8 zeros", {"weight_zero_point": None}, "not symmetric, and it has no zero_point"),
        ("awq", {"qweight": lambda old: old.float()}, "do not fit awq"),
        ("w4a16", {"weight_scale": lambda old: old[:-1]}, "95 scales do not divide 96 weights"),
        ("w4a16", {"weight_shape": None}, "it has no 'shape'"),
        ("w4a16 channels", {"weight_zero_point": lambda old: old[:-1]}, "do not fit compressed-tensors"),
        ("int8 zeros", {"weight_zero_point": lambda old: old[:-1]}, "do not fit compressed-tensors"),
        ("nvfp4", {"weight_global_scale": lambda _: torch.ones(2)}, "do not fit compressed-tensors"),
        ("mxfp4", {"weight_scale": lambda old: old[:, :1]}, "do not fit compressed-tensors"),
        ("fp8", {"weight_scale_inv": lambda _: torch.ones(5, 2)}, "5 scales do not divide 96 weights"),
        ("fp8", {"weight_scale_inv": None}, "up_proj.weight is F8_E4M3"),
    ],
)
def test_damaged_tensors(scheme, changes, message, tmp_path):
    save_family(tmp_path, "llama")
    publish(tmp_path, folder := tmp_path / "published", SCHEMES[scheme][0])
    change_tensors(folder, changes)
    with pytest.raises(ModelError, match=message):
        LLM(folder)


def groups_of(format_name, **group):
    return {"quant_method": "compressed-tensors", "format": format_name, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "with 'hqq', and tsllm reads gptq, awq"),
        ({"group_size": 64, "bits": 4, "desc_act": True}, "quantized with {'bits': 4"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "af4"}, "bitsandbytes and bnb_4bit_quant_type 'af4'"),
        ({"group_size": 64, "bits": 1}, "mlx and bits 1"),
        ({"group_size": 64, "bits": 4, "lm_head": {"mode": "novel"}}, "mlx and mode 'novel'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "modelopt and quant_algo 'W4A16_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_SVD"}}}, "'NVFP4_SVD'"),
        ({"quant_method": "gptq", "bits": 3}, "gptq and bits 3"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:a": {}, "+:b": {"bits": 3}}}, "gptq and bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "awq", "checkpoint_format": "gemv_fast"}, "'gemv_fast'"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation 'hadamard'"),
        ({"quant_method": "gptq", "adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype 'fp4'"),
        (groups_of(PACKED) | {"moe_sparsity_config": {"layers": {}}}, "moe_sparsity_config"),
        (groups_of("marlin-24"), "'marlin-24'"),
        (groups_of("mixed-precision", format="lut-b"), "'lut-b'"),
        (groups_of(PACKED, weights={"num_bits": 3}), "num_bits 3"),
        (groups_of(PACKED) | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (groups_of(PACKED) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (groups_of(PACKED) | {"config_groups": ["group_0"]}, "not in the form"),
    ],
)
def test_an_unknown_scheme_is_refused_before_the_weights_are_downloaded(config, message, tiny, hub, tmp_path):
    write_checkpoint(hub.folder, tiny, {"weight": torch.ones(1)}, config)
    with pytest.raises(ModelError, match=message):
        build("owner/model", tmp_path)
    assert hub.fetched == {"config.json"}


def test_a_scheme_that_only_the_text_config_names(tmp_path):
    folder = published(tmp_path, "mistral3", "awq")[0]
    expected, config = logits(folder), Checkpoint(folder).config
    text = config["text_config"] | {"quantization_config": config["quantization_config"]}
    edit_json(folder / "config.json", quantization_config=None, text_config=text)
    np.testing.assert_array_equal(logits(build(folder, tmp_path).write()), expected)
