"""A model's vision tower and its projector, as transformers' modules."""

import inspect
import math
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tsllm.checkpoints.bridge import to_torch
from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import TensorType, check_tensor
from tsllm.checkpoints.parameters import CONVERTED
from tsllm.checkpoints.quantization import Weight
from tsllm.runners.hf.modeling.architecture import explained, weightless
from tsllm.runners.hf.modeling.names import model_named
from tsllm.vision.tower import OF_THE_TOWER, Reserve, Tower, tower_tensors
from tsllm.work.cancellation import check_cancelled


class HfTower(Tower):
    def __init__(self, checkpoint: Checkpoint, reserved: Reserve) -> None:
        self.reserved, stored = reserved, tower_tensors(checkpoint)
        with explained(), weightless():
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        tensors = model_named(self._model, stored, converted=bool(checkpoint.config.get(CONVERTED)))
        self.weights = []
        for name, blank in self._model.state_dict().items():
            if OF_THE_TOWER.search(name) and ((tensor := tensors.get(name)) or blank.is_meta):
                check_tensor(name, tensor, TensorType(tensor.dtype if tensor else "", tuple(blank.shape)))
                self.weights.append(Weight(name, tensors[name]))
        self.token_id = config.image_token_id
        self.padding_id = config.get_text_config().pad_token_id or 0
        self.merge = getattr(config.vision_config, "spatial_merge_size", 1)
        self._sizes = config.vision_config.to_dict()
        self._device, self._dtype, self._threads = torch.device("cpu"), torch.float32, 1
        self._thread_limit = sys.maxsize

    @property
    def weight_bytes(self) -> int:
        return 4 * sum(math.prod(weight.tensor.shape) for weight in self.weights)

    def load(self, device: str, dtype: str, threads: int) -> None:
        self._device, self._dtype, self._threads = torch.device(device), getattr(torch, dtype), threads
        values = {weight.name: to_torch(weight.tensor) for weight in self.weights}
        for name, value in values.items():
            values[name] = value.to(self._dtype) if value.is_floating_point() else value
        self._model.load_state_dict(values, strict=False, assign=True)
        owner = self._model.base_model
        for name, module in list(owner.named_children()):
            setattr(owner, name, module.to(self._device) if OF_THE_TOWER.search(f"{name}.") else None)
        before_module = weakref.WeakMethod(self._before_module)  # a cycle would keep a closed model's weights
        for module in owner.modules():
            module.register_forward_pre_hook(lambda *_: (hook := before_module()) and hook())

    def load_on_cpu(self, threads: int, *, may_round: bool) -> None:
        """bfloat16 is twice as fast with AMX. With AVX-512 BF16 alone, torch's can be slower than its float32."""
        rounds = may_round and torch.cpu.get_capabilities().get("amx_bf16")
        self.load("cpu", "bfloat16" if rounds else "float32", threads)

    def limit_threads(self, count: int) -> None:
        """An image that is being encoded follows from its next module on."""
        self._thread_limit = count

    def _before_module(self) -> None:
        check_cancelled()
        if torch.get_num_threads() != (threads := min(self._threads, self._thread_limit)):
            torch.set_num_threads(threads)

    def host_bytes(self, inputs: Mapping[str, Any]) -> int:
        """Mostly a layer's activations for every patch."""
        sizes, values = self._sizes, inputs["pixel_values"].numel()
        patches = values // (3 * sizes["patch_size"] ** 2 * sizes.get("temporal_patch_size", 1))
        hidden = sizes.get("embed_dim") or sizes["hidden_size"]
        inner = sizes.get("intermediate_size") or sizes.get("mlp_ratio", 4) * hidden
        activations = patches * (2 * inner + 8 * hidden) * self._dtype.itemsize
        return int(4 * values + activations * (self._device.type == "cpu"))

    def embed(self, inputs: Mapping[str, Any]) -> np.ndarray:
        method = self._model.base_model.get_image_features
        wanted = {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
            if name in inspect.signature(method).parameters
        }
        torch.set_num_threads(min(self._threads, self._thread_limit))
        with torch.inference_mode():
            output = method(**wanted, return_dict=True)
            parts = [_as_rows(part) for part in (output.pooler_output, *(output.get("deepstack_features") or ()))]
            return np.ascontiguousarray(torch.stack(parts, 1).float().cpu().numpy())


def _as_rows(features: Any) -> torch.Tensor:
    whole = features if torch.is_tensor(features) else torch.cat(list(features))
    return whole.flatten(0, -2)
