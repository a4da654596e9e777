"""A Llama-shaped checkpoint's tensors, checked against its configuration."""

import math
from dataclasses import replace
from typing import Any

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.llama import LlamaShape, Parameter
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.quantization import (
    SCALE_SUFFIX,
    Weight,
    quantized_types,
    stored_quantization,
    wanted_quantization,
)
from tsllm.checkpoints.tensors import FLOAT_FORMATS, Tensor, TensorType, check_tensor, no_place_for

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Weights:
    """Making one reads only the files' headers."""

    def __init__(self, checkpoint: Checkpoint, quantization: str | None, adapter: Adapter | None = None) -> None:
        self.shape = LlamaShape.from_config(checkpoint.config)
        self.vocab_size, self.max_positions = self.shape.vocab, self.shape.rope.max_positions
        self.stored_quantization = stored_quantization(checkpoint.config)
        self.quantization = wanted_quantization(self.stored_quantization, quantization)
        self.tensors = dict(checkpoint.tensors)
        if adapter:
            if self.shape.tied and _EMBEDDING in self.tensors:
                self.tensors.setdefault(_HEAD, self.tensors[_EMBEDDING])
            self.tensors = adapter.merged_into(self.tensors)
        if self.shape.tied and _HEAD in self.tensors:
            self._settle_tie()
        self.parameters = list(self.shape.parameters())
        self._check_tensors()
        self.layer_format = self.quantization or self._float_format(embedding=False)
        # The head decides every token directly, and four bits there cost far more than they save.
        self.embedding_format = "int8" if self.quantization else self._float_format(embedding=True)

    def format_of(self, matrix: Parameter) -> str:
        return self.embedding_format if matrix.is_embedding else self.layer_format

    def _types(self, parameter: Parameter, *, quantized: bool) -> dict[str, TensorType]:
        """The tensors that hold a parameter in a file."""
        if not quantized or len(parameter.shape) == 1:
            stored = self.tensors.get(parameter.name)
            dtype = stored.dtype if stored and stored.dtype in FLOAT_FORMATS else "F32, F16 or BF16"
            return {parameter.name: TensorType(dtype, parameter.shape)}
        assert self.quantization
        values, scales = quantized_types(parameter.shape, "int8" if parameter.is_embedding else self.quantization)
        return {parameter.name: values, parameter.name + SCALE_SUFFIX: scales}

    @property
    def nbytes(self) -> int:
        """Once loaded."""
        width = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 34 / 32, "int4": 18 / 32}
        sizes = (math.prod(p.shape) * (width[self.format_of(p)] if len(p.shape) == 2 else 4) for p in self.parameters)
        return int(sum(sizes))

    def weight(self, parameter: Parameter) -> Weight:
        """In the format that the native runner holds it in."""
        name, tensor = parameter.name, self.tensors[parameter.name]
        if len(parameter.shape) == 2 and self.quantization:
            return Weight(name, tensor, self.format_of(parameter), self.tensors.get(name + SCALE_SUFFIX))
        if len(parameter.shape) == 2 and self.format_of(parameter) == "float32":
            tensor = Tensor("F32", tensor.shape, tensor.read_floats)
        return Weight(name, tensor)

    def for_archive(self) -> tuple[list[Weight], dict[str, Any]]:
        """The weights, and what config.json must say of them."""
        return list(map(self.weight, self.parameters)), {"tie_word_embeddings": self.shape.tied}

    def _settle_tie(self) -> None:
        """As transformers does, tie a stored head only if it equals the embedding or stands in for it."""
        head = self.tensors[_HEAD]
        if head.dtype in FLOAT_FORMATS and head.equals(self.tensors.setdefault(_EMBEDDING, head)):
            del self.tensors[_HEAD]
        else:
            self.shape = replace(self.shape, tied=False)

    def _check_tensors(self) -> None:
        unused = {name for name in self.tensors if not name.endswith("rotary_emb.inv_freq")}
        for parameter in self.parameters:
            for name, expected in self._types(parameter, quantized=bool(self.stored_quantization)).items():
                check_tensor(name, self.tensors.get(name), expected)
                unused.discard(name)
        if unused:
            raise no_place_for(min(unused))

    def _float_format(self, *, embedding: bool) -> str:
        """Mixed formats widen to float32, which holds each of them exactly."""
        matrices = (p for p in self.parameters if len(p.shape) == 2 and p.is_embedding == embedding)
        formats = {FLOAT_FORMATS[self.tensors[matrix.name].dtype] for matrix in matrices}
        return formats.pop() if len(formats) == 1 else "float32"
