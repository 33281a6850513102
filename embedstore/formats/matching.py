"""Which class a label or a tag means. Everything that sets labels against classes asks here."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import a_few
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.tables.reading import nfc


class ClassMatcher:
    """A label means the class with that id. Failing that, the only class with that id or name in any letter case."""

    def __init__(self, classes: Mapping[str, str], collection: Callable[[], Iterable[str]] | None = None) -> None:
        """`classes` go from id to names. `collection` gives all the labels, for a matcher that meets them in pieces."""
        self.classes = classes
        self._collection = collection
        by_id, by_name = defaultdict(set), defaultdict(set)
        for key, names in classes.items():
            by_id[key.casefold()].add(key)
            for name in names.split("|"):
                by_name[name.casefold()].add(key)
        self._folded = {text: keys.pop() for text, keys in (by_name | by_id).items() if len(keys) == 1}

    def __call__(self, label: str) -> str | None:
        return label if (label := nfc(label)) in self.classes else self._folded.get(label.casefold())

    def ids(self, labels: Iterable[str]) -> dict[str, str]:
        """Those of these labels that mean a class. Folders that a whole collection's start with may be left out."""
        found = {label: self(label) for label in labels}
        unknown = [label for label, key in found.items() if "/" in label and not key]
        if unknown:
            nested = self._nested_in_collection if self._collection else self._nested(found)
            found |= {label: nested.get(label) for label in unknown}
        return {label: key for label, key in found.items() if key}

    @cached_property
    def _nested_in_collection(self) -> dict[str, str | None]:
        assert self._collection
        return self._nested(list(self._collection()))

    def _nested(self, labels: Collection[str]) -> dict[str, str | None]:
        """The class of each label such as `photos/glass`, once the folders that all of them start with are left out."""
        nested = [label for label in labels if "/" in label]
        if any(map(self, nested)) or (len(nested) == 1 and len(labels) > 1):
            return {}
        levels = zip(*(label.split("/")[:-1] for label in nested), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        tries = ({label: self(label.split("/", n + 1)[-1]) for label in nested} for n in range(shared))
        return max(tries, key=lambda ids: sum(map(bool, ids.values())), default={})

    def column(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Each label as its class's id, or else as it is."""
        ids = self.ids(labels.unique().drop_null().to_pylist())
        olds, news = (pa.array(list(each), pa.string()) for each in (ids, ids.values()))
        return pc.coalesce(news.take(pc.index_in(labels, olds)), labels)

    def answers(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Labels as answers: each is a class's id or NONE_OF_THESE. Any other becomes null."""
        ids = self.column(labels)
        return pc.if_else(pc.is_in(ids, pa.array([*self.classes, NONE_OF_THESE])), ids, None)

    def mismatch(self, labels: Collection[str]) -> str:
        return (
            f"The labels are {a_few(labels, 6)}, and the classes are {a_few(self.classes, 6)}. "
            "Name the classes as the labels are named, or give --classes a table with each label as an id."
        )
