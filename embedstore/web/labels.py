"""Saves labels from the pages. Each says which label it replaces, so nobody undoes a colleague's work unawares."""

import threading
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labelling import OFFER
from embedstore.formats.store.labels import NONE_OF_THESE, Origin, is_set_by_user
from embedstore.formats.store.rows import Row
from embedstore.tables.reading import valid_text
from embedstore.web.collection import Collection
from embedstore.web.saving import LabelSaver

MAX_CHANGES = 200  # In one request.
MAX_LABEL_LENGTH = 200  # The characters in a label that is typed freely.


class Change(NamedTuple):
    """A request to label one image."""

    uri: str
    label: str | None  # None puts back what the image had before this server first labelled it.
    replaces: str | None  # The label that the user saw.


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
        self._originals: dict[str, Row] = {}  # by uri: the label and origin to go back to
        self._saver = LabelSaver(collection.store)
        self._lock = threading.Lock()

    def set(self, changes: Sequence[Change]) -> dict[str, str | None]:
        """Saves all the changes or none, each for every exact copy. Returns those images' new labels, by uri."""
        with self._lock:
            table = self.collection.find("uri", [change.uri for change in changes])
            uris = table["uri"].to_pylist()
            current_labels = dict(zip(uris, table["label"].to_pylist(), strict=True))
            self._check_changes(changes, current_labels)

            content_hashes = dict(zip(uris, table["content_hash"].to_pylist(), strict=True))
            seen_labels = {content_hashes[uri]: label for uri, label in current_labels.items()}
            new_labels = {content_hashes[change.uri]: change.label for change in changes}
            offers = self._make_offers(new_labels, seen_labels, set(uris))
            if offers:
                self._saver.save(offers)

            rows = {uri: table.take([position]) for position, uri in enumerate(uris)}
            updates = {content_hashes[change.uri]: (change.label, rows[change.uri]) for change in changes}
            merged = {**self.saved, **updates}
            self.saved = {content_hash: (label, row) for content_hash, (label, row) in merged.items() if label}
            return {row["uri"]: row["label"] for part_offers in offers.values() for row in part_offers.to_pylist()}

    def close(self) -> None:
        self._saver.close()

    def _check_changes(self, changes: Sequence[Change], current_labels: dict[str, str | None]) -> None:
        """Raises if an image is unknown, a label is not allowed, or someone else has labelled an image meanwhile."""
        if any(change.uri not in current_labels for change in changes):
            raise EmbedstoreError("That image is not in the store.")
        conflicts = {}
        for change in changes:
            current = current_labels[change.uri]
            self._check_label(change.label, current)
            if change.replaces != current:
                conflicts[change.uri] = current
        if conflicts:
            raise LabelConflict(conflicts)

    def _check_label(self, label: str | None, current: str | None) -> None:
        """Raises unless the label is a class or unchanged. A server without classes accepts any short text."""
        classes = self.collection.classes.classes
        if label is None or label in (current, NONE_OF_THESE, *classes):
            return
        if not classes and 0 < len(label.strip()) <= MAX_LABEL_LENGTH and valid_text(label) == label:
            return
        raise EmbedstoreError(f"{label[:MAX_LABEL_LENGTH]!r} is not a class.")

    def _make_offers(
        self, new_labels: dict[str, str | None], seen_labels: dict[str, str | None], named_uris: Container[str]
    ) -> dict[str, pa.Table]:
        """Returns the labels to write, by part, for the named images and their copies. The dicts go by content hash."""
        offers = {}
        for part_uri, copies in self.collection.copies(list(new_labels)).items():
            rows = []
            for copy in copies:
                content_hash = copy["content_hash"]
                is_named = copy["uri"] in named_uris
                if not is_named and is_set_by_user(copy["origin"]) and copy["label"] != seen_labels[content_hash]:
                    continue  # Someone gave this copy a different label, which stays.
                rows.append(self._make_offer(copy, new_labels[content_hash]))
            offers[part_uri] = pa.Table.from_pylist(rows, OFFER)
        return offers

    def _make_offer(self, copy: Row, label: str | None) -> Row:
        """Returns the row to write for one copy, and notes what an undo would go back to."""
        uri = copy["uri"]
        if copy["content_hash"] not in self.saved or uri not in self._originals:
            self._originals[uri] = copy
        if label is None:
            return self._originals[uri]
        return {"uri": uri, "label": label, "origin": Origin.CORRECTION}


def parse_changes(body: Any) -> list[Change]:
    """Returns the changes in a request's JSON body."""
    if isinstance(body, list) and len(body) <= MAX_CHANGES:
        with suppress(TypeError):
            changes = [Change(**entry) for entry in body]
            if all(isinstance(value, str | None) for change in changes for value in change):
                return changes
    raise EmbedstoreError(f"Expected a JSON list of up to {MAX_CHANGES} objects with uri, label and replaces.")
