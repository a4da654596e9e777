"""A llama2.c checkpoint of version 0, 1 or 2, shown as a Hugging Face Llama."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tsllm.checkpoints.folder import MAX_LAYERS, MAX_SIZE, Checkpoint
from tsllm.checkpoints.formats.llama2c_tokenizer import BOS, EOS, write_tokenizer
from tsllm.checkpoints.formats.safetensors import Tensor, tensor_in_file
from tsllm.errors import OTHER_MODELS, ModelError
from tsllm.utils.scratch import folder_for

_MAGIC = struct.pack("<I", 0x616B3432)
_LEGACY_HEADER = struct.Struct("<7i")
_HEADER = struct.Struct("<4si7i?i")  # then zeros, to _HEADER_BYTES
_HEADER_BYTES = 256


class _Header(NamedTuple):
    version: int
    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int
    positions: int
    tied: bool
    group: int  # weights that share a scale, in version 2


class Llama2cCheckpoint(Checkpoint):
    """Its folder is a temporary one with the small files. The weights are read from where they are."""

    def __init__(self, path: Path) -> None:
        header = _read_header(path)
        tensors = _tensors(path, header)
        folder = folder_for(self)
        write_tokenizer(path.with_name("tokenizer.bin"), header.vocab, folder)
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": header.dim,
            "intermediate_size": header.hidden,
            "num_hidden_layers": header.layers,
            "num_attention_heads": header.heads,
            "num_key_value_heads": header.kv_heads,
            "vocab_size": header.vocab,
            "max_position_embeddings": header.positions,
            "tie_word_embeddings": header.tied,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10_000.0,
            "bos_token_id": BOS,
            "eos_token_id": [BOS, EOS],  # these models end a text by beginning the next
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        super().__init__(folder, has_final_tokenizer=True)
        self.tensors = tensors


def _not_one(path: Path, reason: str) -> ModelError:
    return ModelError(
        f"{path} is a file, but not a whole llama2.c checkpoint: {reason}. "
        f"For a Hugging Face model, give the folder that holds config.json. {OTHER_MODELS}"
    )


def _read_header(path: Path) -> _Header:
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    if start.startswith(_MAGIC):
        header = _Header(*_HEADER.unpack(start)[1:])
        if header.version not in (1, 2):
            raise _not_one(path, f"its version is {header.version}, and 0, 1 and 2 are known")
    else:
        dim, hidden, layers, heads, kv_heads, vocab, positions = _LEGACY_HEADER.unpack_from(start)
        header = _Header(0, dim, hidden, layers, heads, kv_heads, abs(vocab), positions, vocab > 0, 0)
    sized = all(0 < size <= MAX_SIZE for size in header[1:8]) and header.layers <= MAX_LAYERS
    if not sized or header.dim % (2 * header.heads) or header.heads % header.kv_heads:
        raise _not_one(path, "its header does not describe a model")
    if header.version == 2 and header.group <= 0:
        raise _not_one(path, f"its group size is {header.group}")
    return header


def _layout(h: _Header) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors in the file's order. One without a name is not used."""
    head = h.dim // h.heads

    def each_layer(*parts: tuple[str, tuple[int, ...]]) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"model.layers.{i}.{name}.weight", shape) for name, shape in parts for i in range(h.layers)]

    embedding, final_norm = [("model.embed_tokens.weight", (h.vocab, h.dim))], [("model.norm.weight", (h.dim,))]
    norm, mlp_norm = each_layer(("input_layernorm", (h.dim,))), each_layer(("post_attention_layernorm", (h.dim,)))
    square, kv, up = (h.dim, h.dim), (h.kv_heads * head, h.dim), (h.hidden, h.dim)
    attention = each_layer(*zip((f"self_attn.{x}_proj" for x in "qkvo"), (square, kv, kv, square), strict=True))
    mlp = each_layer(("mlp.gate_proj", up), ("mlp.down_proj", up[::-1]), ("mlp.up_proj", up))
    if h.version == 0:
        yield from (*embedding, *norm, *attention, *mlp_norm, *mlp, *final_norm, ("", (h.positions, head)))
    else:
        yield from (*norm, *mlp_norm, *final_norm, *embedding, *attention, *mlp)
    if not h.tied:
        yield "lm_head.weight", (h.vocab, h.dim)


def _tensors(path: Path, header: _Header) -> dict[str, Tensor]:
    tensors, offset = {}, _HEADER_BYTES if header.version else _LEGACY_HEADER.size
    for name, shape in _layout(header):
        if header.version == 2 and len(shape) == 2:
            values = tensor_in_file(path, offset, "I8", shape)
            scales = tensor_in_file(path, offset + values.nbytes, "F32", (-(-values.nbytes // header.group),))
            tensor, offset = _dequantized(values, scales, header.group), offset + values.nbytes + scales.nbytes
        else:
            tensor = tensor_in_file(path, offset, "F32", shape)
            offset += tensor.nbytes
        rotated = name.endswith(("q_proj.weight", "k_proj.weight"))
        tensors[name] = _even_rows_first(tensor, header.dim // header.heads) if rotated else tensor
    if offset != (size := path.stat().st_size):
        raise _not_one(path, f"its header calls for {offset} bytes, and it has {size}")
    tensors.pop("", None)
    return tensors


def _dequantized(values: Tensor, scales: Tensor, group: int) -> Tensor:
    """A group may run on from one row into the next."""

    def read(start: int, stop: int) -> np.ndarray:
        rows = values.read(start, stop)
        groups = np.arange(start * rows.shape[1], stop * rows.shape[1]) // group
        factors = scales.read(int(groups[0]), int(groups[-1]) + 1)[groups - groups[0]]
        return np.asarray(rows * factors.reshape(rows.shape))

    return Tensor("F32", values.shape, read)


def _even_rows_first(tensor: Tensor, head: int) -> Tensor:
    """llama2.c rotates adjacent pairs of a head, and Llama rotates its two halves."""

    def read(start: int, stop: int) -> np.ndarray:
        first = start // head * head
        pairs = tensor.read(first, -(-stop // head) * head).reshape(-1, head // 2, 2, tensor.shape[1])
        return pairs.swapaxes(1, 2).reshape(-1, tensor.shape[1])[start - first : stop - first]

    return Tensor(tensor.dtype, tensor.shape, read)
