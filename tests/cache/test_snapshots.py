"""How much of a prompt is computed again, and what that costs in snapshots, in memory and after a restart."""

import math
import random
from dataclasses import replace

import pytest

from kvfold.cache.disk import DiskStore
from kvfold.cache.folder import list_namespaces, trim
from kvfold.cache.names import Names, file_name
from kvfold.cache.pool import SNAPSHOT
from kvfold.cache.prefix import CachedSequence
from kvfold.cache.resume import snapshot_points
from kvfold.cache.table import PageTable
from kvfold.formats.catalog import PAGE, kv_format
from tests.cache.pages import FULL, SMALL_STATE, STATE, WINDOWED, assert_holds, new_pool, step

HYBRID = (STATE, FULL, SMALL_STATE)


def text(count, seed=0):
    return random.Random(seed).choices(range(3), k=count)


def leaving(tokens, shared, more=20):
    return tokens[:shared] + [3] * more


class Server:
    """Answers one prompt at a time. With a folder, it is restarted before each."""

    def __init__(self, folder=None, groups=HYBRID, **options):
        self.folder, self.pool = folder, new_pool(groups, **options)

    def ask(self, prompt, reply=(), *, stop=math.inf):
        """How many of the prompt's tokens were reused."""
        store = None
        if self.folder:
            self.pool, store = new_pool(self.pool.groups), DiskStore(self.folder, {}, "tiny", 10**9)
        sequence = CachedSequence(PageTable(self.pool), list(prompt), "", store)
        sequence.restore(sequence.match((len(prompt) - 1) // PAGE))
        reused = sequence.table.length
        while sequence.table.length < min(stop, len(prompt)):
            step([sequence], [256 if sequence.table.fits(256) else PAGE])
        for start in range(0, len(reply), 32):
            sequence.tokens += reply[start : start + 32]
            step([sequence], [32])
        assert_holds(sequence.table, sequence.tokens[: sequence.table.length])
        sequence.release()
        if store:
            store.close()
        self.pool.check([])
        return reused

    def snapshots_along(self, tokens):
        names = [Names(tokens, "").snapshot(point, 0) for point in range(len(tokens) // PAGE + 1)]
        if self.folder:
            return len({*map(file_name, names)} & {path.name for path in self.folder.glob("*/*")})
        return sum(self.pool.find(name) is not None for name in names)

    @property
    def snapshots(self):
        return list_namespaces(self.folder)[0].snapshots // 2 if self.folder else self.pool.arenas[0][SNAPSHOT].used


@pytest.fixture(params=["memory", "disk"])
def server(request, tmp_path):
    return Server(tmp_path if request.param == "disk" else None)


def test_snapshot_points_are_few_have_no_wide_gap_and_never_return():
    for end in range(1, 300):
        points = snapshot_points(end)
        assert len(points) <= math.log2(end) + 1
        assert snapshot_points(end + 1) <= points | {end + 1}
        for shared in range(end + 1):
            assert shared - max(point for point in (0, *points) if point <= shared) <= 2 * (end - shared)


def test_a_prompt_that_leaves_d_tokens_before_the_end_recomputes_at_most_3d_and_128(server):
    tokens = text(2900)
    server.ask(tokens[:1700], tokens[1700:])
    for d in (0, 1, 21, 85, 150, 400, 900, 1300, 2500):
        shared = len(tokens) - d
        assert shared - server.ask(leaving(tokens, shared)) <= 3 * d + 128


@pytest.mark.parametrize("kept", ["the reply", "none of the reply", "not the prompt's last tokens"])
def test_each_turn_of_a_chat_recomputes_at_most_128_and_leaves_few_snapshots(server, kept):
    history = []
    for turn in range(24):
        prompt, reply = history + text(150, turn), text(200 if turn % 8 == 0 else 9, -turn - 1)
        assert len(history) - 1 - server.ask(prompt, reply) <= 128
        history = [*{"the reply": prompt + reply, "none of the reply": prompt}.get(kept, prompt[:-40]), 3]
    # What was dropped is a sequence of its own, which could yet be continued.
    count = server.snapshots if kept == "the reply" else server.snapshots_along(history)
    assert count <= 2 * math.log2(len(history) / PAGE) + 2


def test_only_the_snapshots_that_last_are_taken_in_a_prompt_or_written_in_a_reply(tmp_path, monkeypatch):
    written, write = [], DiskStore._write
    monkeypatch.setattr(DiskStore, "_write", lambda *call: written.append(call[1]) or write(*call))
    server = Server(tmp_path)
    server.ask(text(45 * PAGE))
    assert len(server.pool.arenas[0][SNAPSHOT].references) == server.snapshots == 6
    server.ask(text(100, 1), text(2000, 2))
    assert sum(name.endswith(b".snapshot") for name in written) == 2 * server.snapshots == 2 * (6 + 7)


@pytest.mark.parametrize("system", [11 * PAGE + 9, 8 * PAGE + 9], ids=["between points", "on a point"])
def test_a_shared_system_prompt_keeps_its_snapshot_however_long_the_chats_grow(server, system):
    first, second, third = (text(system) + [3] * chat + text(2000, chat) for chat in (1, 2, 3))
    server.ask(first[: system + 500])
    server.ask(second[: system + 100])
    server.ask(first)
    server.ask(second)
    assert server.ask(third) == system - 9


def test_dropped_replies_push_out_neither_the_system_prompt_nor_an_earlier_chat(tmp_path):
    server, system = Server(tmp_path, groups=(replace(STATE, state=50_000), FULL)), text(11 * PAGE)
    server.ask(system + text(300, 1))
    server.ask(chat := system + text(300, 2))
    for turn in range(6):
        server.ask(chat := chat + text(200, turn), [3] * 1000)
    trim(tmp_path, list_namespaces(tmp_path)[0].bytes * 2 // 3)
    assert server.ask(system + text(300, 1)) == 15 * PAGE
    server.ask(chat)
    trim(tmp_path, 10 * 400_000)
    assert server.ask([*system, 3]) == len(system)


def test_a_prompt_that_was_stopped_goes_on_from_there(server):
    server.ask(text(4200), stop=768)
    assert server.ask(text(4200)) == 768


@pytest.mark.parametrize(("spare", "kept", "reused"), [(0, 290, 0), (1, 290, 960), (2, 290, 960), (2, 0, 640)])
def test_the_room_that_is_left_goes_to_the_ends_of_the_reply_and_the_prompt(spare, kept, reused):
    format, prompt = kv_format("f16"), text(700)
    needed = sum(group.peak_bytes(format, 1000) for group in HYBRID)
    server = Server(kv="f16", limit=needed + spare * sum(group.peak_bytes(format, 1) for group in (STATE, SMALL_STATE)))
    server.ask(prompt, text(290, 1))
    assert server.snapshots == spare
    assert server.ask(prompt + text(kept, 1)) == reused


def test_chats_that_take_turns_keep_their_ends_when_their_snapshots_do_not_fit():
    large = replace(STATE, state=50_000)
    server = Server(groups=(large, FULL), limit=15 * large.peak_bytes(kv_format("int8"), 1))
    chats = [text(2000, chat) for chat in range(3)]
    for turn in range(4):
        for chat in chats:
            assert server.ask(chat + text(90), text(40)) >= (len(chat) - PAGE if turn else 0)
            chat += text(90) + text(40)


def test_a_damaged_snapshot_costs_a_warning_and_the_way_from_the_one_before(tmp_path):
    server, prompt = Server(tmp_path), text(7 * PAGE + 1)
    server.ask(prompt)
    newest = min(tmp_path.glob("*/*.snapshot"), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-1] + b"x")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert server.ask(prompt) == 6 * PAGE
    assert server.ask(prompt) == 7 * PAGE


def test_a_model_with_no_pages_at_all_is_reused_too():
    server = Server(groups=(STATE,))
    assert [server.ask(text(300)) for _ in range(2)] == [0, 256]


@pytest.mark.parametrize("groups", [(FULL, WINDOWED), (WINDOWED, STATE, FULL)])
def test_windows_keep_the_same_points_in_a_cache_that_is_full(groups):
    tokens = text(2000)
    for shared, most in ((1200, 128), (1190, 128), (1700, 3 * 300 + 128), (900, 3 * 300 + 128)):
        server = Server(groups=groups, limit=450_000)
        for other in range(60):
            server.ask(text(65, other + 1))
        server.ask(tokens[:1200], tokens[1200:])
        assert shared - server.ask(leaving(tokens, shared)) <= most
