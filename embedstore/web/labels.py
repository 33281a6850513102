"""Saves labels from the pages. Each says which label it replaces, so nobody undoes a colleague's work unawares."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import Change as StoredChange
from embedstore.formats.store.hash_index import hashes
from embedstore.formats.store.history import kept_changes
from embedstore.formats.store.labelling import OFFER, Offers
from embedstore.formats.store.labels import NONE_OF_THESE, Origin
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import Row
from embedstore.formats.store.undo import change_to_undo, undone_by
from embedstore.tables.reading import nfc, valid_text
from embedstore.vectors import Indices
from embedstore.web.collection import Collection
from embedstore.web.copies import with_copies
from embedstore.web.questions import Question
from embedstore.web.saving import COMMAND, LabelSaver

MAX_CHANGES = 200  # In one request.
MAX_LABEL_LENGTH = 200  # The characters in a label that is typed freely.
LISTED_CHANGES = 30  # Of the history, on the browsing page.

SeenLabels = Mapping[int, str | None]  # By a row's key: the label that the user saw.


class Change(NamedTuple):
    """A request to label one image."""

    uri: str
    label: str | None  # None puts back what the image had before this server first labelled it.
    replaces: str | None  # The label that the user saw.
    kept: bool = False  # Review doubted the label, and the user stands by it.


class LabelConflict(Exception):
    """Some images no longer have the label that the user saw. `labels` gives their present ones, by uri."""

    def __init__(self, labels: dict[str, str | None]) -> None:
        super().__init__(f"Nothing was saved: {len(labels)} of these were labelled elsewhere in the meantime.")
        self.labels = labels


class Labels:
    """Checks and saves the labels that one server is given, and remembers enough to undo them."""

    def __init__(self, collection: Collection) -> None:
        self.collection = collection
        # By content hash: the label and a row. The dict is replaced and never changed, so `is` detects a new label.
        self.saved: dict[str, tuple[str, pa.Table]] = {}
        self.revision = 0  # Counts the changes by `set_many` and `undo`. `saved` has none of their images.
        self._originals: dict[str, Row] = {}  # by uri: the label and origin to go back to
        self._saver = LabelSaver(collection.store, collection.warm_up)
        self._lock = threading.Lock()

    def set(self, changes: Sequence[Change]) -> dict[str, str | None]:
        """Saves all the changes or none, each for every exact copy. Returns those images' new labels, by uri."""
        with self._lock:
            table = self.collection.find("uri", [change.uri for change in changes])
            uris = table["uri"].to_pylist()
            current_labels = dict(zip(uris, table["label"].to_pylist(), strict=True))
            self._check_changes(changes, current_labels)

            content_hashes = dict(zip(uris, table["content_hash"].to_pylist(), strict=True))
            offers = self._make_offers(uris, {content_hashes[change.uri]: change for change in changes})
            if offers:
                self._saver.save(self.collection.store.now(), offers)

            rows = {uri: table.take([position]) for position, uri in enumerate(uris)}
            updates = {content_hashes[change.uri]: (change.label, rows[change.uri]) for change in changes}
            merged = {**self.saved, **updates}
            self.saved = {content_hash: (label, row) for content_hash, (label, row) in merged.items() if label}
            return {row["uri"]: row["label"] for part_offers in offers.values() for row in part_offers.to_pylist()}

    def set_many(self, question: Question, keys: Indices, label: str | None, seen: SeenLabels) -> StoredChange | None:
        """Gives one label to the rows with these keys and to their copies, or with None clears their labels.

        That is one change of the history, which is returned. It is None if the rows had that label already.
        """
        if label is not None:
            label = nfc(label)
            _check_label(question, label)

        def make_offers(store: Snapshot) -> Offers:
            named = self.collection.locate_all(keys, store).rows
            self._check_seen(question, seen, label, store)
            offers = {}
            for part_uri, rows in with_copies(self.collection, question, named, store).items():
                labels = pa.repeat(pa.scalar(label, pa.string()), len(rows))
                origins = np.full(len(rows), Origin.CORRECTION, np.int8)
                offers[part_uri] = pa.table([rows["uri"], labels, origins], OFFER)
            return offers

        detail = "label cleared" if label is None else f"labelled {question.class_names.get(label, label)}"
        with self._lock:
            offers = self.collection.fresh(make_offers)
            change = self._saver.save(question.asked(self.collection.store.now()), offers, detail)
            if change:
                self._forget(change)
            return change

    def undo(self, number: int) -> tuple[int, int]:
        """Takes back a change that a page made. Returns the images that it changed, and the labels changed since."""
        with self._lock:
            change = change_to_undo(self.collection.store.root, number)
            if change.about.command != COMMAND:
                raise EmbedstoreError(f"Change {number} was not made on a page. `embedstore undo` takes it back.")
            counts = self._saver.undo(change)
            self._forget(change)
            return counts

    def recent_changes(self) -> list[dict[str, Any]]:
        """Describes the latest changes that pages have made, newest first."""
        changes = kept_changes(self.collection.store.root)
        undos = undone_by(changes)
        from_pages = [change for change in reversed(changes) if change.about.command == COMMAND]
        return [
            {
                "number": change.number,
                "time": change.about.time,
                "column": next(iter(change.types)),
                "detail": change.about.detail,
                "images": change.images,
                "is_undone": change.number in undos,
            }
            for change in from_pages[:LISTED_CHANGES]
        ]

    def close(self) -> None:
        self._saver.close()

    def _check_changes(self, changes: Sequence[Change], current_labels: dict[str, str | None]) -> None:
        """Raises if an image is unknown, a label is not allowed, or someone else has labelled an image meanwhile."""
        if any(change.uri not in current_labels for change in changes):
            raise EmbedstoreError("That image is not in the store.")
        conflicts = {}
        for change in changes:
            current = current_labels[change.uri]
            if change.label is not None and change.label != current:
                _check_label(self.collection.questions[0], change.label)
            if change.replaces != current:
                conflicts[change.uri] = current
        if conflicts:
            raise LabelConflict(conflicts)

    def _check_seen(self, question: Question, seen: SeenLabels, label: str | None, store: Snapshot) -> None:
        """Raises if a row has neither the label that the user saw nor the one that it is to get."""
        located = self.collection.locate(store, np.array(list(seen), np.int64))
        rows = self.collection.gather(store, located.rows, partial(question.labelled_rows, store))
        seen_labels = list(seen.values())
        conflicts = {}
        for position, row in zip(located.positions, rows.select(["uri", "label"]).to_pylist(), strict=True):
            if row["label"] not in (seen_labels[position], label):
                conflicts[row["uri"]] = row["label"]
        if conflicts:
            raise LabelConflict(conflicts)

    def _forget(self, change: StoredChange) -> None:
        """Takes the images of a change out of `saved`, whose labels it has replaced."""
        question_name = self.collection.questions[0].name
        if question_name not in change.types:
            return
        remaining = set(self.saved)
        for sheet in change.sheets if remaining else ():
            remaining.difference_update(change.entries(sheet, [])["content_hash"].to_pylist())
        self.revision += 1
        self.saved = {content_hash: entry for content_hash, entry in self.saved.items() if content_hash in remaining}

    def _make_offers(self, uris: list[str], changes: dict[str, Change]) -> dict[str, pa.Table]:
        """Returns the labels to write, by part, for these images and their copies. `changes` go by content hash."""

        def read(store: Snapshot) -> dict[str, pa.Table]:
            named = self.collection.locate(store, hashes(uris)).rows
            return with_copies(self.collection, self.collection.questions[0], named, store)

        offers = {}
        for part_uri, copies in self.collection.fresh(read).items():
            rows = [self._make_offer(copy, changes[copy["content_hash"]]) for copy in copies.to_pylist()]
            offers[part_uri] = pa.Table.from_pylist(rows, OFFER)
        return offers

    def _make_offer(self, copy: Row, change: Change) -> Row:
        """Returns the row to write for one copy, and notes what an undo would go back to."""
        uri = copy["uri"]
        if copy["content_hash"] not in self.saved or uri not in self._originals:
            self._originals[uri] = copy
        if change.label is None:
            return self._originals[uri]
        return {"uri": uri, "label": change.label, "origin": Origin.KEPT if change.kept else Origin.CORRECTION}


def _check_label(question: Question, label: str) -> None:
    """Raises unless the label is a class. A question without classes accepts any short text."""
    classes = question.classes.classes
    if label == NONE_OF_THESE or label in classes:
        return
    if not classes and 0 < len(label.strip()) <= MAX_LABEL_LENGTH and valid_text(label) == label:
        return
    raise EmbedstoreError(f"{label[:MAX_LABEL_LENGTH]!r} is not a class.")


def parse_changes(body: Any) -> list[Change]:
    """Returns the changes in a request's JSON body."""
    if isinstance(body, list) and len(body) <= MAX_CHANGES:
        with suppress(TypeError):
            changes = [Change(**entry) for entry in body]
            texts = [text for change in changes for text in (change.uri, change.label, change.replaces)]
            if all(isinstance(text, str | None) for text in texts):
                return changes
    raise EmbedstoreError(f"Expected a JSON list of up to {MAX_CHANGES} objects with uri, label and replaces.")
