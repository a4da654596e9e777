"""What a TorchServe log says about its workers."""

import re

_WORKER_LINE = re.compile(r" W-\d+-\S+-std(?:out|err) MODEL_LOG - (.*)")
_EXCEPTION = re.compile(r"(?:\w+\.)*(\w*(?:Error|Exception|Exit)): (.*)")
_OURS = ("SettingsError", "ModelError", "NativeError", "DeviceError", "TsllmError")
_WORTH_SHOWING: tuple[str, ...] = (
    "Memory plan:",
    "Not the ",
    "max_model_len is",
    "dtype is",
    "Falling back",
    "Request ",
)
_WORTH_SHOWING += tuple(f"{name} runner ready" for name in ("Native", "Packed", "Sequential"))


def worker_message(line: str) -> str | None:
    match = _WORKER_LINE.search(line)
    return match[1] if match else None


def is_worth_showing(message: str) -> bool:
    return message.startswith(_WORTH_SHOWING)


def load_failure(messages: list[str]) -> str | None:
    """The first exception that ended a worker. TorchServe reports only that it died, and raises more of its own."""
    found = None
    for index, message in enumerate(messages):
        if match := _EXCEPTION.fullmatch(message):
            found = match[2] if match[1] in _OURS else f"{match[1]}: {match[2]}"
            following = " ".join(messages[index + 1 : index + 3])
            if "above exception" not in following:  # else a later one wraps it
                break
    return found
