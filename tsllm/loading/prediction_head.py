"""Whether a model's own prediction head is read with it."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.parameters import Parameter
from tsllm.errors import ModelError, SettingsError
from tsllm.models.registry import describe
from tsllm.models.weights import DescribedWeights
from tsllm.settings import Settings

logger = logging.getLogger(__name__)


def with_prediction_head(
    alone: DescribedWeights, checkpoint: Checkpoint, settings: Settings, open_weights: Callable[..., DescribedWeights]
) -> DescribedWeights:
    """The weights with their head's, if the settings have a use for one and the files have a whole one.

    Many tuned and quantized checkpoints keep the head's key in config.json, and none or only some of its tensors.
    """
    if settings.speculation != "auto" or settings.runner == "reference":
        return alone
    description = describe(checkpoint.config, with_prediction_head=True)
    if not (head := description.prediction_head):
        return alone
    ending = head.projection.weight.name.removeprefix(description.prefix)
    if not any(name.endswith(ending) for name in checkpoint.tensors):
        return alone
    try:
        # The head's own format must not decide how the model computes.
        return open_weights(description=description, in_bfloat16=alone.in_bfloat16)
    except (ModelError, SettingsError) as error:
        logger.info("The prediction head is left out. %s", error)
        return alone


def without_prediction_head(weights: DescribedWeights) -> DescribedWeights:
    if not weights.description.prediction_head:
        return weights
    alone = copy.copy(weights)
    alone.description = replace(weights.description, prediction_head=None)
    names = {parameter.name for parameter in alone.description.parts(Parameter)}
    alone.slots = [slot for slot in weights.slots if names.intersection(slot.names)]
    return alone
