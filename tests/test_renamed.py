"""The import paths of earlier releases."""

import importlib

import pytest

from tsllm import renamed


@pytest.mark.parametrize("old", renamed.MODULES)
def test_an_old_module_leads_to_the_new_one(old):
    before, now = (importlib.import_module(f"tsllm.{path}") for path in (old, renamed.MODULES[old]))
    names = [name for name, value in vars(now).items() if getattr(value, "__module__", None) == now.__name__]
    assert before.__name__ == f"tsllm.{old}"
    assert [getattr(before, name) for name in names] == [getattr(now, name) for name in names]


@pytest.mark.parametrize("old", renamed.NAMES)
def test_an_old_name_leads_to_the_new_one(old):
    module = importlib.import_module(f"tsllm.{old}")
    assert {name: getattr(module, name).__name__ for name in renamed.NAMES[old]} == renamed.NAMES[old]


def test_an_assignment_reaches_the_new_module(monkeypatch):
    monkeypatch.setattr(importlib.import_module("tsllm.engine.memory"), "GPU_OTHER_BYTES", 1)
    assert importlib.import_module("tsllm.loading.memory").GPU_OTHER_BYTES == 1
