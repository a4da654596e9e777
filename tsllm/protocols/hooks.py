"""Runs a handler's hooks, which edit prompts and replies, so that a slow or failing hook harms only its own request."""

import contextlib
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tsllm.errors import RequestError, shown
from tsllm.text.templates.chat_template import Message
from tsllm.work.cancellation import Stage, check_cancelled

logger = logging.getLogger(__name__)
T = TypeVar("T")

TURN_SECONDS = 0.1


class Hooks:
    """Calls the `edit_prompt`, `edit_messages` and `edit_reply` methods that `owner` has.

    Calls take turns, but a slow one keeps its turn only for TURN_SECONDS, unless `owner.exclusive_hooks` is true.
    """

    def __init__(self, owner: object = None) -> None:
        self._owner = owner
        self._turns = threading.Condition()
        self._turn_ends = 0.0
        self.reply = self._edit_reply if hasattr(owner, "edit_reply") else None

    def prompt(self, text: str) -> str:
        return self._call("edit_prompt", text)

    def messages(self, messages: list[Message]) -> list[Message]:
        """Apply `edit_prompt` to the last user message, and then `edit_messages` to the conversation."""
        last = next((message for message in reversed(messages) if message["role"] == "user"), None)
        if last:
            last["content"] = self.prompt(last["content"])
        return self._call("edit_messages", messages)

    def _edit_reply(self, text: str) -> str:
        return self._call("edit_reply", text)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._turns:
            while (left := self._turn_ends - time.monotonic()) > 0:
                check_cancelled()
                self._turns.wait(min(left, TURN_SECONDS))
            length = math.inf if getattr(self._owner, "exclusive_hooks", False) else TURN_SECONDS
            ends = self._turn_ends = time.monotonic() + length
        try:
            yield
        finally:
            with self._turns:
                if self._turn_ends == ends:
                    self._turn_ends = 0.0
                    self._turns.notify()

    def _call(self, name: str, value: T) -> T:
        hook: Callable[[T], Any] | None = getattr(self._owner, name, None)
        if hook is None:
            return value
        try:
            with self._turn(), Stage("handler"):
                check_cancelled()
                edited = hook(value)
        except RequestError:
            raise
        except (Exception, SystemExit) as error:
            log_failure(f"The handler's {name}", error)
            raise RequestError(f"The handler's {name} raised {type(error).__name__}: {error}", status=500) from None
        if not isinstance(edited, type(value)):
            raise RequestError(
                f"The handler's {name} must return a {type(value).__name__}, not {shown(edited)}.", status=500
            )
        return edited


def log_failure(what: str, error: BaseException) -> None:
    """Log the traceback without the message.

    The message may quote a user, and TorchServe reads a worker's output as commands.
    """
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("%s raised %s:\n%s", what, type(error).__name__, frames)
