"""The LoRA adapters that requests may name."""

from collections.abc import Iterable, Mapping

from tsllm.errors import RequestError, shown


class AdapterNumber(int):
    """The number by which a runner knows an adapter.

    A later adapter may get the same number. This object stays with the adapter that it was made for, so the engine can
    tell that a request's adapter was unloaded after the request was validated.
    """

    name: str
    is_loaded: bool


class AdapterTable:
    """The loaded adapters by name. The engine's thread changes it, and any thread may read it."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        """These names get the numbers from 1 on."""
        self.loaded: Mapping[str, AdapterNumber] = {}  # replaced whole, so that readers need no lock
        self.has_had_any = False
        for number, name in enumerate(names, 1):
            self.add(name, number)

    def find(self, name: str) -> AdapterNumber:
        loaded = self.loaded
        if not isinstance(name, str) or name not in loaded:
            has = f"Its adapters are {', '.join(loaded)}." if loaded else "It has none."
            raise _not_found(f"This model has no adapter {shown(name)}. {has}")
        return loaded[name]

    def add(self, name: str, number: int) -> None:
        added = AdapterNumber(number)
        added.name, added.is_loaded = name, True
        self.has_had_any, self.loaded = True, {**self.loaded, name: added}

    def remove(self, name: str) -> AdapterNumber:
        removed = self.find(name)
        removed.is_loaded = False
        self.loaded = {other: number for other, number in self.loaded.items() if other != name}
        return removed


def unloaded_error(adapter: AdapterNumber) -> RequestError:
    return _not_found(f"The adapter {shown(adapter.name)} was unloaded before this request started.")


def _not_found(message: str) -> RequestError:
    return RequestError(message, "model", status=404, code="model_not_found")
