import inspect

import pytest

from support.workers import Bench


@pytest.fixture(scope="package")
def bench(tmp_path_factory):
    with Bench(
        tmp_path_factory.mktemp("bench"), "max_request_size=9000000\ninstall_py_dep_per_model=true\n"
    ) as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An async test runs in the event loop of its bench."""
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["bench"].run(pyfuncitem.obj(**arguments))
    return True
