"""What loading asks of a runner, so that LoRA adapters can come and go while it serves."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.lora import Changes


class AdapterHost(Protocol):
    """Holds a runner's adapters, each under the number that its sequences carry. A number may be used again."""

    def adapter_bytes(self, changes: Changes) -> int:
        """The memory that the prepared adapter will take."""
        ...

    def prepare_adapter(self, changes: Changes) -> Any:
        """Read the weights into the runner's layout. It changes nothing, so it may run on any thread during a step.

        The result needs no file any more, and frees its memory when it is dropped.
        """
        ...

    def add_adapter(self, number: int, prepared: Any) -> None:
        """Between steps. It must be quick, since every running request waits."""
        ...

    def remove_adapter(self, number: int) -> None:
        """Between steps, once no sequence has the number. An unused number is ignored."""
        ...


def add_all(host: AdapterHost, adapters: Iterable[Changes]) -> None:
    """The adapters that a model starts with get the numbers from 1 on."""
    for number, changes in enumerate(adapters, 1):
        host.add_adapter(number, host.prepare_adapter(changes))


def in_memory(changes: Changes) -> Changes:
    """A copy in float32 that reads no file."""
    return {
        name: replace(each, down=tensor_of(each.down.read_floats()), up=tensor_of(each.up.read_floats()))
        for name, each in changes.items()
    }


def num_parameters(changes: Changes) -> int:
    return sum(each.rank * (each.down.shape[1] + each.up.shape[0]) for each in changes.values())
