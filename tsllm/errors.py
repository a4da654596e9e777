"""Errors whose message is all that a user needs: what was wrong, with the value, and what to do."""

import contextlib
import reprlib
from collections.abc import Iterator

# Ends the message that refuses a kind of model.
OTHER_MODELS = (
    "To serve another kind of model, package it with torch-model-archiver and give the archive to `tsllm serve`; "
    "see docs/management.md."
)


class TsllmError(Exception):
    """The command line shows these without a traceback."""


class SettingsError(TsllmError, ValueError):
    """A setting is unknown, ill-typed or at odds with another."""


class ModelError(TsllmError, ValueError):
    """A model or an archive is missing, damaged or of a kind that cannot be run."""


class UnsuitedError(ModelError):
    """One runner cannot take this model, though another may. The message is a clause that says why."""


class RequestError(TsllmError, ValueError):
    """One request cannot be served. `param` and `code` are those of OpenAI's error object."""

    overflow: tuple[int, int] | None = None  # for context_length_exceeded: the tokens needed, and the context's length

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


def item_name(param: str, index: int, count: int) -> str | None:
    """For `naming_item`. The only item of a list needs no name."""
    return f"{param}[{index}]" if count > 1 else None


@contextlib.contextmanager
def about(subject: str | None, kind: type[TsllmError] = TsllmError) -> Iterator[None]:
    """Start an error's message with what it is about, such as one of several models. None leaves it as it is."""
    try:
        yield
    except kind as error:
        if subject:
            error.args = (f"{subject}: {error}",)
        raise


def naming_item(item: str | None) -> contextlib.AbstractContextManager[None]:
    """Start a RequestError's message with the item of a list that caused it, such as "prompt[3]"."""
    return about(item, RequestError)


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def shown(value: object) -> str:
    """A user's value for a message: quoted, on one line, and short."""
    return _short.repr(value)
