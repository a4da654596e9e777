"""Which models, versions and adapters exist, and which of them a request means."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tsllm.errors import RequestError, shown
from tsllm.gateway.control.version import ModelVersion

_MOST_NAMES_SHOWN = 20


@dataclass(eq=False)
class Model:
    name: str
    default: ModelVersion
    arrival: int  # the same for models that came together
    versions: dict[str, ModelVersion] = field(default_factory=dict)
    last_default: str | None = None


class Catalog:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}
        self.coming_adapters: set[str] = set()  # names that are taken while they load
        self.arrivals = itertools.count()
        self._unnamed: dict[tuple[str, ...], Model | None] = {}  # by a route's tasks

    @property
    def versions(self) -> list[ModelVersion]:
        return [version for model in self.models.values() for version in model.versions.values()]

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        defaults = {name: card for model in self.models.values() for name, card in model.default.cards.items()}
        others = [(name, version) for name, version in self.adapters.items() if version.serves(name)]
        return defaults | {name: version.cards[name] for name, version in others if name not in defaults}

    @functools.cached_property
    def adapters(self) -> dict[str, ModelVersion]:
        """Versions of one model may each bring an adapter of the same name. The default version's is served."""
        ordered = sorted(self.versions, key=lambda version: version is self.models[version.name].default)
        return {name: version for version in ordered for name in version.adapters}

    def changed(self) -> None:
        self.__dict__.pop("adapters", None)
        self._unnamed.clear()

    def get(self, name: str, version: str | None = None) -> ModelVersion:
        if name not in self.models:
            raise self._not_found(name)
        return _version_of(self.models[name], version)

    def find(self, name: object, version: str | None = None, task: str | tuple[str, ...] | None = None) -> ModelVersion:
        """The version with this name, or with such an adapter. A request need not name the only model for its task."""
        if name in (None, ""):
            return _version_of(self._for_tasks((task,) if isinstance(task, str) else task or ()), version)
        if not isinstance(name, str):
            raise self._not_found(name)
        if model := self.models.get(name):
            return _version_of(model, version)
        if found := self.adapters.get(name):
            found = found if version is None else _version_of(self.models[found.name], version)
            if found.serves(name):
                return found
        raise self._not_found(name)

    def check_names(self, new: ModelVersion, replaced: ModelVersion | None = None) -> None:
        model = self.models.get(new.name)
        if model and model.versions.get(new.version) not in (None, replaced):
            raise RequestError(f"Model version {new.version} is already registered for model {new.name}", status=409)
        taken = [new.name] if new.name in (*self.adapters, *self.coming_adapters, *new.adapters) else []
        taken += [name for name in new.adapters if name in self.models or name in self.coming_adapters]
        taken += [name for name in new.adapters if name in self.adapters and self.adapters[name].name != new.name]
        if taken:
            raise name_taken(taken[0], 409)

    def add(self, new: ModelVersion, arrival: int | None = None) -> None:
        """The first version of a model is its default."""
        self.check_names(new)
        if new.name not in self.models:
            self.models[new.name] = Model(new.name, new, next(self.arrivals) if arrival is None else arrival)
        self.models[new.name].versions[new.version] = new
        self.changed()

    def replace(self, old: ModelVersion, new: ModelVersion) -> None:
        self.check_names(new, old)
        model = self.models[old.name]
        del model.versions[old.version]
        model.versions[new.version] = old.successor = new
        model.default = new if model.default is old else model.default
        self.changed()

    def remove(self, version: ModelVersion) -> None:
        """If it was the default, the default before it takes its place, or else the oldest version that can serve."""
        model = self.models[version.name]
        del model.versions[version.version]
        if not model.versions:
            del self.models[version.name]
        elif model.default is version:
            model.default = max(
                model.versions.values(), key=lambda each: (each.is_ready, each.version == model.last_default)
            )
        self.changed()

    def set_default(self, version: ModelVersion) -> None:
        if (model := self.models[version.name]).default is not version:
            model.last_default, model.default = model.default.version, version
        self.changed()

    def _for_tasks(self, tasks: tuple[str, ...]) -> Model:
        """A model that such requests have been reaching keeps them when later ones are registered.

        Among models that arrived together, the one whose task comes first wins.
        """
        if not self.models:
            raise RequestError("This server has no models.", "model", status=404, code="model_not_found")
        if tasks not in self._unnamed:

            def order(model: Model) -> tuple[bool, int, int]:
                task = model.default.card.get("task", "generate")
                return task not in tasks, model.arrival, tasks.index(task) if task in tasks else 0

            first = min(map(order, self.models.values()))
            suited = [model for model in self.models.values() if order(model) == first]
            self._unnamed[tasks] = suited[0] if len(suited) == 1 else None
        if not (model := self._unnamed[tasks]):
            raise RequestError(f"The request must name its model: {_listed(self.models)}.", "model")
        return model

    def _not_found(self, name: object) -> RequestError:
        adapters = (name for name, version in self.adapters.items() if version.serves(name))
        message = f"There is no model {shown(name)}. This server has {_listed(itertools.chain(self.models, adapters))}."
        return RequestError(message, "model", status=404, code="model_not_found")


def name_taken(name: str, status: int) -> RequestError:
    return RequestError(f"Each model and adapter needs a name of its own, and two are named {name}.", status=status)


def _version_of(model: Model, version: str | None) -> ModelVersion:
    if version is None:
        return model.default
    if version not in model.versions:
        raise RequestError(f"{model.name} has version {_listed(model.versions)}, not {shown(version)}.", status=404)
    return model.versions[version]


def _listed(names: Iterable[str]) -> str:
    first = list(itertools.islice(names, _MOST_NAMES_SHOWN + 1))
    return ", ".join(first[:_MOST_NAMES_SHOWN]) + " and more" * (len(first) > _MOST_NAMES_SHOWN) or "none"
