"""Several models on stock TorchServe, under one memory limit and with default settings."""

import os
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil

from support.models import random_ids, save_tiny
from support.torchserve import wait_for
from tsllm.archive.builder import Build, Recipe
from tsllm.loading import ledger
from tsllm.utils.sizes import MIB

LIMIT = 520 * MIB
# Making a cgroup takes privileges. This one's use is what its workers have really touched since they began to load.
HANDLER = """
import contextlib, os, pathlib
from tsllm.platform import memory
from tsllm.handlers import TextHandler

members = pathlib.Path({members!r})

def memory_by_limit():
    if not (own := members / str(os.getpid())).is_symlink():
        own.symlink_to(str(memory.resident_bytes()))
    used = 0
    for member in members.iterdir():
        with contextlib.suppress(OSError):
            pages = pathlib.Path(f"/proc/{{member.name}}/statm").read_text().split()
            used += max(0, (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") - int(os.readlink(member)))
    return {{{cgroup!r}: {limit} - used}}

memory.memory_by_limit = memory_by_limit

class Limited(TextHandler):
    pass
"""


def test_workers_keep_within_one_limit_as_they_load_fill_die_and_leave(server, tmp_path):
    def register(name):
        options = {"url": "wide", "model_name": name, "initial_workers": 1}
        assert server.http.post(f"{server.management}/models", params=options).status_code == 200, server.log

    def fill(name, count=24):
        body = {"prompt": [random_ids(128, seed) for seed in range(count)], "max_tokens": 2, "temperature": 0}
        response = server.http.post(f"{server.base_url(name)}/completions", json=body)
        assert response.status_code == 200, response.text
        return [choice["text"] for choice in response.json()["choices"]]

    def used():
        alive = [member for member in members.iterdir() if psutil.pid_exists(int(member.name))]
        sizes = [(psutil.Process(int(member.name)).memory_info(), int(str(member.readlink()))) for member in alive]
        return sum(size.rss - size.shared - before for size, before in sizes)

    def num_claims():
        listed = ledger._NAME.findall(ledger._SOCKETS.read_bytes())
        return len({owner for owner, _, _, limits in listed if limits.decode() == cgroup})

    cgroup, names = secrets.token_hex(4), ["wide1", "wide2", "wide3"]
    (members := tmp_path / "members").mkdir()
    (tmp_path / "limited.py").write_text(HANDLER.format(members=str(members), cgroup=cgroup, limit=LIMIT))
    shape = {"num_key_value_heads": 6, "head_dim": 512, "max_position_embeddings": 256}  # 48 KiB of cache a token
    save_tiny(tmp_path / "wide", tokenizer=True, tie_word_embeddings=True, **shape)
    handler = str(tmp_path / "limited.py")
    Build(Recipe(str(tmp_path / "wide"), "wide", store=server.store, zipped=False, handler=handler)).write()
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(register, names[:2]))
            register(names[2])
            plans = re.findall(r"W-\d+-wide.*Memory plan.* growing to (\d+) MiB.* of (\d+) tokens fit", server.log)
            assert {length for _, length in plans} == {"256"}
            first, *others = pool.map(fill, names)
        assert others == [first, first]
        assert used() <= LIMIT
        assert used() + ledger._claimed()[cgroup] > LIMIT * 3 // 4  # so the limit was what held them back

        server.http.delete(f"{server.management}/models/wide1")
        wait_for(lambda: num_claims() == 2)
        os.kill(server.worker_pid("wide2"), signal.SIGKILL)
        wait_for(lambda: len(list(members.iterdir())) == 4 and num_claims() == 2)
        register("wide1")
        assert fill("wide1") == first
        assert used() <= LIMIT
    finally:
        for name in names:
            server.http.delete(f"{server.management}/models/{name}")
