"""One process's share of the adapters that come and go: their files, their memory and their place in the runner."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tsllm.checkpoints.lora import Adapter
from tsllm.errors import ModelError, RequestError
from tsllm.loading.ledger import Claim, unreserved_memory
from tsllm.loading.loras import Lora, open_lora
from tsllm.loading.memory import MemoryPlan
from tsllm.runners.adapters import AdapterHost
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.sizes import format_size

if TYPE_CHECKING:
    from tsllm.loading.backends.base import Backend


class PreparedAdapter(NamedTuple):
    weights: Any  # in the runner's layout
    nbytes: int


class LoraStore:
    """`prepare` may run on any thread during a step. `add` and `remove` run between steps."""

    def __init__(
        self,
        backend: "Backend",
        tokenizer: Tokenizer | None,
        host: AdapterHost | None,
        plan: MemoryPlan,
        loras: list[Lora],
    ) -> None:
        """`loras` are those that the runner was made with. `host` is None if it takes no adapters."""
        self._backend, self._tokenizer, self._host, self._plan = backend, tokenizer, host, plan
        self.nbytes = {number: host.adapter_bytes(lora.changes) for number, lora in enumerate(loras, 1) if host}
        self._gpu_bytes = sum(self.nbytes.values()) + plan.gpu_adapter_bytes  # for all adapters together

    def prepare(self, name: str, folder: Path, source: str) -> PreparedAdapter:
        """Make the checks of --lora, and read the weights into reserved memory."""
        backend = self._backend
        backend.check_loras()
        assert self._host
        try:
            adapter = Adapter(folder)
            lora = open_lora(name, adapter, backend.weights, source or str(backend.checkpoint.source_path))
            backend.check_pooling(adapter, self._tokenizer)
            nbytes = self._host.adapter_bytes(lora.changes)
            with self._reserved(nbytes):
                return PreparedAdapter(self._host.prepare_adapter(lora.changes), nbytes)
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error

    def add(self, number: int, prepared: PreparedAdapter) -> None:
        assert self._host
        self._count(prepared.nbytes)
        self.nbytes[number] = prepared.nbytes
        self._host.add_adapter(number, prepared.weights)

    def remove(self, number: int) -> None:
        if self._host and number in self.nbytes:
            self._host.remove_adapter(number)
            self._count(-self.nbytes.pop(number))

    def _count(self, nbytes: int) -> None:
        if reservation := self._plan.reservation:
            reservation.count_weights(nbytes)

    @contextlib.contextmanager
    def _reserved(self, nbytes: int) -> Iterator[None]:
        """On a CPU, the claim ends once the memory has been touched, since the system counts it from then on."""
        with contextlib.closing(Claim()) as claim:
            if not self._plan.on_gpu:
                if not claim.add(nbytes):
                    raise _no_room(nbytes, unreserved_memory(), "Unload another adapter or model.")
            elif nbytes > (room := self._gpu_bytes - sum(self.nbytes.copy().values())):
                raise _no_room(nbytes, room, "Unload another adapter, or leave more room with kv_cache_memory_bytes.")
            try:
                yield
            except MemoryError as error:
                raise out_of_memory(f"It needs {format_size(nbytes)}, which could not be allocated.") from error


def _no_room(nbytes: int, room: int, advice: str) -> RequestError:
    return out_of_memory(f"It needs {format_size(nbytes)} of memory, and {format_size(room)} is available. {advice}")


def out_of_memory(message: str) -> RequestError:
    return RequestError(message, "lora_path", status=507, code="out_of_memory")
