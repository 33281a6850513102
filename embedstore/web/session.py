"""What the review page shows and changes. The vectors that it needs are read once, and then kept in memory."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import COLUMNS, sample, sample_all, sample_labelled
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.labels import Origin
from embedstore.formats.store.suggested import note_suggested, suggested
from embedstore.learning.learner import Learner, Refined, remembered
from embedstore.learning.suggestions import POOL, suggest_rows
from embedstore.storage.locations import Location
from embedstore.vectors import from_column, with_columns
from embedstore.web.labels import Labels

SCREENFUL, MOST_LABELS = 24, 3000


@dataclass(frozen=True)
class Card:
    uri: str
    path: str
    label: str | None
    choices: list[str]  # the likeliest classes, best first


class Session:
    def __init__(self, labels: Labels, index: Index, out: Location) -> None:
        self.status = ""
        self._labels, self._store, self._out, self._lock = labels, labels.collection.store, out, threading.RLock()
        self._pool = sample_all(self._store, POOL)
        self._learner = Learner(index, from_column(self._pool["embedding"]))
        stored = sample_labelled(self._store, None, MOST_LABELS, index.class_names)
        self._earlier = pa.concat_tables([stored, remembered(self._store, index)]).replace_schema_metadata()
        self._passed: set[str] = set()  # contents that were skipped, or labelled by another program
        self._latest: tuple[object, Refined] | None = None

    def skip(self, uris: Sequence[str]) -> None:
        self._passed |= set(self._labels.collection.find("uri", uris)["content_hash"].to_pylist())

    def suggested(self) -> list[Card]:
        with self._lock:
            refined, labelled = self.refined(), self._labelled()
            done = pa.array([*self._passed, *labelled["content_hash"].to_pylist()], pa.string())
            is_open = pc.field("label").is_null() & ~pc.field("content_hash").isin(done)
            if len(rows := self._pool.filter(is_open)) < POOL // 2:  # the store may have more, or new ones
                rows = self._pool = sample(self._store.now(), POOL, lambda part: part.filter(is_open))
            picked = rows.take(suggest_rows(refined.index, rows, labelled, SCREENFUL))
            note_suggested(self._store, picked["content_hash"].to_pylist())
            cards = self._cards(picked, refined.index)
            if labelled_since := [card.uri for card in cards if card.label]:
                self.skip(labelled_since)
            return [card for card in cards if not card.label] or (self.suggested() if cards else [])

    def suspects(self) -> list[Card]:
        with self._lock:
            refined = self.refined()
            rows = self._learner.suspects(self._store.now(), refined, SCREENFUL, but=list(self._passed))
            return self._cards(rows, refined.index)

    def refined(self) -> Refined:
        """On the labels so far. It is saved once there are any."""
        with self._lock:
            if not self._latest or self._latest[0] is not self._labels.given:
                given, refined = self._labels.given, self._learner.refined(self._labelled())
                picked = frozenset((suggested(self._store) | refined.index.suggested) & refined.index.examples.keys())
                if given or self._latest:
                    write_index(replace(refined.index, suggested=picked), self._out)
                self._latest, self.status = (given, refined), _status(refined, len(picked))
            return self._latest[1]

    def _labelled(self) -> pa.Table:
        """The latest word on each content comes first."""
        given = self._labels.given.values()
        rows = pa.concat_tables([self._earlier[:0], *(row.select([*COLUMNS, "embedding"]) for _, row in given)])
        labels = self._labels.collection.classes.column(pa.chunked_array([[label for label, _ in given]], pa.string()))
        rows = with_columns(rows.combine_chunks(), label=labels, origin=np.full(len(given), Origin.CORRECTION, np.int8))
        return pa.concat_tables([rows, self._earlier])

    def _cards(self, rows: pa.Table, index: Index) -> list[Card]:
        """With the labels that are stored now. A `prediction` among the columns is the first choice."""
        stored = self._labels.collection.find("uri", rows["uri"].to_pylist())
        labels = dict(zip(stored["uri"].to_pylist(), stored["label"].to_pylist(), strict=True))
        ranked = np.array(index.class_ids, object)[Ranker(index, 9)(from_column(rows["embedding"])).classes].tolist()
        return [
            Card(
                row["uri"], row["path"], labels[row["uri"]], list(dict.fromkeys([row.get("prediction", ids[0]), *ids]))
            )
            for row, ids in zip(rows.drop_columns("embedding").to_pylist(), ranked, strict=True)
            if row["uri"] in labels
        ]


def _status(refined: Refined, picked: int) -> str:
    if refined.before is None or refined.after is None:
        return "Confirm or correct a screenful to start."
    count = len(refined.index.examples)
    caveat = f" {picked:,} were suggested, not drawn at random, so the collection's figure will differ." * bool(picked)
    return (
        f"Accuracy on {count:,} labelled images, cross-validated: "
        f"{refined.before:.0%} from the class names, {refined.after:.0%} now.{caveat}"
    )
