"""Whether a model's own prediction head is read with it."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import ModelError
from tsllm.models.description import Description
from tsllm.models.registry import describe
from tsllm.models.weights import DescribedWeights
from tsllm.settings import Settings

logger = logging.getLogger(__name__)


def with_prediction_head(
    checkpoint: Checkpoint, settings: Settings, open_weights: Callable[[Description], DescribedWeights]
) -> DescribedWeights | None:
    """A generating model's weights and its head's, if the settings have a use for one and the files have a whole one.

    Many tuned and quantized checkpoints keep the head's key in config.json, and none or only some of its tensors.
    """
    if settings.speculation != "auto" or settings.runner == "reference":
        return None
    description = describe(checkpoint.config, with_prediction_head=True)
    if not (head := description.prediction_head):
        return None
    ending = head.projection.weight.name.removeprefix(description.prefix)
    if not any(name.endswith(ending) for name in checkpoint.tensors):
        return None
    try:
        return open_weights(description)
    except ModelError as error:  # if the fault is in the model itself, it is raised when that is opened alone
        logger.info("The prediction head is left out. %s", error)
        return None


def without_prediction_head(weights: DescribedWeights) -> DescribedWeights:
    if not weights.description.prediction_head:
        return weights
    alone = copy.copy(weights)
    alone.description = replace(weights.description, prediction_head=None)
    names = {parameter.name for parameter in alone.description.parts(Parameter)}
    alone.slots = [slot for slot in weights.slots if names.intersection(slot.names)]
    return alone
