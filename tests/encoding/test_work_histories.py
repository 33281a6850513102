"""Generated histories of a folder of distinct pictures. Whatever happens, each picture keeps its own work."""

import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from support import label_on_the_page, put, work_of
from test_histories import Crash, LoaderInProcess, crashing_at

import embedstore

PICK = st.integers(0, 30)
CRASH = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 9, 12, 99, 99, 99])  # the write at which a command is killed
LABELS = st.sampled_from(["a", "b", "007", None])
PRICES = st.sampled_from([1, 2, 19.5, None])
COLUMNS = ("label", "price")


class Folder(RuleBasedStateMachine):
    """`work` is what the user has said of each picture, and `changes` what `undo` should take back."""

    def __init__(self, root, model):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=root))
        self.photos, self.store, self.model = self.root / "photos", self.root / "store", model
        self.clock = itertools.count(1)
        self.files = {}  # path -> picture
        self.away = []  # the pictures that no file shows now
        self.work = {}  # (picture, column) -> value
        self.changes = []
        self.is_encoded = False

    def teardown(self):
        shutil.rmtree(self.root)

    def write(self, path, picture):
        os.utime(put(self.photos / path, picture), (0, next(self.clock)))
        self.files[path] = picture
        self.is_encoded = False

    def take_away(self, path):
        (self.photos / path).unlink()
        self.is_encoded = False
        return self.files.pop(path)

    def path(self, pick):
        return sorted(self.files)[pick % len(self.files)]

    def new_path(self):
        return f"{'ab'[next(self.clock) % 2]}/{next(self.clock)}.jpg"

    @initialize()
    def start(self):
        for picture in range(6):
            self.write(self.new_path(), picture)
        self.encode(False, 99)
        self.change("label", {path: f"picture {picture}" for path, picture in self.files.items()}, 99)

    @rule(one=PICK, other=PICK)
    def swap(self, one, other):
        one, other = self.path(one), self.path(other)
        first, second = self.files[one], self.files[other]
        self.write(one, second)
        self.write(other, first)

    @rule()
    def renumber(self):
        paths = sorted(self.files)
        pictures = [self.take_away(path) for path in paths]
        for path, picture in zip([*paths[1:], self.new_path()], pictures, strict=True):
            self.write(path, picture)

    @rule(pick=PICK, crash=CRASH)
    def copy_encode_and_delete(self, pick, crash):
        self.encode(True, 99)
        path = self.path(pick)
        self.write(self.new_path(), self.files[path])
        self.run(False, crash)
        self.take_away(path)
        self.encode(True, crash)

    @precondition(lambda self: len(self.files) > 2)
    @rule(pick=PICK, is_broken=st.booleans())
    def lose(self, pick, is_broken):
        path = self.path(pick)
        self.away.append((path, self.take_away(path)))
        if is_broken:
            put(self.photos / path, "version https://git-lfs.github.com/spec/v1")

    @precondition(lambda self: self.away)
    @rule(has_old_name=st.booleans())
    def come_back(self, has_old_name):
        path, picture = self.away.pop(0)
        self.write(path if has_old_name else self.new_path(), picture)

    @rule(prune=st.booleans(), crash=CRASH)
    def encode(self, prune, crash):
        self.run(prune, crash)
        self.is_encoded = True
        self.check()

    @rule(pick=PICK, crash=CRASH)
    def remove(self, pick, crash):
        self.encode_if_needed()
        with suppress(Crash), crashing_at(crash):
            embedstore.remove(self.store, where=f"path = '{self.path(pick)}'")
        self.is_encoded = False

    @rule(picks=st.dictionaries(PICK, LABELS, min_size=1, max_size=4), crash=CRASH)
    def label(self, picks, crash):
        self.change("label", {self.path(pick): label for pick, label in picks.items()}, crash)

    @rule(picks=st.dictionaries(PICK, PRICES, min_size=1, max_size=4), crash=CRASH)
    def attach(self, picks, crash):
        self.change("price", {self.path(pick): price for pick, price in picks.items()}, crash)

    @rule(pick=PICK, label=st.sampled_from(["a", "c"]))
    def review(self, pick, label):
        self.encode_if_needed()
        known, path = self.numbers(), self.path(pick)
        label_on_the_page(self.store, {f"{self.photos}/{path}": label})
        self.note(known, {(self.files[path], "label"): label})

    @precondition(lambda self: self.changes)
    @rule(crash=CRASH)
    def undo(self, crash):
        known = self.numbers()
        number, before = self.changes[-1]
        with suppress(Crash), crashing_at(crash):
            embedstore.undo(self.store, number)
        if self.numbers() != known:
            self.changes.pop()
            self.work |= before
        if self.is_encoded:
            assert self.seen() == self.expected()

    def change(self, column, values, crash):
        self.encode_if_needed()
        known = self.numbers()
        cells = "".join(f"{path},{'' if value is None else value}\n" for path, value in values.items())
        table = put(self.root / "table.csv", f"path,{column}\n{cells}")
        with suppress(Crash), crashing_at(crash):
            (embedstore.label if column == "label" else embedstore.attach)(self.store, table, clear_empty=True)
        new = {(self.files[path], column): value for path, value in values.items()}
        if crash < 99 and self.numbers() == known:  # it was killed before it had committed
            new = {}
        self.note(known, new)

    def note(self, known, new):
        for number in self.numbers() - known:
            self.changes.append((number, {key: self.work.get(key) for key in new}))
        self.work |= new
        assert self.seen() == self.expected()

    def numbers(self):
        return set(embedstore.history(self.store)["change"].to_pylist())

    def encode_if_needed(self):
        if not self.is_encoded:
            self.encode(True, 99)

    def run(self, prune, crash):
        options = {"out": self.store, "model": self.model, "prune": prune, "precision": "float32"}
        try:
            with crashing_at(crash):
                embedstore.encode_images(self.photos, **options)
        except Crash:
            embedstore.encode_images(self.photos, **options)

    def expected(self):
        return {path: tuple(self.work.get((picture, x)) for x in COLUMNS) for path, picture in self.files.items()}

    def seen(self):
        rows = embedstore.sql("SELECT * EXCLUDE (embedding) FROM embeddings", store=self.store).to_pylist()
        return {row["path"]: tuple(map(row.get, COLUMNS)) for row in rows if row["path"] in self.files}

    def check(self):
        assert {
            path: work for path, work in work_of(self.store, *COLUMNS).items() if path in self.files
        } == self.expected()


def test_no_value_is_lost_or_ends_on_another_picture(tiny_model, tmp_path, monkeypatch):
    """For a longer search, set EMBEDSTORE_TEST_HISTORIES to a number."""
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 3)
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Child", LoaderInProcess)
    count = int(os.environ.get("EMBEDSTORE_TEST_HISTORIES", 0))
    limits = settings(
        max_examples=count or 15,
        stateful_step_count=16,
        deadline=None,
        derandomize=not count,
        database=None,
        phases=["generate"],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Folder(tmp_path, tiny_model), settings=limits)
