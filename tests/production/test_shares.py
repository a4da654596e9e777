from tsllm.archive.reader import Archive
from tsllm.platform.devices import Gpu
from tsllm.torchserve import shares as dividing


def test_replicas_divide_the_cores_and_the_memory(archive, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setattr(dividing, "find_gpu", lambda device: None)
    monkeypatch.setattr(dividing, "numa_nodes", dict)
    monkeypatch.setattr(dividing, "unreserved_memory", lambda: 10**10)
    (shares,) = dividing.divide([Archive(archive)], 3)
    assert [share["num_threads"] for share in shares] == [3, 3, 2]
    assert 5e9 < sum(share["kv_cache_memory_bytes"] for share in shares) < 8e9


def test_replicas_take_a_card_each_and_then_share_them(archive, monkeypatch):
    monkeypatch.setattr(dividing, "find_gpu", lambda device: Gpu(0, "GPU", 1, 1, True, count=2))
    (shares,) = dividing.divide([Archive(archive)], 3)
    assert [tuple(share.values()) for share in shares] == [("cuda:0", 0.45), ("cuda:1", 0.9), ("cuda:0", 0.45)]


def test_replicas_take_a_numa_node_each_and_then_share_them(archive, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "14")
    monkeypatch.setattr(dividing, "find_gpu", lambda device: None)
    monkeypatch.setattr(dividing, "numa_nodes", lambda: {0: set(range(9000, 9007)), 2: set(range(9007, 9014))})

    def places(replicas):
        return [
            (each.get("numa_node"), each.get("num_threads"))
            for each in dividing.divide([Archive(archive)], replicas)[0]
        ]

    assert places(1) == [(None, None)]
    assert places(2) == [(0, 7), (2, 7)]
    assert places(3) == [(0, 4), (2, 7), (0, 3)]
