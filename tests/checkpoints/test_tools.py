"""Files that bitsandbytes, mlx-lm and ModelOpt wrote, against those tools' own dequantization."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.families import in_ci_unless
from support.gguf_samples import sample_tokenizer
from support.models import edit_json, reference_logits
from support.published import IDS, SMALL, assert_as_close_as_int8, bits_per_weight, build, logits, stored_floats
from support.tool_samples import (
    BNB_MATRICES,
    MLX_LAYOUTS,
    MLX_MATRICES,
    MODELOPT_MATRICES,
    MODELS,
    PROMPT,
    original,
    unpacked,
)
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.bridge import to_torch
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.quantized.coded import Coded
from tsllm.checkpoints.quantized.report import conversion_report
from tsllm.errors import ModelError
from tsllm.models.weights import DescribedWeights

# The bits that a weight takes if the matrix keeps its integers.
MATRICES = {f"bitsandbytes {name}": case[-1] for name, case in BNB_MATRICES.items()}
MATRICES |= {f"mlx {name}": case[-1] for name, case in MLX_MATRICES.items()}
MATRICES |= {f"modelopt {name}": 4.5 if name == "MXFP4" else None for name in MODELOPT_MATRICES}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("tools"))


def copied(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    sample_tokenizer().save_pretrained(folder)
    return folder


def dequantized(source, folder):
    """transformers' model of the weights as tsllm decodes them."""
    checkpoint = Checkpoint(source)
    folder.mkdir()
    save_file({name: to_torch(each) for name, each in checkpoint.tensors.items()}, folder / "model.safetensors")
    config = {key: value for key, value in checkpoint.config.items() if not key.startswith("quantization")}
    (folder / "config.json").write_text(json.dumps(config))
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("name", MATRICES)
def test_a_matrix_is_what_its_tool_makes_of_it(name, written):
    (matrix,), expected = Checkpoint(written(name)).tensors.values(), np.load(written(name) / "expected.npy")
    rows = np.concatenate([matrix.read(0, 1), matrix.read(1)])
    np.testing.assert_allclose(rows, expected, rtol=2e-6, atol=1e-7)
    is_kept = isinstance(matrix, Coded) and matrix.codes.quantization != "fp8"
    assert is_kept == bool(MATRICES[name])
    if is_kept:
        assert 8 * (matrix.codes.tensor.nbytes + matrix.codes.scales.nbytes) / expected.size == MATRICES[name]
        # float16 rounds a scale. bitsandbytes' tables become bytes, which moves a level no more than int8 would.
        share, expected = 1 / 254 if name.startswith("bitsandbytes") else 1e-3, expected.reshape(-1, expected.shape[-1])
        peaks = np.abs(expected).max(None if name.endswith("across rows") else 1, keepdims=True)
        assert (np.abs(stored_floats(matrix.codes) - expected) <= share * peaks).all()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_tools_logits(name, written, tmp_path):
    model = dequantized(written(name), tmp_path / "floats")
    np.testing.assert_allclose(reference_logits(model, PROMPT), np.load(written(name) / "logits.npy"), atol=2e-4)
    folder = copied(written(name), tmp_path / "model")
    assert_as_close_as_int8(folder, model, tmp_path)
    archive = build(folder, tmp_path).write()
    np.testing.assert_array_equal(logits(archive), logits(folder))
    assert not (archive / "model" / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("name", "sizes", "report"),
    [
        ("bitsandbytes llama", {"q_proj": 4.25, "down_proj": 8.5, "embed_tokens": 8.5}, "None"),
        ("mlx qwen3_moe", {"gate_up_proj": 5, "embed_tokens": 5, "v_proj": 8.5}, "int8: 1 from 6-bit integers."),
        ("modelopt llama", {"q_proj": 8.5}, "int8: 7 from NVFP4."),
    ],
)
def test_what_keeps_its_integers(name, sizes, report, written):
    weights = DescribedWeights(Checkpoint(written(name)), None)
    for part, size in sizes.items():
        assert {bits_per_weight(slot) for slot in weights.slots if slot.layout and part in slot.names[0]} == {size}
    assert report in str(conversion_report(weights))


@pytest.mark.parametrize(
    "family", in_ci_unless({"glm4_moe", "granitemoehybrid moe", "minimax_m2", "mixtral", "qwen3_next"}, MLX_LAYOUTS)
)
def test_mlx_layouts(family, written, tmp_path):
    model = original(tmp_path / "original", family, MLX_LAYOUTS[family])
    got = logits(written(f"layout {family}"), kv_cache_dtype="float32")
    np.testing.assert_allclose(got, reference_logits(model, IDS), atol=2e-3)


def test_a_qlora_adapter_merged_and_beside_its_base(written, tmp_path):
    base = copied(written("bitsandbytes llama"), tmp_path / "base")
    config = LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = dequantized(base, tmp_path / "floats")
    torch.manual_seed(0)
    adapted = get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = "unsloth/base-bnb-4bit"
    adapted.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    model = adapted.merge_and_unload()
    recipe = Recipe(str(base), "merged", store=tmp_path / "store", zipped=False, adapter=str(adapter))
    assert_as_close_as_int8(Build(recipe).write(), model, tmp_path)
    expected = torch.tensor(reference_logits(model, IDS)).log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].numpy()
    with LLM(base, lora_modules={"tuned": str(adapter)}, **SMALL) as llm:
        outputs = llm.generate([IDS, IDS], SamplingParams(max_tokens=1, prompt_logprobs=0), lora=["tuned", None])
    tuned, plain = (np.abs([each.logprob for each in out.prompt_logprobs] - expected).mean() for out in outputs)
    assert tuned < plain / 10


def test_modelopt_is_known_by_its_own_file_alone(written, hub, tmp_path):
    copied(written("modelopt llama"), hub.folder)
    config = json.loads((hub.folder / "config.json").read_text())
    del config["quantization_config"]
    (hub.folder / "config.json").write_text(json.dumps(config))
    edit_json(hub.folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ModelError, match="modelopt and quant_algo 'W4A8_AWQ'"):
        build("owner/model", tmp_path)
    assert "model.safetensors" not in hub.fetched
    shutil.copy(written("modelopt llama") / "hf_quant_config.json", hub.folder)
    np.testing.assert_array_equal(logits(build("owner/model", tmp_path).write()), logits(written("modelopt llama")))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mlx qwen3_moe", {"model_type": "falcon_h1"}, "mlx, whose layout of 'falcon_h1'"),
        ("mlx qwen3_moe", {"rope_traditional": True}, "rope_traditional"),
        ("modelopt llama", {"model_type": "gpt_oss"}, "modelopt, whose gpt_oss experts"),
    ],
)
def test_a_layout_that_is_not_known_is_refused_before_the_download(name, changes, message, written, hub, tmp_path):
    edit_json(copied(written(name), hub.folder) / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        build("owner/model", tmp_path)
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("name", "ending", "new", "message"),
    [
        ("bitsandbytes nf4 double", "nested_absmax", None, "has no 'nested_absmax'"),
        ("bitsandbytes nf4", "absmax", torch.ones(3), r"F32 \[3\], not F32 \[16\]"),
        ("bitsandbytes nf4", "__nf4", torch.zeros(3, dtype=torch.uint8), "do not fit bitsandbytes"),
        ("bitsandbytes int8", "weight_format", torch.tensor(2, dtype=torch.uint8), "tiled layouts"),
        ("mlx 4 bits", "biases", None, "has no 'biases'"),
        ("mlx 4 bits", "weight", torch.zeros(8, 15, dtype=torch.uint32), "60 bytes do not hold 2 groups of 64"),
        ("modelopt NVFP4", "weight_scale_2", None, "has no 'scale_2'"),
    ],
)
def test_parts_that_do_not_fit(name, ending, new, message, written, tmp_path):
    shutil.copytree(written(name), tmp_path, dirs_exist_ok=True)
    tensors = load_file(written(name) / "model.safetensors")
    tensors[next(key for key in tensors if key.endswith(ending))] = new
    save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        _ = Checkpoint(tmp_path).tensors
