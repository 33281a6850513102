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

NO_CRASH = 99  # more writes than any command makes
PICK = st.integers(0, 30)
# The write at which a command is killed.
CRASH = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 9, 12, NO_CRASH, NO_CRASH, NO_CRASH])
LABELS = st.sampled_from(["a", "b", "007", None])
PRICES = st.sampled_from([1, 2, 19.5, None])
COLUMNS = ("label", "price")


class Folder(RuleBasedStateMachine):
    """A folder and its store, beside what the user has said of each picture."""

    def __init__(self, root, model):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=root))
        self.photos = self.root / "photos"
        self.store = self.root / "store"
        self.model = model
        self.clock = itertools.count(1)
        self.files = {}  # path -> picture
        self.away = []  # the pictures that no file shows now
        self.work = {}  # (picture, column) -> value
        self.changes = []  # (number, the work as it was before), for `undo`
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
        self.encode(False, NO_CRASH)
        self.change("label", {path: f"picture {picture}" for path, picture in self.files.items()}, NO_CRASH)

    @rule(one=PICK, other=PICK)
    def swap(self, one, other):
        first_path = self.path(one)
        second_path = self.path(other)
        first_picture = self.files[first_path]
        second_picture = self.files[second_path]
        self.write(first_path, second_picture)
        self.write(second_path, first_picture)

    @rule()
    def renumber(self):
        paths = sorted(self.files)
        pictures = [self.take_away(path) for path in paths]
        for path, picture in zip([*paths[1:], self.new_path()], pictures, strict=True):
            self.write(path, picture)

    @rule(pick=PICK, crash=CRASH)
    def copy_encode_and_delete(self, pick, crash):
        self.encode(True, NO_CRASH)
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
            put(self.photos / path, "half copied")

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
        known = self.change_numbers()
        path = self.path(pick)
        label_on_the_page(self.store, {f"{self.photos}/{path}": label})
        self.note(known, {(self.files[path], "label"): label})

    @precondition(lambda self: self.changes)
    @rule(crash=CRASH)
    def undo(self, crash):
        known = self.change_numbers()
        number, before = self.changes[-1]
        with suppress(Crash), crashing_at(crash):
            embedstore.undo(self.store, number)
        if self.change_numbers() != known:
            self.changes.pop()
            self.work |= before
        if self.is_encoded:
            assert self.seen() == self.expected()

    def change(self, column, values, crash):
        self.encode_if_needed()
        known = self.change_numbers()
        cells = "".join(f"{path},{'' if value is None else value}\n" for path, value in values.items())
        table = put(self.root / "table.csv", f"path,{column}\n{cells}")
        command = embedstore.label if column == "label" else embedstore.attach
        with suppress(Crash), crashing_at(crash):
            command(self.store, table, clear_empty=True)
        new = {(self.files[path], column): value for path, value in values.items()}
        if crash < NO_CRASH and self.change_numbers() == known:  # it was killed before it had committed
            new = {}
        self.note(known, new)

    def note(self, known, new):
        """Records the `new` work, under whichever change the history has beyond the `known` ones."""
        for number in self.change_numbers() - known:
            self.changes.append((number, {key: self.work.get(key) for key in new}))
        self.work |= new
        assert self.seen() == self.expected()

    def change_numbers(self):
        return set(embedstore.history(self.store)["change"].to_pylist())

    def encode_if_needed(self):
        if not self.is_encoded:
            self.encode(True, NO_CRASH)

    def run(self, prune, crash):
        options = {"out": self.store, "model": self.model, "prune": prune, "precision": "float32"}
        try:
            with crashing_at(crash):
                embedstore.encode_images(self.photos, **options)
        except Crash:
            embedstore.encode_images(self.photos, **options)

    def expected(self):
        work_by_path = {}
        for path, picture in self.files.items():
            work_by_path[path] = tuple(self.work.get((picture, column)) for column in COLUMNS)
        return work_by_path

    def seen(self):
        rows = embedstore.sql("SELECT * EXCLUDE (embedding) FROM embeddings", store=self.store).to_pylist()
        return {row["path"]: tuple(map(row.get, COLUMNS)) for row in rows if row["path"] in self.files}

    def check(self):
        stored = {path: work for path, work in work_of(self.store, *COLUMNS).items() if path in self.files}
        assert stored == self.expected()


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
