"""What the review page shows and changes. The vectors that it needs are read once, and then kept in memory."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.inbox import Correction
from embedstore.formats.store.labels import NONE_OF_THESE, Origin
from embedstore.formats.store.reader import Store
from embedstore.labelling.saving import Saver
from embedstore.methods.learner import Learner, Refined, remembered
from embedstore.methods.nearest import Ranker
from embedstore.methods.sample import sample_all, sample_labelled
from embedstore.methods.suggestions import POOL, note_suggested, suggest_rows, suggested
from embedstore.vectors import from_column, with_columns

SCREENFUL, MOST_LABELS = 24, 3000
SKIP = ""  # in place of a label: leave the image as it is, and do not show it again


@dataclass(frozen=True)
class Card:
    id: str  # the content hash
    path: str
    label: str | None
    choices: list[str]  # the likeliest classes, best first


class Session:
    def __init__(self, store: Store, index: Index, out: Location) -> None:
        self.classes = {key: name.partition("|")[0] for key, name in index.class_names.items()}
        self.status = ""
        self._store, self._out, self._lock = store, out, threading.Lock()
        self._pool = sample_all(store, POOL)
        self._learner = Learner(index, from_column(self._pool["embedding"]))
        self._earlier = pa.concat_tables(
            [sample_labelled(store, None, MOST_LABELS, index.class_names), remembered(store, index)]
        )
        self._shown: dict[str, pa.Table] = {}  # by id: its row, as it was when first shown
        self._given: dict[str, str] = {}
        self._latest: tuple[dict[str, str], Refined] | None = None
        self._saver = Saver(store)

    @property
    def labelled(self) -> int:
        return sum(map(bool, self._given.values()))

    def uri_of(self, id: str) -> str | None:
        return str(self._shown[id]["uri"][0]) if id in self._shown else None

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        """By id. None takes back what was given."""
        for key, label in labels.items():
            if key not in self._shown or label not in (None, SKIP, NONE_OF_THESE, *self.classes):
                raise EmbedstoreError(f"{label!r} is not a class, or {key!r} is not an image on the page.")
        with self._lock:
            changed = {key: label for key, label in labels.items() if label or self._given.get(key)}
            if changed:
                self._saver.save([self._correction(key, label) for key, label in changed.items()])
            self._given = {key: label for key, label in {**self._given, **labels}.items() if label is not None}

    def suggested(self) -> list[Card]:
        with self._lock:
            refined, labelled = self._refined(), self._labelled()
            done = pa.array([*self._given, *labelled["content_hash"].to_pylist()], pa.string())
            rows = self._pool.filter(pc.field("label").is_null() & ~pc.field("content_hash").isin(done))
            picked = rows.take(suggest_rows(refined.index, rows, labelled, SCREENFUL))
            note_suggested(self._store, picked["content_hash"].to_pylist())
            return self._cards(picked, refined.index)

    def suspects(self) -> list[Card]:
        with self._lock:
            refined = self._refined()
            rows = self._learner.suspects(self._store.now(), refined, SCREENFUL, but=list(self._given))
            cards = self._cards(rows.drop_columns("prediction"), refined.index)
            for card, likelier in zip(cards, rows["prediction"].to_pylist(), strict=True):
                card.choices[:] = list(dict.fromkeys([likelier, *card.choices]))
            return cards

    def close(self) -> None:
        with self._lock:
            self._saver.close()
            self._refined()

    def _correction(self, key: str, label: str | None) -> Correction:
        (row,) = self._shown[key].select(["uri", "label", "origin"]).to_pylist()
        return Correction(row["uri"], key, label) if label else Correction(row["uri"], key, row["label"], row["origin"])

    def _labelled(self) -> pa.Table:
        """The latest word on each content comes first."""
        given = {key: label for key, label in self._given.items() if label}
        rows = pa.concat_tables([self._earlier[:0], *map(self._shown.__getitem__, given)]).combine_chunks()
        rows = with_columns(
            rows, label=pa.array(given.values(), pa.string()), origin=np.full(len(given), Origin.CORRECTION, np.int8)
        )
        return pa.concat_tables([rows, self._earlier])

    def _refined(self) -> Refined:
        if not self._latest or self._latest[0] != self._given:
            refined = self._learner.refined(self._labelled())
            if self.labelled or self._latest:
                write_index(refined.index, self._out)
            self._latest, self.status = (self._given, refined), _status(refined, suggested(self._store))
        return self._latest[1]

    def _cards(self, rows: pa.Table, index: Index) -> list[Card]:
        for n, key in enumerate(rows["content_hash"].to_pylist()):
            self._shown.setdefault(key, rows.slice(n, 1))
        ranked = np.array(index.class_ids, object)[Ranker(index, 9)(from_column(rows["embedding"])).classes].tolist()
        return list(map(Card, *rows.select(["content_hash", "path", "label"]).to_pydict().values(), ranked))


def _status(refined: Refined, suggestions: set[str]) -> str:
    if refined.before is None or refined.after is None:
        return "Confirm or correct a screenful to start."
    count, picked = len(refined.index.examples), len(suggestions & refined.index.examples.keys())
    caveat = f" {picked:,} were suggested, not drawn at random, so the collection's figure will differ." * bool(picked)
    return (
        f"Accuracy on {count:,} labelled images, cross-validated: "
        f"{refined.before:.0%} from the class names, {refined.after:.0%} now.{caveat}"
    )
