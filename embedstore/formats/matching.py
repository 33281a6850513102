"""Decides which class a label or a tag means. All code that compares labels with classes uses this module."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import a_few
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.tables.reading import nfc


class ClassMatcher:
    """Maps labels to class ids.

    A label means the class with that id. Failing that, it means the only class with that id or name in any letter case.
    """

    def __init__(self, classes: Mapping[str, str], collection: Callable[[], Iterable[str]] | None = None) -> None:
        """`classes` maps ids to names. `collection` returns all the labels, if the matcher sees them in batches."""
        self.classes = classes
        self._collection = collection
        by_id = defaultdict(set)
        by_name = defaultdict(set)
        for class_id, names in classes.items():
            by_id[class_id.casefold()].add(class_id)
            for name in names.split("|"):
                by_name[name.casefold()].add(class_id)
        candidates = by_name | by_id  # an id wins over a name
        self._by_casefold = {text: ids.pop() for text, ids in candidates.items() if len(ids) == 1}

    def __call__(self, label: str) -> str | None:
        """Returns the id of the class that the label means, if any."""
        label = nfc(label)
        if label in self.classes:
            return label
        return self._by_casefold.get(label.casefold())

    def ids(self, labels: Iterable[str]) -> dict[str, str]:
        """Returns the class id of each label that means a class.

        A label such as `photos/glass` also matches without the folders that the whole collection's labels start with.
        """
        ids = {label: self(label) for label in labels}
        unmatched = [label for label, class_id in ids.items() if "/" in label and not class_id]
        if unmatched:
            nested_ids = self._nested_ids_in_collection if self._collection else self._nested_ids(ids)
            for label in unmatched:
                ids[label] = nested_ids.get(label)
        return {label: class_id for label, class_id in ids.items() if class_id}

    @cached_property
    def _nested_ids_in_collection(self) -> dict[str, str | None]:
        assert self._collection
        return self._nested_ids(list(self._collection()))

    def _nested_ids(self, labels: Collection[str]) -> dict[str, str | None]:
        """Matches labels such as `photos/glass`, leaving out the number of shared folders that matches most of them."""
        nested = [label for label in labels if "/" in label]
        if any(self(label) for label in nested):
            return {}  # the folders are part of the classes' names
        if len(nested) == 1 and len(labels) > 1:
            return {}  # no other label shares its folder

        attempts = []
        for depth in range(1, _count_shared_folders(nested) + 1):
            attempts.append({label: self(label.split("/", depth)[-1]) for label in nested})
        return max(attempts, key=_count_matched, default={})

    def column(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Replaces each label with its class's id. A label that means no class stays as it is."""
        ids = self.ids(labels.unique().drop_null().to_pylist())
        matched_labels = pa.array(list(ids), pa.string())
        class_ids = pa.array(list(ids.values()), pa.string())
        return pc.coalesce(class_ids.take(pc.index_in(labels, matched_labels)), labels)

    def answers(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Turns labels into answers: a class's id or NONE_OF_THESE. Any other label becomes null."""
        ids = self.column(labels)
        is_answer = pc.is_in(ids, pa.array([*self.classes, NONE_OF_THESE]))
        return pc.if_else(is_answer, ids, None)

    def mismatch(self, labels: Collection[str]) -> str:
        """Returns the advice for labels that do not match the classes."""
        return (
            f"The labels are {a_few(labels, 6)}, and the classes are {a_few(self.classes, 6)}. "
            "Name the classes as the labels are named, or give --classes a table with each label as an id."
        )


def _count_shared_folders(labels: list[str]) -> int:
    """Counts the leading folders that all the labels have in common."""
    folders = [label.split("/")[:-1] for label in labels]
    shared = 0
    for names_at_depth in zip(*folders, strict=False):
        if len(set(names_at_depth)) > 1:
            break
        shared += 1
    return shared


def _count_matched(ids: Mapping[str, str | None]) -> int:
    return sum(1 for class_id in ids.values() if class_id)
