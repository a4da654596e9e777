"""A checkpoint's tensors, checked against its configuration and given in the format that will run."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.llama import LlamaShape, Parameter
from tsllm.checkpoints.quantization import SCALE_SUFFIX, quantize, quantized_types, stored_quantization
from tsllm.checkpoints.tensors import FLOAT_FORMATS, TensorType
from tsllm.errors import ModelError, SettingsError
from tsllm.native.abi import NativeError
from tsllm.native.runtime import Runtime

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def vet_config(checkpoint: Checkpoint) -> None:
    """Refuse what cannot be run, from config.json alone."""
    LlamaShape.from_config(checkpoint.config)
    stored_quantization(checkpoint.config)


class Weights:
    """Making one reads only the files' headers."""

    def __init__(self, checkpoint: Checkpoint, quantization: str | None) -> None:
        self.shape = LlamaShape.from_config(checkpoint.config)
        self.stored_quantization = stored_quantization(checkpoint.config)
        if self.stored_quantization and quantization not in (None, self.stored_quantization):
            raise SettingsError(
                f"These weights are already {self.stored_quantization}. For {quantization}, start from the original."
            )
        self.quantization = quantization or self.stored_quantization
        self.tensors = dict(checkpoint.tensors)
        if self.shape.tied and _HEAD in self.tensors:
            self._settle_tie()
        self.parameters = list(self.shape.parameters())
        self._check_tensors()
        self.layer_format = self.quantization or self._float_format(embedding=False)
        # The head decides every token directly, and four bits there cost far more than they save.
        self.embedding_format = "int8" if self.quantization else self._float_format(embedding=True)

    def format_of(self, matrix: Parameter) -> str:
        return self.embedding_format if matrix.is_embedding else self.layer_format

    def types(self, parameter: Parameter, *, quantized: bool) -> dict[str, TensorType]:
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

    def rows(self, matrix: Parameter, runtime: Runtime) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """A few megabytes at a time: the first row's number, the values, and the scales if quantized."""
        tensor, wanted = self.tensors[matrix.name], self.format_of(matrix)
        for start, stop in tensor.chunks():
            if self.stored_quantization:
                yield start, tensor.read(start, stop), self.tensors[matrix.name + SCALE_SUFFIX].read(start, stop)
            elif self.quantization:
                try:
                    values, scales = quantize(runtime, tensor, start, stop, wanted)
                except NativeError as error:
                    raise ModelError(f"Cannot quantize {matrix.name}: {error}.") from None
                yield start, values, scales
            else:
                yield start, (tensor.read_floats if wanted == "float32" else tensor.read)(start, stop), None

    def _settle_tie(self) -> None:
        """As transformers does, tie a stored head only if it equals the embedding or stands in for it."""
        head = self.tensors[_HEAD]
        embedding = self.tensors.setdefault(_EMBEDDING, head)
        comparable = head.shape == embedding.shape and head.dtype == embedding.dtype and head.dtype in FLOAT_FORMATS
        if comparable and all(np.array_equal(head.read(*rows), embedding.read(*rows)) for rows in head.chunks()):
            del self.tensors[_HEAD]
        else:
            self.shape = replace(self.shape, tied=False)

    def _check_tensors(self) -> None:
        unused = {name for name in self.tensors if not name.endswith("rotary_emb.inv_freq")}
        for parameter in self.parameters:
            for name, expected in self.types(parameter, quantized=bool(self.stored_quantization)).items():
                if name not in self.tensors:
                    raise ModelError(f"The weights have no {name}, which config.json calls for.")
                found = self.tensors[name]
                if (found.dtype, found.shape) != (expected.dtype, expected.shape):
                    raise ModelError(
                        f"{name} is {found.dtype} {list(found.shape)}, "
                        f"but config.json calls for {expected.dtype} {list(expected.shape)}."
                    )
                unused.discard(name)
        if unused:
            raise ModelError(
                f"The weights hold {min(unused)}, for which the architecture in config.json has no place. "
                "Running without it could give wrong answers."
            )

    def _float_format(self, *, embedding: bool) -> str:
        """Mixed formats widen to float32, which holds each of them exactly."""
        matrices = (p for p in self.parameters if len(p.shape) == 2 and p.is_embedding == embedding)
        formats = {FLOAT_FORMATS[self.tensors[matrix.name].dtype] for matrix in matrices}
        return formats.pop() if len(formats) == 1 else "float32"
