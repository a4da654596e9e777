"""Plants a fault in a Triton kernel, by changing its source."""

import importlib.util
import inspect
import sys
import zlib

from triton.runtime.jit import KernelInterface


def plant(monkeypatch, folder, module, right, wrong):
    """Until the test ends, the module's kernels and their helpers have `wrong` where their source has `right`."""
    source = inspect.getsource(module)
    assert source.count(right) == 1, f"{module.__name__} has {right!r} {source.count(right)} times"
    path = folder / f"faulty_{zlib.crc32((right + wrong).encode())}.py"
    path.write_text(source.replace(right, wrong))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, faulty := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(faulty)
    kernels = {name: each for name, each in vars(module).items() if isinstance(each, KernelInterface)}
    for user in [each for name, each in sys.modules.items() if name.startswith("tsllm.runners.")]:
        for name, kernel in kernels.items():
            if vars(user).get(name) is kernel:
                monkeypatch.setattr(user, name, getattr(faulty, name))
