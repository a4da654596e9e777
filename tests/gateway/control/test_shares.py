"""Memory, GPUs and cores, by need; and the settings that each model gets."""

import asyncio

import pytest

from support.fake_archives import GB, fake_archive, fake_ordinary_archive
from support.fake_worker import FakeMachine, ask, running, status_of
from support.virtual_clock import on_virtual_clock
from tsllm.errors import TsllmError
from tsllm.platform.devices import Gpu


def with_gpus(count):
    return FakeMachine(all_gpus=tuple(Gpu(index, "GPU", 80 * GB, 80 * GB, True, count) for index in range(count)))


def shares_of(backend, key):
    return [worker.share.get(key) for worker in backend.alive]


def llm(folder, name, size):
    return fake_archive(folder, name, weights=size * GB, token_bytes=size * 8000)


@pytest.mark.parametrize("gpus", [0, 1])
@on_virtual_clock
async def test_a_lone_worker_gets_no_share(tmp_path, gpus):
    async with running(fake_archive(tmp_path, "llm"), machine=with_gpus(gpus)) as (registry, backend):
        await ask(registry, "llm", seconds=1)
        assert (backend.alive[0].share, backend.alive[0].threads) == ({}, None)


@on_virtual_clock
async def test_caches_on_a_cpu_are_in_proportion_to_need(tmp_path):
    archives = llm(tmp_path, "a", 1), llm(tmp_path, "b", 4), fake_archive(tmp_path, "c", kv_cache_memory_bytes="1GB")
    async with running(*archives, machine=FakeMachine(20 * GB)) as (_, backend):
        small, large, own = shares_of(backend, "kv_cache_memory_bytes")
        assert (large, own) == (pytest.approx(4 * small), None)
        assert 7 * GB < small + large < 20 * GB - 8.8 * GB


@on_virtual_clock
async def test_replicas_take_a_gpu_each_and_then_share_them(tmp_path):
    async with running(fake_archive(tmp_path, "llm"), replicas=3, machine=with_gpus(2)) as (_, backend):
        shares = [tuple(worker.share.values()) for worker in backend.alive]
        assert shares == [("cuda:0", 0.45), ("cuda:1", 0.9), ("cuda:0", 0.45)]


@pytest.mark.parametrize(("settings", "total"), [({}, 0.9), ({"gpu_memory_utilization": 0.8}, 0.8)])
@on_virtual_clock
async def test_a_gpu_is_divided_by_need(tmp_path, settings, total):
    archives = llm(tmp_path, "small", 1), llm(tmp_path, "large", 45)  # which half of the GPU would not hold
    async with running(*archives, machine=with_gpus(1), settings=settings) as (_, backend):
        small, large = shares_of(backend, "gpu_memory_utilization")
        assert small < 0.08 and total - 0.003 < small + large <= total


@on_virtual_clock
async def test_ranks_and_ordinary_archives_get_the_emptiest_gpus(tmp_path):
    archives = [llm(tmp_path, "a", 9), fake_archive(tmp_path, "b", tensor_parallel_size=2)]
    archives += [fake_ordinary_archive(tmp_path, "c"), fake_ordinary_archive(tmp_path, "d", deviceType="cpu")]
    async with running(*archives, machine=with_gpus(4)) as (_, backend):
        places = [worker.share.get("device") or worker.share.get("deviceIds") for worker in backend.alive]
        assert places == ["cuda:0", [1, 2], "cuda:3", None]


@on_virtual_clock
async def test_the_first_model_leaves_room_for_later_ones(tmp_path):
    async with running(llm(tmp_path, "a", 16), machine=with_gpus(1), is_managed=True) as (registry, backend):
        await registry.register(llm(tmp_path, "b", 16))
        assert await status_of(registry.register(llm(tmp_path, "c", 16))) == 507
        assert sum(shares_of(backend, "gpu_memory_utilization")) <= 0.9
        await registry.unregister("a")
        await registry.register(llm(tmp_path, "c", 16))


@on_virtual_clock
async def test_loads_at_once_do_not_count_on_the_same_memory(tmp_path):
    async with running(machine=FakeMachine(6 * GB), is_managed=True) as (registry, backend):
        calls = [registry.register(fake_archive(tmp_path, name)) for name in "abcde"]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert sorted(getattr(result, "status", 200) for result in results) == [200, 200, 200, 507, 507]
        assert len(backend.workers) == 3


@on_virtual_clock
async def test_models_that_fit_only_one_at_a_time_or_with_less_context(tmp_path):
    archives = [fake_archive(tmp_path, name, token_bytes=100_000) for name in "ab"]
    with pytest.raises(TsllmError, match=r"^b: A worker needs 1.9 GiB .* beside the other models"):
        async with running(*archives, machine=FakeMachine(3 * GB)):
            pass
    async with running(*archives, machine=FakeMachine(35 * GB // 10)) as (_, backend):
        assert "The context will be shorter" in backend.log
        assert 0.2 * GB < sum(shares_of(backend, "kv_cache_memory_bytes")) < 0.3 * GB


@on_virtual_clock
async def test_a_replacement_asks_for_no_cache_that_has_gone(tmp_path):
    async with running(fake_archive(tmp_path, "llm"), replicas=2, machine=(machine := FakeMachine(20 * GB))) as (
        _,
        backend,
    ):
        machine.memory = 4 * GB
        backend.alive[0].die()
        await asyncio.sleep(2)
        assert backend.alive[-1].share["kv_cache_memory_bytes"] < GB < backend.alive[0].share["kv_cache_memory_bytes"]


@on_virtual_clock
async def test_an_idle_worker_leaves_its_cores_to_the_others(tmp_path):
    archives = fake_archive(tmp_path, "a"), fake_archive(tmp_path, "b"), fake_archive(tmp_path, "c", num_threads=1)
    async with running(*archives) as (registry, backend):
        asking = asyncio.gather(
            *(ask(registry, name, seconds=each) for name, each in zip("abc", (6, 4, 2), strict=True))
        )
        seen = []
        for seconds, count in [(1, 3), (2, 2), (2, 1)]:
            await asyncio.sleep(seconds)
            seen.append([worker.threads for worker in backend.alive[:count]])
        await asking
        assert (shares_of(backend, "num_threads"), seen) == ([8, 8, 1], [[3, 4, 1], [4, 4], [8]])


@pytest.mark.parametrize(
    ("replicas", "nodes", "threads"), [(1, [None], [None]), (2, [0, 2], [7, 7]), (3, [0, 2, 0], [3, 7, 4])]
)
@on_virtual_clock
async def test_replicas_take_a_numa_node_each_and_then_share_them(tmp_path, replicas, nodes, threads):
    machine = FakeMachine(num_cores=14, nodes={0: 7, 2: 7})
    async with running(fake_archive(tmp_path, "llm"), replicas=replicas, machine=machine) as (registry, backend):
        asking = asyncio.gather(*(ask(registry, "llm", seconds=2) for _ in range(replicas)))
        await asyncio.sleep(1)
        assert (shares_of(backend, "numa_node"), [worker.threads for worker in backend.alive]) == (nodes, threads)
        await asking


@on_virtual_clock
async def test_settings_for_one_model_win(tmp_path, monkeypatch):
    monkeypatch.setenv("TSLLM_C__MAX_MODEL_LEN", "77")
    settings = {
        "max_num_seqs": "2",
        "handler.x": "1",
        "a.v1.max_num_seqs": "3",
        "a.v1.handler.y": "2",
        "r.batchSize": "5",
    }
    settings["models"] = {"a.v1": {"max_num_seqs": 9, "max_model_len": 99}, "b": {"handler": {"x": 4}}}
    archives = [*(fake_archive(tmp_path, name) for name in ("a.v1", "b", "c")), fake_ordinary_archive(tmp_path, "r")]
    async with running(*archives, settings=settings) as (_, backend):
        assert [worker.slots for worker in backend.alive] == [3, 2, 2, 5]
        served = [worker.archive.settings for worker in backend.alive[:3]]
        assert [each["handler"] for each in served] == [{"x": 1, "y": 2}, {"x": 4}, {"x": 1}]
        assert [each.get("max_model_len") for each in served] == [99, None, 77]


@on_virtual_clock
async def test_a_later_archive_need_not_be_quantized_like_the_first(tmp_path):
    async with running(fake_archive(tmp_path, "a", quantization="int8"), settings={"quantization": "int8"}) as (
        registry,
        _,
    ):
        assert (await registry.register(fake_archive(tmp_path, "b"))).is_healthy


@pytest.mark.parametrize(
    ("settings", "variable", "message"),
    [
        ({"max_model_len": 5000}, None, "^a: max_model_len is 5000, but this model has only 4096"),
        ({"b.max_model_len": 5000}, None, "^b: max_model_len is 5000"),
        ({"quantization": "int8"}, None, "^b: quantization changes the weights"),
        ({"b.max_num_seq": 1}, None, "^b: .*Did you mean max_num_seqs"),
        ({"c.max_num_seqs": 1}, None, "settings for c, and no model has that name. The models are a, b"),
        ({"models": ["a"]}, None, "models must have a section of settings for each name"),
        ({}, "MAX_NUM_SEQS", "^b: .*must be a whole"),
        ({}, "MAX_NUM_SEQ", "^b: .*Did you mean max_num_seqs"),
        ({}, "max_num_seqs", "^b: .*capitals"),
    ],
)
@on_virtual_clock
async def test_an_error_in_the_settings_says_whose_it_is(tmp_path, monkeypatch, settings, variable, message):
    if variable:
        monkeypatch.setenv(f"TSLLM_B__{variable}", "many")
    archives = fake_archive(tmp_path, "a", quantization="int8"), fake_archive(tmp_path, "b")
    with pytest.raises(TsllmError, match=message):
        async with running(*archives, settings=settings):
            pass
