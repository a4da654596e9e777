"""What was registered is there after a restart."""

import asyncio
import os

import pytest

from support.fake_archives import GB, fake_adapter, fake_archive, fake_ordinary_archive
from support.fake_worker import FakeMachine, ask, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.errors import SettingsError
from tsllm.gateway.control.state import FILE_NAME


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


def managed(store, *archives, **options):
    return running(*archives, store=store, is_managed=True, **options)


def summary(registry):
    return {
        (each.name, each.version): (each.workers, each.url, sorted(each.adapters), registry.find(each.name) is each)
        for each in registry.versions
    }


@pytest.mark.parametrize("on_demand", [False, True])
@on_virtual_clock
async def test_everything_comes_back_also_in_a_store_that_has_moved(store, tmp_path, on_demand):
    given = fake_archive(tmp_path, "llm"), fake_archive(tmp_path, "kept", loras=["own"])
    listed = fake_archive(store, "listed")
    async with managed(store, *given, on_demand=on_demand) as (registry, _):
        for version in ("2.0", "3.0"):
            await registry.register(fake_archive(store, "llm", version, file=f"{version}.mar"), url=f"u{version}")
        await registry.register(fake_ordinary_archive(store, "resnet"), 2, name="eyes", given={"batchSize": 4})
        await registry.set_default("llm", "3.0")
        await registry.unregister("llm", "1.0")
        await registry.scale("llm", "2.0", 0)
        await registry.scale("kept", None, 3)
        await registry.register(listed)
        await registry.unregister("listed")
        for name in ("x", "y"):
            await registry.load_adapter(name, fake_adapter(store / name), "llm")
        await registry.unload_adapter("y")
        await registry.unload_adapter("own")
        await asyncio.sleep(5)
        before = summary(registry)
    async with managed(store.rename(tmp_path / "moved"), *given, on_demand=on_demand) as (registry, backend):
        assert summary(registry) == before and len(before) == 4 + on_demand
        assert (await ask(registry, "x"))["version"] == "3.0"
        assert [worker.slots for worker in backend.workers_of("eyes")] == [4, 4]
        assert "llm 1.0 is not served, since it was unregistered" in backend.log
    async with managed(tmp_path / "moved", fake_archive(tmp_path, "llm", max_num_seqs=2)) as (registry, _):
        assert sorted(registry.models["llm"].versions) == ["1.0", "2.0", "3.0"]  # a new build is served again
    async with running(store=tmp_path / "moved") as (registry, _):
        assert not registry.models


@on_virtual_clock
async def test_an_archive_that_has_gone_harms_no_other_and_may_come_back(store):
    async with managed(store) as (registry, _):
        for name in "abc":
            await registry.register(fake_archive(store, name))
        await registry.load_adapter("x", fake_adapter(store / "x"), "c")
    for name in ("a.mar", "b.mar", "x"):
        (store / name).rename(store / f".{name}")
    async with managed(store) as (registry, backend):
        assert (list(registry.cards), registry.ready) == (["c"], True)
        assert "a 1.0 is not restored" in backend.log and "the adapter x of c is not restored" in backend.log
        await registry.unregister("b")
        assert await status_of(registry.unregister("b")) == 404
    for name in ("a.mar", "b.mar", "x"):
        (store / f".{name}").rename(store / name)
    async with managed(store) as (registry, _):
        assert list(registry.cards) == ["a", "c", "x"]


@on_virtual_clock
async def test_what_no_longer_loads_or_fits_does_not_stop_the_start(store):
    async with managed(store, given := fake_archive(store, "a")) as (registry, backend):
        await registry.scale("a", None, 9)
        await registry.register(fake_archive(store, "b"))
        await registry.load_adapter("x", fake_adapter(store / "x"), "a")
    backend.behave("a", adapter_error="It is for another model.")
    backend.behave("b", load_error="No file.")
    async with managed(store, given, backend=backend, machine=FakeMachine(5 * GB)) as (registry, _):
        assert (list(registry.cards), len(backend.alive), registry.ready) == (["a"], 1, True)


@on_virtual_clock
async def test_a_load_that_fails_is_not_saved(store):
    async with managed(store) as (registry, backend):
        for version in ("1.0", "2.0"):
            await registry.register(fake_archive(store, "a", version, file=f"{version}.mar"))
        await registry.set_default("a", "2.0")
        backend.behave("a", "3.0", load_error="No file.")
        await registry.register(fake_archive(store, "a", "3.0"), wait=False)
        await registry.set_default("a", "3.0")
        await asyncio.sleep(5)
        before = summary(registry)
    async with managed(store) as (registry, _):
        assert (summary(registry), registry.find("a").version) == (before, "2.0")


@on_virtual_clock
async def test_two_servers_on_one_store_lose_no_change(store):
    async with managed(store) as (first, _), managed(store) as (second, _):
        await first.register(fake_archive(store, "a"))
        await second.register(fake_archive(store, "b"))
        await first.scale("a", None, 2)
    async with managed(store) as (registry, _):
        assert [(version.name, version.workers) for version in registry.versions] == [("a", 2), ("b", 1)]


@on_virtual_clock
async def test_a_read_only_store(store, tmp_path, monkeypatch):
    archives = [fake_archive(store, name) for name in "abc"]
    async with managed(store) as (registry, _):
        await registry.register(archives[0])
    saved = (store / FILE_NAME).read_bytes()
    os.utime(store / FILE_NAME, (1, 1))
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # a mode would not stop root
    async with managed(store) as (registry, _):
        await registry.register(archives[1])
    async with managed(store) as (registry, backend):
        assert (list(registry.models), (store / FILE_NAME).read_bytes()) == (["a", "b"], saved)
        monkeypatch.setenv("XDG_STATE_HOME", str(store / "a.mar"))
        await registry.register(archives[2])
        assert "this change will be lost at a restart" in backend.log and await ask(registry, "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "has format 2.*Upgrade"),
        ('{"format": 1, "models": {"a": {"versions": {"1.0": {"workers": -1}}}}}', "is damaged"),
        ('{"format": 1, "mod', "is damaged"),
        ("[]", "is damaged"),
    ],
)
@on_virtual_clock
async def test_a_file_that_cannot_be_used_is_refused_and_kept(store, text, message):
    (store / FILE_NAME).write_text(text)
    with pytest.raises(SettingsError, match=message):
        async with managed(store):
            pass
    assert (store / FILE_NAME).read_text() == text
