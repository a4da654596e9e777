"""What the command line tells the registry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEFAULT_IDLE_SECONDS = 600.0


@dataclass(frozen=True)
class RegistryOptions:
    settings: Mapping[str, Any] = field(default_factory=dict)  # as typed; a key NAME.KEY is for one model
    replicas: int = 1  # workers for a model of the command line, or one that loads on demand
    max_waiting: int = 256  # requests, for each version
    watch: bool = False
    store: Path | None = None
    is_managed: bool = False  # the management API is on, and its changes are saved with the store
    on_demand: bool = False
    idle_timeout: float | None = DEFAULT_IDLE_SECONDS  # 0 or None is never
    memory_limit: int | None = None  # bytes of host memory, for all workers together

    @property
    def expects_more_models(self) -> bool:
        return self.is_managed or self.on_demand
