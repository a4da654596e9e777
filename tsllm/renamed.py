"""Keeps the import paths of earlier releases working. New code uses the names on the right."""

import importlib
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

# Within tsllm. A package's modules move with it.
MODULES = {
    "checkpoints.rope": "models.rope",
    "checkpoints.weights": "models.weights",
    "door": "gateway",
    "server.torchserve": "torchserve.process",
    "server": "torchserve",
    "modeling": "runners.hf.modeling",
    "engine.draws": "sampling.base",
    "engine.grammar": "sampling.grammar",
    "engine.intake": "engine.input_processor",
    "engine.loading": "loading.loader",
    "engine.logprobs": "sampling.logprobs",
    "engine.memory": "loading.memory",
    "engine.needs": "loading.estimate",
    "engine.params": "sampling.params",
    "engine.parts": "loading.components",
    "engine.sampler": "sampling.native_sampler",
    "engine.selection": "loading.selection",
    "engine.torch_loading": "loading.hf",
    "engine.torch_sampler": "sampling.torch_sampler",
    "runners.choice": "runners.hf.choice",
    "runners.confirm": "runners.hf.load_check",
    "runners.native": "runners.cpu",
    "runners.packed": "runners.hf.packed",
    "runners.ranks": "runners.hf.ranks",
    "runners.sequential": "runners.hf.sequential",
    "scheduling.ngram": "sampling.ngram",
}
# By the module's old path.
NAMES = {
    "checkpoints.weights": {"Weights": "DescribedWeights"},
    "modeling.parameters": {"Parameters": "HfWeights"},
    "door.supervisor": {"DoorOptions": "GatewayOptions"},
    "door.relay": {"Writer": "ClientWriter"},
    "engine.draws": {"Chooser": "Sampler", "Draw": "SampleRow", "Score": "PromptRow"},
    "engine.intake": {"Intake": "InputProcessor"},
    "engine.parts": {"Parts": "Components"},
    "engine.sampler": {"Sampler": "NativeSampler"},
    "engine.torch_loading": {"load_parts": "load_hf"},
    "modeling.stand_in": {"Held": "StackedWeight"},
    "runners.choice": {"Choice": "Candidate"},
    "runners.confirm": {"Trial": "LoadCheck"},
    "runners.native.runner": {"NativeRunner": "CpuRunner"},
    "server.kubernetes": {"Workload": "PodPlan"},
    "server.log": {"Story": "LogState"},
}


def _new_path(path: str) -> str | None:
    for old, new in MODULES.items():
        if f"{path}.".startswith(f"tsllm.{old}."):
            return f"tsllm.{new}{path.removeprefix(f'tsllm.{old}')}"
    return None


class _Importer:
    """Gives the moved module itself for an old path, with its old names added. An old package passes lookups on."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _new_path(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        moved = importlib.import_module(_new_path(module.__name__) or "")
        if not hasattr(moved, "__path__"):
            for old, new in NAMES.get(module.__name__.removeprefix("tsllm."), {}).items():
                vars(moved).setdefault(old, getattr(moved, new))
            sys.modules[module.__name__] = moved
            return

        def forward(name: str) -> Any:
            value = getattr(moved, name)
            if isinstance(value, types.ModuleType):
                return importlib.import_module(f"{module.__name__}.{name}")  # which adds the old names
            return value

        vars(module)["__getattr__"] = forward


def install() -> None:
    sys.meta_path.insert(0, _Importer())
