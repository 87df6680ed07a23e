import errno
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvfold.cache import disk
from kvfold.cache.disk import DiskStore
from kvfold.cache.folder import clear, list_namespaces, stored_bytes
from kvfold.cache.pool import PACKED
from kvfold.cache.prefix import CachedSequence
from kvfold.cache.table import PageTable
from kvfold.formats import pages as codec
from kvfold.formats.catalog import KV_FORMATS, PAGE
from kvfold.formats.fitting import covering_grid
from tests.cache.pages import FULL, SMALL_STATE, WINDOWED, assert_holds, forward, new_pool, step

GOLDEN = Path(__file__).parent / "golden"
TOKENS = [position % 7 % 4 for position in range(4 * PAGE)]


def opened(root, tokens=TOKENS, *, groups=(FULL,), kv="int8", limit=10**9, memory=None, identity="a"):
    pool, store = new_pool(groups, kv, limit=memory), DiskStore(root, {"fingerprint": identity}, "tiny", limit)
    pool.on_evict = store.rescue
    return CachedSequence(PageTable(pool), list(tokens), "", store), store


def save(root, tokens=TOKENS, **options):
    sequence, store = opened(root, tokens, **options)
    sequence.share_with(sequence, 1)
    step([sequence], [len(tokens)])
    store.close()
    return sequence


def load(root, tokens=TOKENS, **options):
    """How many pages a new pool gets from the folder. They must be the right ones."""
    sequence, store = opened(root, tokens, **options)
    sequence.restore(sequence.match(len(tokens) // PAGE))
    store.close()
    assert_holds(sequence.table, tokens[: sequence.table.length])
    sequence.table.pool.check(sequence.table.references())
    return sequence.table.length // PAGE


def file_of(root, sequence, page):
    return next(root.glob(f"*/{sequence.name(page).hex()}.page"))


@pytest.mark.parametrize("kv", ["int8", "int4", "f16"])
def test_pages_come_back_only_under_the_same_identity(tmp_path, kv):
    save(tmp_path, groups=(FULL, WINDOWED), kv=kv)
    assert load(tmp_path, groups=(FULL, WINDOWED), kv=kv) == 4
    assert load(tmp_path, groups=(FULL, WINDOWED), kv=kv, identity="b") == 0


@pytest.mark.parametrize(("groups", "files"), [((FULL,), "*/*.page"), ((FULL, SMALL_STATE), "*/*00.*")])
def test_files_of_version_1_are_read_and_written_unchanged(tmp_path, groups, files, monkeypatch):
    # The arithmetic that these pages were computed by.
    monkeypatch.setitem(KV_FORMATS, "int4", replace(KV_FORMATS["int4"], span=1))
    monkeypatch.setattr(codec, "fitted_grid", partial(covering_grid, centred=True))
    shutil.copytree(GOLDEN, tmp_path / "old")
    assert load(tmp_path / "old", TOKENS[: 2 * PAGE], groups=groups, kv="int4") == 2
    save(tmp_path / "new", TOKENS[: 2 * PAGE], groups=groups, kv="int4")
    written, golden = ({p.name: p.read_bytes() for p in root.glob(files)} for root in (tmp_path / "new", GOLDEN))
    assert written == golden


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:10],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        lambda data: data[:4] + b"\2" + data[5:],
        lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    ],
    ids=["empty", "half a header", "short", "long", "zeros", "version", "name", "one bit"],
)
def test_a_damaged_file_is_a_warning_and_is_written_again(tmp_path, damage):
    path = file_of(tmp_path, save(tmp_path), 2)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert load(tmp_path) == 2
    save(tmp_path)
    assert load(tmp_path) == 4


def test_a_full_disk_is_one_warning_and_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, TOKENS[:PAGE])
    monkeypatch.setattr(disk.os, "replace", full)
    with pytest.warns(RuntimeWarning, match="No space left") as caught:
        save(tmp_path)
    assert len(caught) == 1
    assert not list(tmp_path.glob("*/*.partial"))
    assert load(tmp_path) == 1


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot use"):
        save(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


def test_another_users_namespace_is_not_trusted(tmp_path, monkeypatch):
    save(tmp_path)
    user = os.getuid()
    monkeypatch.setattr(disk.os, "getuid", lambda: user + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert load(tmp_path) == 0


def test_everything_is_private(tmp_path):
    save(tmp_path / "pages")
    paths = list(tmp_path.rglob("*"))
    assert len(paths) == 7
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_the_limit_takes_the_ends_of_the_least_recently_used_prefixes(tmp_path):
    texts = [[first, *TOKENS[1:]] for first in range(3)]
    limit = 10 * file_of(tmp_path, save(tmp_path, texts[0]), 0).stat().st_size
    save(tmp_path, texts[1], identity="b", limit=limit)
    assert load(tmp_path, texts[0]) == 4
    save(tmp_path, texts[2], limit=limit)
    assert sum(namespace.bytes for namespace in list_namespaces(tmp_path)) <= limit
    assert [load(tmp_path, texts[0]), load(tmp_path, texts[1], identity="b"), load(tmp_path, texts[2])] == [4, 2, 4]


def small_disk(monkeypatch, root, room, total=10**12):
    """A disk that has `room` bytes for the folder, besides the 2 GB that are to stay free."""

    def usage(_):
        return SimpleNamespace(total=total, free=2 * 10**9 + room - stored_bytes(root) if total else 0)

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_a_disk_with_less_room_than_the_limit_keeps_some_and_the_newest_pages(tmp_path, monkeypatch):
    texts = [[first, *TOKENS[1:]] for first in range(3)]
    room = 6 * file_of(tmp_path, save(tmp_path, texts[0]), 0).stat().st_size
    small_disk(monkeypatch, tmp_path, room)
    for text in texts[1:]:
        save(tmp_path, text)
        assert stored_bytes(tmp_path) <= room
    assert [load(tmp_path, text) for text in texts] == [0, 2, 4]


def test_a_disk_that_is_nearly_full_gets_no_pages_until_it_has_room(tmp_path, monkeypatch):
    small_disk(monkeypatch, tmp_path, -1)
    with pytest.warns(RuntimeWarning, match="nearly full") as warned:
        save(tmp_path)
    assert (len(warned), stored_bytes(tmp_path)) == (1, 0)
    small_disk(monkeypatch, tmp_path, 10**9)
    save(tmp_path)
    assert load(tmp_path) == 4


def test_a_disk_that_gives_no_figures_is_used(tmp_path, monkeypatch):
    small_disk(monkeypatch, tmp_path, 0, total=0)
    save(tmp_path)
    assert load(tmp_path) == 4


def test_only_abandoned_partial_files_are_swept(tmp_path):
    namespace = file_of(tmp_path, save(tmp_path, TOKENS[:PAGE]), 0).parent
    for name in ("old.partial", "new.partial"):
        (namespace / name).write_bytes(b"half")
    os.utime(namespace / "old.partial", (0, 0))
    save(tmp_path)
    assert [path.name for path in namespace.glob("*.partial")] == ["new.partial"]


def test_pages_evicted_before_their_turn_are_still_written(tmp_path):
    sequence, store = opened(tmp_path, memory=40_000)
    pool, gate = sequence.table.pool, threading.Event()
    store._writer.submit(gate.wait)
    try:
        forward([sequence.table], [TOKENS])
        sequence.commit(len(TOKENS))
        sequence.table.release()
        arena = pool.arenas[0][PACKED]
        for _ in range(arena.capacity):
            arena.slots[pool.take(arena)] = 255
    finally:
        gate.set()
    store.close()
    assert load(tmp_path) == 4


@pytest.mark.parametrize("rescued", [True, False])
def test_a_slot_evicted_in_the_middle_of_its_write_is_stored_whole_or_not_at_all(tmp_path, monkeypatch, rescued):
    store, slot, crc32 = DiskStore(tmp_path, {}, "tiny", 10**9), torch.arange(250, dtype=torch.uint8), disk.zlib.crc32

    def evict(*piece):
        store.rescue(b"name")
        slot.zero_()
        return crc32(*piece)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "_PIECE", 100)
        patch.setattr(disk, "_MAX_RESCUED", 250 if rescued else 249)
        patch.setattr(disk.zlib, "crc32", evict)
        store.keep(b"name", slot, 0)
        store.close()
    assert store.read(b"name", slot) == rescued
    assert slot.tolist() == (list(range(250)) if rescued else [0] * 250)
    assert not list(tmp_path.glob("*/*.partial"))


def test_a_folder_cleared_under_a_running_engine_fills_again(tmp_path):
    save(tmp_path)
    sequence, store = opened(tmp_path)
    found = sequence.match(4)
    clear(*list_namespaces(tmp_path))
    sequence.restore(found)
    assert (found, sequence.table.length) == (4, 0)
    forward([sequence.table], [TOKENS])
    sequence.commit(len(TOKENS))
    store.close()
    assert load(tmp_path) == 4


def test_a_damaged_file_that_cannot_be_removed_is_read_once(tmp_path, monkeypatch):
    file_of(tmp_path, save(tmp_path), 1).write_bytes(b"damaged")
    attempts = []
    monkeypatch.setattr(disk.os, "unlink", attempts.append)
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert load(tmp_path) == 1
    assert len(attempts) == 1


def test_pages_are_still_written_once_the_main_thread_has_ended(tmp_path):
    sequence, store = opened(tmp_path)
    store._writer.shutdown()  # as Python does then, before it waits for the other threads
    forward([sequence.table], [TOKENS])
    sequence.commit(len(TOKENS))
    assert load(tmp_path) == 4


def test_pages_are_still_read_once_the_main_thread_has_ended(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert load(tmp_path) == 4


@pytest.mark.parametrize("damaged", [[0], [3], [1, 3], [0, 1, 2, 3]])
def test_a_prefix_ends_at_its_first_damaged_page(tmp_path, damaged):
    sequence = save(tmp_path, groups=(FULL, WINDOWED))
    for page in damaged:
        file_of(tmp_path, sequence, page).write_bytes(b"damaged")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert load(tmp_path, groups=(FULL, WINDOWED)) == damaged[0]
    assert not any(list(tmp_path.glob(f"*/{sequence.name(page).hex()}.page")) for page in damaged)
