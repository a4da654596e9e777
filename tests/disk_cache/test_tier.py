"""The scheduler with real files and threads, on a runner whose caches hold a checksum of the tokens so far."""

import errno
import os
import random
import threading
import zlib
from array import array

import numpy as np
import pytest

from tsllm.disk_cache import block_files, quota, tier, transfers
from tsllm.disk_cache.folder import SUBFOLDER, Folder
from tsllm.disk_cache.tier import DiskTier
from tsllm.disk_cache.transfers import Transfers
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence

BLOCK, STEP, PAGE = 4, 16, 4096
KINDS = {"full": {}, "window": {"window": 9}, "state": {"states": 8}, "only window": {"window": 9, "has_full": False}}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def checksum(sequence, count):
    return zlib.crc32(sequence.cache_salt + sequence.tokens[:count].tobytes())


class Worker:
    """Every step checks all that its spans would read."""

    def __init__(self, path, blocks=200, window=0, states=0, has_full=True, limit=1 << 30, idle=None):
        most = -(-(window + STEP) // BLOCK) + 1
        specs = [CacheSpec(FULL, int(has_full))]
        specs += [SlidingWindowSpec(WINDOW, 1, window, most)] * bool(window) + [RecurrentSpec(STATE, 1)] * bool(states)
        sizes = {FULL: blocks, WINDOW: max(most, blocks // 2), STATE: states}
        manager = BlockManager(specs, sizes, BLOCK, max_idle=None if idle is None else dict.fromkeys(sizes, idle))
        self.caches = {each.name: np.zeros((sizes[each.name], BLOCK), np.uint32) for each in specs if each.block_bytes}
        self.transfers = Transfers(Folder(path), limit, {name: [c.view(np.uint8)] for name, c in self.caches.items()})
        self.scheduler = Scheduler(manager, max_sequences=4, max_tokens=STEP, max_logits=8)
        self.scheduler.tier = DiskTier(manager, self.transfers, lambda adapter: lambda: b"a model")
        self.window, self.ends = window, {}

    def add(self, tokens, reply=1, salt=b""):
        sequence = Sequence(tokens)
        sequence.cache_salt, self.ends[sequence] = salt, len(tokens) + reply
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def step(self):
        if spans := self.scheduler.schedule():
            self._compute(spans)
            self.scheduler.finish_step(spans)
        else:
            assert self.scheduler.starved() is None
        for sequence in (span.sequence for span in spans if span.num_logits):
            sequence.append(checksum(sequence, len(sequence.tokens)) % 100)
            if len(sequence.tokens) == self.ends[sequence]:
                self.remove(sequence)
        self.scheduler.block_manager.audit(self.ends, self.scheduler.tier)

    def run(self, tokens, reply=1, *, finishes_writes=True):
        sequence = self.add(tokens, reply)
        while sequence in self.ends:
            self.step()
        if finishes_writes:
            self.transfers.finish_writes()
        return sequence

    def _compute(self, spans):
        for name in self.caches.keys() - {STATE}:
            cache = self.caches[name]
            for sequence, position, tokens, *_ in spans:
                for at in range(position, position + len(tokens)):
                    cache[sequence.block_tables[name][at // BLOCK], at % BLOCK] = checksum(sequence, at + 1)
            for sequence, position, *_ in spans:
                for at in range(max(0, position + 1 - self.window) if name == WINDOW else 0, position):
                    assert cache[sequence.block_tables[name][at // BLOCK], at % BLOCK] == checksum(sequence, at + 1)
        for span in spans if STATE in self.caches else ():
            assert span.position == 0 or self.caches[STATE][span.state, 0] == checksum(span.sequence, span.position)
            for count, slot in span.stores:
                self.caches[STATE][slot] = checksum(span.sequence, span.position + count)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


def files(path):
    return sorted(
        (each for each in (path / SUBFOLDER).iterdir() if len(each.name) == 64),
        key=lambda each: each.stat().st_mtime_ns,
    )


@pytest.fixture
def gate(monkeypatch):
    """Returns a function that makes a method wait until the test opens the gate, as on a disk that hangs."""
    opened = threading.Event()

    def hold_up(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: opened.wait() and method(*arguments))
        return opened

    yield hold_up
    opened.set()


@each_kind
def test_a_new_worker_skips_what_the_old_one_would_have_skipped(kind, tmp_path):
    old = Worker(tmp_path, **kind)
    turn = [*old.run(prompt(90), reply=40).tokens, *prompt(10, 1)]
    again = Worker(tmp_path, **kind).run(turn)
    old.scheduler.tier = None
    assert again.num_cached_tokens == again.num_disk_tokens == old.run(turn).num_cached_tokens >= 100


@each_kind
def test_a_prompt_comes_back_after_its_eviction_from_a_cache_that_holds_one(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tier, "_WRITE_WAIT_SECONDS", 60)
    worker = Worker(tmp_path, blocks=24, **kind | ({"states": 2} if "states" in kind else {}))
    hits = [worker.run(prompt(90, seed), finishes_writes=False).num_disk_tokens for seed in (1, 2, 1, 2)]
    assert hits[:2] == [0, 0] and min(hits[2:]) >= 80


def test_only_the_part_that_memory_lacks_is_read_and_counted(tmp_path):
    Worker(tmp_path).run(prompt(81))
    worker = Worker(tmp_path)
    worker.run(prompt(81)[:33])
    sequence = worker.run(prompt(81))
    assert (sequence.num_cached_tokens, sequence.num_disk_tokens) == (80, 48)
    assert worker.transfers.read_bytes == 20 * files(tmp_path)[0].stat().st_size
    assert worker.transfers.written_bytes == 0


def test_requests_that_arrive_together_read_their_prefix_once(tmp_path):
    Worker(tmp_path).run(prompt(81))
    worker = Worker(tmp_path)
    sequences = [worker.add([*prompt(80), last]) for last in range(3)]
    while worker.ends:
        worker.step()
    assert [each.num_cached_tokens for each in sequences] == [80] * 3
    assert worker.transfers.read_bytes == 20 * files(tmp_path)[0].stat().st_size


def test_a_state_is_saved_where_a_prompt_parts_from_one_on_disk(tmp_path):
    hits = [Worker(tmp_path, states=8).run(prompt(40) + prompt(60, seed)).num_cached_tokens for seed in (1, 2, 3)]
    assert hits == [0, 0, 40]


def test_a_long_reply_writes_only_its_last_state(tmp_path):
    Worker(tmp_path, states=8).run(prompt(48), reply=201)
    assert len(files(tmp_path)) == 248 // BLOCK + 2


@each_kind
def test_a_step_that_broke_off_writes_nothing(kind, tmp_path):
    worker = Worker(tmp_path, **kind)
    sequence = worker.add(prompt(1), reply=100)
    while len(sequence.tokens) < 32:
        worker.step()
    worker.scheduler.schedule()  # which promises a block and a state
    worker.remove(sequence)
    worker.transfers.finish_writes()
    assert Worker(tmp_path, **kind).run([*sequence.tokens, 1]).num_cached_tokens == (0 if "states" in kind else 28)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "body": lambda path, other: flip(path, -1),
    "header": lambda path, other: flip(path, 0),
    "short": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "long": lambda path, other: path.write_bytes(path.read_bytes() + b"0"),
    "another block": lambda path, other: path.write_bytes(other.read_bytes()),
    "gone": lambda path, other: path.unlink(),
    "link": lambda path, other: path.unlink() or path.symlink_to(other),
    "pipe": lambda path, other: path.unlink() or os.mkfifo(path),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_ends_the_hit_and_is_replaced(damage, tmp_path):
    Worker(tmp_path).run(prompt(81))
    last_first = files(tmp_path)
    damage(last_first[-6], last_first[0])
    assert [Worker(tmp_path).run(prompt(81)).num_cached_tokens for _ in range(2)] == [20, 80]


@each_kind
def test_one_run_heals_a_folder_in_which_every_file_is_damaged(kind, tmp_path, caplog):
    Worker(tmp_path, **kind).run(prompt(90))
    for path in (before := files(tmp_path)):
        flip(path, -1)
    worker = Worker(tmp_path, **kind)
    assert worker.run(prompt(90)).num_cached_tokens == 0 and worker.transfers.num_errors
    assert "damaged" in caplog.text and not any(path.name in caplog.text for path in before)
    assert Worker(tmp_path, **kind).run(prompt(90)).num_cached_tokens >= 80


def test_the_least_recently_used_prompt_is_evicted_from_its_end(tmp_path):
    worker = Worker(tmp_path, limit=(5 + 25) * PAGE)
    for seed in (1, 2, 1, 3):  # ten blocks each
        worker.run(prompt(41, seed))
    kept = len(files(tmp_path))
    hits = [Worker(tmp_path).run(prompt(41, seed)).num_cached_tokens for seed in (1, 2, 3)]
    assert 20 < kept < 30 and hits == [40, (kept - 20) * BLOCK, 40]


def test_a_prompt_that_is_larger_than_the_limit_keeps_its_start(tmp_path):
    Worker(tmp_path, limit=15 * PAGE).run(prompt(101))
    kept = len(files(tmp_path))
    assert 8 < kept < 15 and Worker(tmp_path).run(prompt(101)).num_cached_tokens == kept * BLOCK


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_still_gives_hits_and_is_tried_again(code, tmp_path, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    Worker(tmp_path).run(prompt(41))
    worker = Worker(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(quota, "_write", refuse)
        patch.setattr(os, "utime", refuse)
        assert worker.run(prompt(81)).num_cached_tokens == 40
    assert caplog.text.count(os.strerror(code)) == 1 and worker.transfers.num_errors
    worker.run(prompt(81))
    assert len(files(tmp_path)) == 20


def test_others_are_served_while_a_read_hangs_and_its_blocks_are_safe_to_reuse(tmp_path, gate):
    Worker(tmp_path).run(prompt(81))
    worker, opened = Worker(tmp_path, blocks=30), gate(block_files.BlockBuffer, "read")
    slow = worker.add(prompt(81))
    while not worker.scheduler.tier.is_reading:
        worker.step()
    worker.run(prompt(9, 1), reply=5)
    assert slow.num_cached_tokens is None
    worker.remove(slow)
    other = worker.add(prompt(100, 2), reply=10)
    while len(other.tokens) == 100:
        worker.step()
    opened.set()
    worker.transfers._readers.shutdown()
    while worker.ends:
        worker.step()
    assert worker.transfers.read_bytes == 0


@pytest.mark.parametrize("where", [(block_files.BlockBuffer, "read"), (transfers, "status_of")], ids=["read", "lookup"])
def test_a_request_does_without_a_disk_that_does_not_answer(where, tmp_path, gate, monkeypatch):
    Worker(tmp_path).run(prompt(81))
    monkeypatch.setattr(transfers, "_STALL_SECONDS", 0.02)
    gate(*where)
    assert Worker(tmp_path).run(prompt(81)).num_cached_tokens == 0


def test_a_block_that_is_reused_before_its_write_is_left_out(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(tier, "_WRITE_WAIT_SECONDS", 0.01)
    worker, opened = Worker(tmp_path, blocks=21), gate(block_files.BlockBuffer, "copy_from")
    for seed in (1, 2):
        worker.run(prompt(81, seed), finishes_writes=False)
    opened.set()
    worker.transfers.finish_writes()
    assert [Worker(tmp_path).run(prompt(81, seed)).num_cached_tokens for seed in (1, 2)] == [0, 80]


@each_kind
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.large) for seed in range(1, 40))])
def test_two_cramped_workers_on_one_small_folder_never_read_a_wrong_block(kind, seed, tmp_path):
    rng, limit = random.Random(seed), 150 * PAGE
    kind = kind | ({"states": rng.choice([2, 3, 8])} if "states" in kind else {})
    workers = [Worker(tmp_path, rng.choice([30, 50]), limit=limit, idle=idle, **kind) for idle in (None, 0)]
    history, sequences = [array("i", prompt(60, number)) for number in range(3)], []
    for _ in range(600):
        worker, choice = rng.choice(workers), rng.random()
        if choice < 0.12 and len(worker.ends) < 7:
            tokens = rng.choice(history[-8:])[: rng.choice([20, 80, 80])] + array(
                "i", prompt(rng.randint(1, 12), choice)
            )
            sequences.append(worker.add(tokens, rng.randint(1, 25), rng.choice([b"", b"", b"bob"])))
            sequences[-1].priority = rng.choice([0, 0, 1])
            history.append(sequences[-1].tokens)
        elif choice < 0.14 and worker.ends:
            worker.remove(rng.choice(list(worker.ends)))
        elif choice < 0.15:
            worker.transfers.finish_writes()
        worker.step()
    for worker in workers:
        while worker.ends:
            worker.step()
        worker.transfers.finish_writes()
        assert worker.transfers.num_errors == 0
    assert len(files(tmp_path)) * PAGE <= limit
    Worker(tmp_path, **kind).run(tokens := prompt(90, "last"))
    assert all(worker.run(tokens).num_disk_tokens >= 80 for worker in workers)
