"""All that one request has started in a worker."""

import threading

from tsllm.engine.generation import Generation
from tsllm.engine.thread import EngineThread
from tsllm.errors import RequestError
from tsllm.work.cancellation import Work
from tsllm.work.clients import salted


class RequestScope(Work):
    """Its work outside the scheduler and its generations, which end together when it is cancelled."""

    def __init__(self, engine: EngineThread, arrived: float, client: str = "") -> None:
        super().__init__(client)
        self.generations: list[Generation] = []
        self.hides_hang_up = False  # TorchServe has had no frame for it, and cannot be given one yet
        self._engine = engine
        self._arrived = arrived
        self._request = object()
        self._adding = threading.Lock()

    def add(self, generations: list[Generation], *, await_first_token: bool = False) -> None:
        with self._adding:
            self.check()
            for generation in generations if not self.generations else ():  # later ones did not wait since then
                generation.arrived = self._arrived
            for generation in generations:
                generation.request = self._request
                generation.cache_salt = salted(generation.cache_salt, self.client)
            self.generations += generations
            self._engine.add(generations, await_first_token=await_first_token)

    def cancel(self, error: RequestError | None = None) -> None:
        super().cancel(error)
        with self._adding:
            self._engine.abort(generation for generation in self.generations if not generation.finish_reason)
