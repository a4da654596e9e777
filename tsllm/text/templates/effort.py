"""Maps a reasoning effort to a chat template's own switches, which are found by trying them."""

from typing import Any, Literal, get_args

from tsllm.text.templates.capabilities import Prober

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)

_ON_OFF = {"enable_thinking": (True, False), "thinking": (True, False), "thinking_budget": (-1, 0)}
_FLAGS = {"low_effort": ("minimal", "low"), "medium_effort": ("minimal", "low", "medium")}  # Nemotron's


class EffortSwitches:
    def __init__(self, prober: Prober) -> None:
        question = [prober.turn("user")]

        def render(name: str, value: Any) -> str:
            return prober.render(question, None, {name: value})

        def matters(name: str, *values: Any) -> bool:
            return len({render(name, value) for value in values} - {""}) > 1

        self._on_off = {name: values for name, values in _ON_OFF.items() if matters(name, *values)}
        self._flags = {name: efforts for name, efforts in _FLAGS.items() if matters(name, True, False)}
        self._levels: list[Effort] = []
        if matters("reasoning_effort", *EFFORTS):
            # gpt-oss's template prints whatever it is given, and the model knows three words.
            takes_anything = bool(render("reasoning_effort", "unheard-of"))
            accepted = [effort for effort in EFFORTS if render("reasoning_effort", effort)]
            self._levels = ["low", "medium", "high"] if takes_anything else accepted

    @property
    def can_turn_off(self) -> bool:
        return bool(self._on_off) or "none" in self._levels

    def variables(self, effort: Effort) -> dict[str, Any]:
        found: dict[str, Any] = {name: values[effort == "none"] for name, values in self._on_off.items()}
        found |= {name: effort in efforts for name, efforts in self._flags.items()}
        if levels := [level for level in self._levels if level != "none" or effort == "none"]:
            found["reasoning_effort"] = min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
        return found
