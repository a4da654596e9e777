"""The weights of a model that runs on transformers' modules."""

import logging
import math
import re
from collections import defaultdict

from torch import nn
from transformers.pytorch_utils import Conv1D

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.formats.safetensors import no_place_for
from tsllm.checkpoints.lora import Adapter
from tsllm.checkpoints.parameters import CONVERTED, Layout, Parameter, Precision, Weights, with_ties_filled
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.modeling.names import model_named

logger = logging.getLogger(__name__)

_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_NEVER_QUANTIZED = re.compile(
    r"router|\.gate\.weight|position|\.wpe\.|token_type|relative|pooler|^(classifier|score)\."
)


class HfWeights(Weights):
    """A slot for each parameter and saved buffer of the architecture's modules."""

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        quantization: str | None,
        adapter: Adapter | None = None,
    ) -> None:
        self.architecture, self._model, self.task = architecture, architecture.model, architecture.task
        self.vocab_size, self.max_positions = architecture.vocab_size, architecture.max_positions
        self._blanks = self._model.state_dict(keep_vars=True)
        ties: dict[int, list[Parameter]] = defaultdict(list)
        for name, blank in self._blanks.items():
            ties[id(blank)].append(self._parameter(name))

        tensors = model_named(self._model, checkpoint.tensors, converted=bool(checkpoint.config.get(CONVERTED)))
        tensors = with_ties_filled(tensors, ties.values())
        if adapter:
            flipped = {each.name for tie in ties.values() for each in tie if each.layout and each.layout.flipped}
            tensors = adapter.merged_into(tensors, self.adapted_name, flipped)
        # A buffer that the model has filled itself need not be stored.
        needed = [tie for tie in ties.values() if tie[0].name in tensors or self._blanks[tie[0].name].is_meta]
        super().__init__(needed, tensors, checkpoint, quantization)
        self._check_leftovers()

    def adapted_name(self, published: str) -> str | None:
        return None if published.startswith(tuple(self.architecture.dropped)) else published

    def working_bytes(self, tokens: int, logits: int) -> int:
        """An estimate for a step on the CPU: a few copies of the widest activations, and the logits."""
        widths = [max(slot.layout.outputs, slot.layout.inputs) for slot in self.slots if slot.layout]
        widest = max((width for width in widths if width < self.vocab_size), default=self.vocab_size)
        return 4 * (8 * tokens * widest + 2 * logits * self.vocab_size)

    def _parameter(self, name: str) -> Parameter:
        blank = self._blanks[name]
        owner, _, own = name.rpartition(".")
        module, shape = self._model.get_submodule(owner), tuple(blank.shape)
        layout = _layout(module, own, shape)
        precision = Precision.LOW
        if _NEVER_QUANTIZED.search(name) or (self.architecture.task == "tokens" and owner == "lm_head"):
            precision = Precision.EXACT
        elif isinstance(module, nn.Embedding) or module is self._model.get_output_embeddings():
            precision = Precision.INT8
        floats_only = blank.is_floating_point() and bool(layout or isinstance(blank, nn.Parameter))
        return Parameter(name, shape, layout, precision, floats_only)

    def _check_leftovers(self) -> None:
        """Whole modules may be left over, such as towers and extra prediction layers, but no part of one that runs."""
        used = self._used_names()
        ignored = "|".join(["inv_freq$", *(self._model._keys_to_ignore_on_load_unexpected or ())])
        left = [name for name in self._tensors if name not in used and not re.search(ignored, name)]
        for name in left:
            if f"{name.rpartition('.')[0]}.weight" in used:
                raise no_place_for(name)
        if left := [name for name in left if not name.startswith(tuple(self.architecture.dropped))]:
            logger.info("%s has no use for %d of the tensors, such as %s", self.architecture.name, len(left), left[0])


def _layout(module: nn.Module, name: str, shape: tuple[int, ...]) -> Layout | None:
    if not math.prod(shape):
        return None
    if name == "weight" and len(shape) == 2 and isinstance(module, nn.Linear | nn.Embedding | Conv1D):
        count, flipped = 1, isinstance(module, Conv1D)
    elif name in _EXPERT_MATRICES and len(shape) == 3:
        count, flipped = shape[0], getattr(module, "is_transposed", True)
    else:
        return None
    return Layout(count, shape[-1], shape[-2], True) if flipped else Layout(count, shape[-2], shape[-1])
