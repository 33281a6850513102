"""Chooses the images that the review page shows, and refines the index of classes on the labels that come back."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import COLUMNS, VECTOR_COLUMNS, sample, sample_all, sample_labelled
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.labels import Origin
from embedstore.formats.store.suggested import note_suggested, suggested
from embedstore.learning.learner import Learner, Refined, remembered
from embedstore.learning.suggestions import POOL, suggest_rows
from embedstore.storage.locations import Location
from embedstore.vectors import from_column, with_columns
from embedstore.web.labels import Labels

CARDS_PER_SCREEN = 24
CHOICES_PER_CARD = 9  # One for each of the keys 1 to 9.
MAX_STORED_LABELS = 3000  # The size of the sample that is drawn from the labels already in the store.


@dataclass(frozen=True)
class Card:
    """One image on the review page."""

    uri: str
    path: str
    label: str | None
    choices: list[str]  # the likeliest classes, best first
    given: str | None  # `label`, if this server has saved it. An undo goes back to that, and no further.


class ReviewSession:
    """The state of a review. The vectors that it needs are read once, and then kept in memory."""

    def __init__(self, labels: Labels, index: Index, out: Location) -> None:
        self.status = ""
        self._labels = labels
        self._collection = labels.collection
        self._store = labels.collection.store
        self._out = out
        self._lock = threading.RLock()
        self._pool = sample_all(self._store, POOL)  # the rows that suggestions are picked from
        self._learner = Learner(index, self._pool)
        self._index = index
        self._read_earlier_examples()
        self._skipped: set[str] = set()  # content hashes that were skipped, or labelled by another program
        self._skipped_suspects: set[str] = set()  # those that had a label when they were skipped
        self._layers: dict[str, bytes | None] = {}  # by content hash, of the images that were shown or labelled
        self._refined: Refined | None = None
        self._refined_for: object = None  # the `Labels.saved` that it was made from

    def skip(self, uris: Sequence[str]) -> None:
        """Keeps these images and their copies off later screens. One that gets a label later can still be doubted."""
        rows = self._collection.find("uri", uris)
        self._skipped |= set(rows["content_hash"].to_pylist())
        self._skipped_suspects |= set(rows.filter(rows["label"].is_valid())["content_hash"].to_pylist())

    def suggested(self) -> list[Card]:
        """Returns a screen of the unlabelled images that are most worth labelling."""
        with self._lock:
            while cards := self._pick_suggestions():
                # The pool is older than the store, so another program may have labelled some of its rows.
                if labelled_uris := [card.uri for card in cards if card.label]:
                    labelled_since = self._collection.find("uri", labelled_uris)
                    self._skipped |= set(labelled_since["content_hash"].to_pylist())
                if unlabelled := [card for card in cards if not card.label]:
                    return unlabelled
            return []

    def suspects(self) -> list[Card]:
        """Returns a screen of the images whose labels are most likely to be wrong."""
        with self._lock:
            refined = self.refine()
            skipped = list(self._skipped_suspects)
            rows = self._learner.suspects(self._store.now(), refined, CARDS_PER_SCREEN, but=skipped)
            return self._make_cards(rows, refined.index)

    def refine(self) -> Refined:
        """Returns the index of classes refined on the labels so far, and saves it once there are any."""
        with self._lock:
            saved = self._labels.saved
            if self._refined is not None and self._refined_for is saved:
                return self._refined

            refined = self._learner.refined(self._examples())
            ever_suggested = suggested(self._store) | refined.index.suggested
            suggested_examples = frozenset(ever_suggested & refined.index.examples.keys())
            if saved or self._refined is not None:  # An undo of the only label must be written too.
                write_index(replace(refined.index, suggested=suggested_examples), self._out)
            self.status = _describe_accuracy(refined, len(suggested_examples))
            self._refined = refined
            self._refined_for = saved
            return refined

    def _pick_suggestions(self) -> list[Card]:
        """Picks a screen from the pool, and draws a new pool first if half of it is used up."""
        refined = self.refine()
        examples = self._examples()
        done = pa.array([*self._skipped, *examples["content_hash"].to_pylist()], pa.string())
        is_open = pc.field("label").is_null() & ~pc.field("content_hash").isin(done)
        rows = self._pool.filter(is_open)
        if len(rows) < POOL // 2:  # The store may have more rows, or new ones.
            self._pool = sample(self._store.now(), POOL, lambda part: part.filter(is_open))
            rows = self._pool
        picked = rows.take(suggest_rows(refined.index, rows, examples, CARDS_PER_SCREEN))
        note_suggested(self._store, picked["content_hash"].to_pylist())
        return self._make_cards(picked, refined.index)

    def _read_earlier_examples(self) -> None:
        """Samples the labels in the store, and adds those that the index remembers."""
        self._examples_revision = self._labels.revision
        store = self._store.now()
        stored = sample_labelled(store, None, MAX_STORED_LABELS, self._index.class_names)
        self._earlier_examples = pa.concat_tables([stored, remembered(store, self._index)]).replace_schema_metadata()

    def _examples(self) -> pa.Table:
        """Returns the labelled rows to learn from. This server's labels come first, so they win over earlier ones."""
        if self._examples_revision != self._labels.revision:  # The browsing page has changed labels.
            self._read_earlier_examples()
        saved = self._labels.saved.values()
        tables = [row.select([*COLUMNS, "embedding"]) for _, row in saved]
        no_rows = self._earlier_examples[:0].drop_columns(LAYERS.column)
        rows = self._with_layers(pa.concat_tables([no_rows, *tables]).combine_chunks())
        labels = [label for label, _ in saved]
        class_ids = self._collection.classes.column(pa.chunked_array([labels], pa.string()))
        origins = np.full(len(saved), Origin.CORRECTION, np.int8)
        rows = with_columns(rows, label=class_ids, origin=origins)
        return pa.concat_tables([rows, self._earlier_examples])

    def _with_layers(self, rows: pa.Table) -> pa.Table:
        """Adds the layer vectors. The store is searched only for those of images that no card has shown."""
        content_hashes = rows["content_hash"].to_pylist()
        if unknown := [content_hash for content_hash in content_hashes if content_hash not in self._layers]:
            self._layers |= dict.fromkeys(unknown)
            store = self._store.now()
            if store.has_layers:
                is_unknown = pc.field("content_hash").isin(unknown)
                self._remember_layers(sample(store, len(unknown), lambda part: part.filter(is_unknown)))
        layers = [self._layers[content_hash] for content_hash in content_hashes]
        return rows.append_column(LAYERS.column, pa.array(layers, self._pool[LAYERS.column].type))

    def _remember_layers(self, rows: pa.Table) -> None:
        self._layers |= zip(rows["content_hash"].to_pylist(), rows[LAYERS.column].to_pylist(), strict=True)

    def _make_cards(self, rows: pa.Table, index: Index) -> list[Card]:
        """Returns a card for each row that is still in the store, with the label that it has there now.

        If the rows have a `prediction` column, that is the first choice.
        """
        stored = self._collection.find("uri", rows["uri"].to_pylist())
        labels = dict(zip(stored["uri"].to_pylist(), stored["label"].to_pylist(), strict=True))
        self._remember_layers(rows)
        ranking = Ranker(index, CHOICES_PER_CARD)(from_column(rows["embedding"]), rows[LAYERS.column])
        ranked_ids = np.array(index.class_ids, object)[ranking.classes].tolist()
        cards = []
        for row, class_ids in zip(rows.drop_columns(VECTOR_COLUMNS).to_pylist(), ranked_ids, strict=True):
            if row["uri"] not in labels:
                continue
            first_choice = row.get("prediction", class_ids[0])
            choices = list(dict.fromkeys([first_choice, *class_ids]))
            label = labels[row["uri"]]
            given = label if row["content_hash"] in self._labels.saved else None
            cards.append(Card(row["uri"], row["path"], label, choices, given))
        return cards


def _describe_accuracy(refined: Refined, suggested_count: int) -> str:
    """Returns the line that the page shows above the images."""
    if refined.before is None or refined.after is None:
        return "Confirm or correct a screenful to start."
    count = len(refined.index.examples)
    images = "image" if count == 1 else "images"
    status = (
        f"Accuracy on {count:,} labelled {images}, cross-validated: "
        f"{refined.before:.0%} from the class names, {refined.after:.0%} now."
    )
    if suggested_count:
        status += f" {suggested_count:,} were suggested, not drawn at random, so the collection's figure will differ."
    return status
