"""The file that TorchServe imports. It lies at the top of every archive, beside the archive's tsllm.

`tsllm serve` puts it in each worker's folder too, beside the installed tsllm and a tsllm_worker.json.
"""

import importlib
import importlib.machinery
import json
import sys
import types
from pathlib import Path
from typing import Any

_HERE = Path(__file__).absolute().parent


def _find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
    if name.partition(".")[0] != "tsllm":
        return None
    spec = importlib.machinery.PathFinder.find_spec(name, path or [str(_HERE)])
    if spec is None:
        raise ModuleNotFoundError(f"This archive's tsllm has no module {name}", name=name)
    return spec


def _use_the_tsllm_here() -> None:
    """An installed tsllm may be another version, and an editable install is found before sys.path is searched."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "tsllm"]:
        del sys.modules[name]
    sys.meta_path.insert(0, types.SimpleNamespace(find_spec=_find_spec))


def _handler_class() -> Any:
    try:
        base = importlib.import_module("tsllm.handlers.base").LLMHandler
        module = importlib.import_module(json.loads((_HERE / "tsllm.json").read_bytes())["handler"])
    except ImportError as error:
        # TorchServe would take an ImportError to mean one of its built-in handlers, and report that instead.
        raise RuntimeError(
            f"The handler cannot be imported: {error}. The packages in the archive's requirements.txt, and any that "
            "your handler imports, must be installed beside TorchServe."
        ) from error
    classes = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, base)]
    classes = [value for value in classes if value.__module__ == module.__name__ and not value.__subclasses__()]
    if len(classes) != 1:
        raise RuntimeError(
            f"The handler file must define one subclass of a handler in tsllm.handlers, not {len(classes)}."
        )
    return classes[0]


_use_the_tsllm_here()
# TorchServe takes a function named `handle`, or else the only class that this file defines.
if (_HERE / "tsllm_worker.json").exists():
    handle = importlib.import_module("tsllm.handlers.gateway_entry").GatewayEntry(_HERE, _handler_class).handle
else:

    class Handler(_handler_class()):  # type: ignore[misc]
        pass
