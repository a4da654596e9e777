"""A classifier's labels, and the kind of problem that it was trained on, from config.json."""

from collections.abc import Mapping
from typing import Any

from tsllm.errors import ModelError, shown

# In config.json: lm_head.weight has only the rows of these tokens, each given as its text or its id.
HEAD_TOKENS = "tsllm_head_tokens"
MAX_LABELS = 1 << 16
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


def count_labels(config: Mapping[str, Any]) -> int:
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if type(count) is not int or not 0 < count <= MAX_LABELS:
        raise ModelError(f"config.json gives the model {shown(count)} labels, not 1 to {MAX_LABELS}.")
    return count


def label_names(config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    """A label without a name gets transformers' LABEL_N. A name that is taken already gets its index as a suffix."""
    given = config.get("id2label")
    if tokens := config.get(HEAD_TOKENS):
        given = {str(index): token for index, token in enumerate(tokens)}
    given = given if isinstance(given, dict) and len(given) == count else {}
    names: dict[str, None] = {}
    for index in range(count):
        name = str(given.get(str(index), f"LABEL_{index}"))
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return tuple(names)


def problem_type(config: Mapping[str, Any], count: int) -> str:
    """As in transformers' pipeline, one label gets a sigmoid unless it is a regression."""
    stated = config.get("problem_type")
    if stated not in (None, SINGLE_LABEL, MULTI_LABEL, REGRESSION):
        raise ModelError(f"problem_type is {shown(stated)}, not {SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}.")
    return MULTI_LABEL if count == 1 and stated != REGRESSION else stated or SINGLE_LABEL
