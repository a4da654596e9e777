"""The import paths of earlier releases."""

import importlib
import pkgutil

import pytest

from tsllm import renamed


@pytest.mark.parametrize("old", renamed.MODULES)
def test_an_old_module_leads_to_the_new_one(old):
    before, now = (importlib.import_module(f"tsllm.{path}") for path in (old, renamed.MODULES[old]))
    if hasattr(now, "__path__"):
        inner = next(pkgutil.iter_modules(now.__path__)).name
        before, now = (importlib.import_module(f"{package.__name__}.{inner}") for package in (before, now))
    assert before is now


@pytest.mark.parametrize("old", renamed.NAMES)
def test_an_old_name_leads_to_the_new_one(old):
    module = importlib.import_module(f"tsllm.{old}")
    assert {name: getattr(module, name).__name__ for name in renamed.NAMES[old]} == renamed.NAMES[old]


def test_an_assignment_reaches_the_new_module(monkeypatch):
    monkeypatch.setattr(importlib.import_module("tsllm.engine.memory"), "GPU_OTHER_BYTES", 1)
    assert importlib.import_module("tsllm.loading.memory").GPU_OTHER_BYTES == 1
