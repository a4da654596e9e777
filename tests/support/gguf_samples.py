"""Tiny models, and the GGUF files that llama.cpp's converter made of them.

gguf_samples.tar.xz holds the files, in float16. Each row of weights is a run of one fixed sequence, which keeps that
small. To make it again, with a checkout of llama.cpp:

    PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python -m support.gguf_samples

Another module can keep samples of its own with `record` and `unpacked`.
"""

import re
import tarfile
import tempfile
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import Qwen2Tokenizer

from support.families import HEADS, MINISTRAL3, QWEN3_5, YARN, save_family

RECORDED = Path(__file__).with_suffix(".tar.xz")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0] * 2, "long_factor": [4.0] * 6, "rope_theta": 1e4}
_WHOLE_BLOCKS = {"linear_value_head_dim": 32, "linear_key_head_dim": 16}
_MSCALES = {"mscale": 1.0, "mscale_all_dim": 0.5}
_SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}
# Changes to each family's usual options. GGUF has no key for some, which must then be as in the published models.
SAMPLES = {
    "gemma3_text": _SIX_LAYERS | {"query_pre_attn_scalar": 16},
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "gemma4_text moe": {"hidden_size_per_layer_input": 0},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "granite": {},
    "granitemoe": {},
    "lfm2": {"conv_bias": False, "block_multiple_of": 32},
    "llama": {},
    "llama llama3": HEADS | {"rope_parameters": _LLAMA3, "max_position_embeddings": 16384, "tie_word_embeddings": True},
    "ministral3": {"rope_parameters": MINISTRAL3["rope_parameters"] | _MSCALES},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "olmo2": {},
    "olmo3": {"rope_scaling": YARN | {"attention_factor": 1.2}},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 128},
    "qwen2": {},
    "qwen2_5_vl": {},
    "qwen3": {},
    "qwen3_5_moe_text": _WHOLE_BLOCKS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _WHOLE_BLOCKS,
    "qwen3_5_text narrow": QWEN3_5,
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_vl": {},
    "smollm3": {},
}
# These were also converted with all matrices fused that can be.
FUSED = ("gemma4_text moe", "llama", "qwen3_5_moe_text")

_NEVER_QUANTIZED = re.compile(r"router|\.gate\.weight|shared_expert_gate|conv1d|conv\.conv|bias|visual")


def sample_model(folder, name, samples=SAMPLES):
    return with_fixed_weights(save_family(folder, name, **samples[name]))


def with_fixed_weights(model):
    """They come from numpy's legacy generator, whose numbers never change."""
    sequence = np.random.RandomState(0).normal(0, 0.15, 4096).astype(np.float16).astype(np.float32)
    for key, tensor in model.state_dict().items():
        rows = torch.atleast_1d(_by_rows(model, key, tensor))
        width = rows.shape[-1]
        starts = np.random.RandomState(zlib.crc32(key.encode())).randint(0, len(sequence) - width, rows.shape[:-1])
        is_factor = tensor.ndim == 1 and "bias" not in key
        rows.copy_(torch.from_numpy(sequence[starts[..., None] + np.arange(width)] + is_factor))
    return model


def sample_tokenizer():
    """Of 211 tokens, as the models are."""
    letters = [*map(chr, range(0x21, 0x7F)), "Ġ", "Ċ", "Ã", "©"]
    merges = [*(("Ġ", letter) for letter in letters[:94]), ("h", "e"), ("Ġt", "he"), ("l", "l"), ("Ã", "©")]
    merges += [*((digit, digit) for digit in "0123456789"), ("Ċ", "Ċ"), ("Ġ", "Ġ")]
    tokens = [*letters, *map("".join, merges), "<|endoftext|>"]
    tokenizer = Qwen2Tokenizer({token: index for index, token in enumerate(tokens)}, merges, chat_template=TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    return tokenizer


def round_model(model, kind):
    """Give its matrices the values that they have in a file of that type."""
    tensors = {tensor.data_ptr(): (key, tensor) for key, tensor in model.state_dict().items()}  # a tie is rounded once
    for key, tensor in tensors.values():
        rows = _by_rows(model, key, tensor)
        if tensor.ndim > 1 and not _NEVER_QUANTIZED.search(key) and rows.shape[-1] % 32 == 0:
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.contiguous().numpy(), kind), kind)))


def rewrite(source, target, kind=None, *, keys=(), tensors=(), **options):
    """A copy by the gguf package, with its matrices quantized.

    `kind` is a type, or a function from a tensor's name to one. None among `keys` or `tensors` takes one out, and a
    pair among `tensors` is the bytes and their type.
    """
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys), dict(tensors)
    architecture = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture, **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *keys):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, value in keys.items():
        if value is not None:
            kind_of_value = gguf.GGUFValueType.get_type(value)
            is_count = type(value) is int and value >= 0  # llama.cpp wants these unsigned
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind_of_value)
    own = {}
    for tensor in reader.tensors:
        wanted = kind(tensor.name) if callable(kind) else kind
        is_matrix = tensor.data.ndim > 1 and not re.search("gate_inp|conv1d|conv.conv|bias", tensor.name)
        if wanted is not None and is_matrix and tensor.data.shape[-1] % 32 == 0:
            own[tensor.name] = gguf.quantize(tensor.data.astype(np.float32), wanted), wanted
        else:
            own[tensor.name] = tensor.data, None
    for name, stored in (own | tensors).items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def file_name(name, *, fused=False):
    return f"{name.replace(' ', '-')}{'-fused' * fused}.gguf"


def _by_rows(model, key, tensor):
    """A view with the inputs last."""
    return tensor.mT if model.config.model_type == "gpt_oss" and key.endswith("_proj") else tensor


def unpacked(recorded, folder):
    """A function from a sample's name to its file."""
    with tarfile.open(recorded) as archive:
        for entry in archive:
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    return lambda name, fused=False: folder / file_name(name, fused=fused)


def convert(folder, path, *, mmproj=False, **options):
    """Run llama.cpp's converter on a saved model with `sample_tokenizer`."""
    from conversion import get_model_class
    from conversion.base import ModelBase, ModelType, TextModel, get_model_architecture

    TextModel.get_vocab_base_pre = lambda self, tokenizer: "qwen2"  # it knows tokenizers by a hash of their ids
    kind = ModelType.MMPROJ if mmproj else ModelType.TEXT
    converter = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), kind), mmproj=mmproj)
    converter.set_vocab, converter.no_mtp = TextModel._set_vocab_gpt2, True
    converter(
        folder, gguf.LlamaFileType.MOSTLY_F16, path, **({"eager": True, "model_name": "sample"} | options)
    ).write()
    return path


def pack(recorded, paths):
    with tarfile.open(recorded, "w:xz", preset=9) as archive:
        for path in paths:
            entry = tarfile.TarInfo(path.name)
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)


def record(recorded, samples, fused=()):
    """`samples` is like SAMPLES, and `fused` like FUSED."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch, paths = Path(temporary), []
        for name in samples:
            sample_model(folder := scratch / name, name, samples).save_pretrained(folder)
            sample_tokenizer().save_pretrained(folder)
            for each in {False, name in fused}:
                path = scratch / file_name(name, fused=each)
                paths.append(convert(folder, path, fuse_qkv=each, fuse_gate_up_exps=each))
        pack(recorded, paths)


if __name__ == "__main__":
    record(RECORDED, SAMPLES, FUSED)
