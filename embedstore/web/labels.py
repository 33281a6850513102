"""Labels from the pages. Each says which label it replaces, so that nobody undoes a colleague's work unawares."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labelling import OFFER
from embedstore.formats.store.labels import NONE_OF_THESE, Origin, is_users
from embedstore.formats.store.rows import Row
from embedstore.tables.reading import valid_text
from embedstore.web.collection import Collection
from embedstore.web.saving import Saver

MOST_CHANGES, LONGEST = 200, 200


class Change(NamedTuple):
    uri: str
    label: str | None  # None puts back what the image had before this server first labelled it
    replaces: str | None


class Conflict(Exception):
    def __init__(self, labels: dict[str, str | None]) -> None:
        super().__init__(f"Nothing was saved: {len(labels)} of these were labelled elsewhere in the meantime.")
        self.labels = labels


class Labels:
    def __init__(self, collection: Collection) -> None:
        self.collection = collection
        self.given: dict[str, tuple[str, pa.Table]] = {}  # by content: its label and a row. Replaced, never changed.
        self._before: dict[str, Row] = {}  # by uri: its label and origin
        self._saver, self._lock = Saver(collection.store), threading.Lock()

    def set(self, changes: Sequence[Change]) -> dict[str, str | None]:
        """All or none of them, each for every exact copy. Gives the labels that those images have now."""
        with self._lock:
            named = self.collection.find("uri", [each.uri for each in changes])
            rows = {uri: named.take([n]) for n, uri in enumerate(named["uri"].to_pylist())}
            if any(each.uri not in rows for each in changes):
                raise EmbedstoreError("That image is not in the store.")
            now = {uri: row["label"][0].as_py() for uri, row in rows.items()}
            for each in changes:
                self._check(each.label, now[each.uri])
            if stale := {each.uri: now[each.uri] for each in changes if each.replaces != now[each.uri]}:
                raise Conflict(stale)
            wanted = {rows[each.uri]["content_hash"][0].as_py(): (each.label, rows[each.uri]) for each in changes}
            seen = {row["content_hash"][0].as_py(): now[uri] for uri, row in rows.items()}
            offers = {}
            for part, copies in self.collection.copies(list(wanted)).items():
                # Where someone gave a copy a label of its own, that stays.
                same = [
                    x
                    for x in copies
                    if x["uri"] in now or not is_users(x["origin"]) or x["label"] == seen[x["content_hash"]]
                ]
                offers[part] = pa.Table.from_pylist([self._offer(x, wanted[x["content_hash"]][0]) for x in same], OFFER)
            if offers:
                self._saver.save(offers)
            self.given = {key: (label, row) for key, (label, row) in {**self.given, **wanted}.items() if label}
            return {row["uri"]: row["label"] for table in offers.values() for row in table.to_pylist()}

    def _offer(self, copy: Row, label: str | None) -> Row:
        if copy["content_hash"] not in self.given:
            self._before[copy["uri"]] = copy
        before = self._before.setdefault(copy["uri"], copy)
        return before if label is None else {"uri": copy["uri"], "label": label, "origin": Origin.CORRECTION}

    def close(self) -> None:
        self._saver.close()

    def _check(self, label: str | None, present: str | None) -> None:
        classes = self.collection.classes.classes
        is_known = label in (present, NONE_OF_THESE, *classes)
        is_new = label and not classes and 0 < len(label.strip()) <= LONGEST and valid_text(label) == label
        if label is not None and not (is_known or is_new):
            raise EmbedstoreError(f"{label[:LONGEST]!r} is not a class.")


def changes_of(given: Any) -> list[Change]:
    if isinstance(given, list) and len(given) <= MOST_CHANGES:
        with suppress(TypeError):
            changes = [Change(**each) for each in given]
            if all(isinstance(value, str | None) for each in changes for value in each):
                return changes
    raise EmbedstoreError(f"Expected a JSON list of up to {MOST_CHANGES} objects with uri, label and replaces.")
