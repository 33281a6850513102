"""Which class a label or a tag means. Everything that sets labels against classes asks here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import a_few
from embedstore.files.tables import nfc


class Matcher:
    """A label means the class with that id. Failing that, the only class with that id or name in any letter case."""

    def __init__(self, classes: Mapping[str, str]) -> None:
        """`classes` go from id to names."""
        self.classes, by_id, by_name = classes, defaultdict(set), defaultdict(set)
        for key, names in classes.items():
            by_id[key.casefold()].add(key)
            for name in names.split("|"):
                by_name[name.casefold()].add(key)
        self._folded = {text: keys.pop() for text, keys in (by_name | by_id).items() if len(keys) == 1}

    def __call__(self, label: str) -> str | None:
        return label if (label := nfc(label)) in self.classes else self._folded.get(label.casefold())

    def ids(self, labels: Iterable[str]) -> dict[str, str]:
        """Those of a collection's labels that mean a class. Folders that they all start with may be left out."""
        found = {label: self(label) for label in labels}
        nested = [label for label in found if "/" in label]
        if nested and not any(map(found.get, nested)) and (len(nested) > 1 or len(found) == 1):
            shared = list(
                takewhile(lambda names: len({*names}) == 1, zip(*(x.split("/")[:-1] for x in nested), strict=False))
            )
            tries = ({each: self(each.split("/", n + 1)[-1]) for each in nested} for n in range(len(shared)))
            found |= max(tries, key=lambda ids: sum(map(bool, ids.values())), default={})
        return {label: key for label, key in found.items() if key}

    def column(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Each label as its class's id, or else as it is."""
        ids = self.ids(labels.unique().drop_null().to_pylist())
        olds, news = (pa.array(list(each), pa.string()) for each in (ids, ids.values()))
        return pc.coalesce(news.take(pc.index_in(labels, olds)), labels)

    def mismatch(self, labels: Collection[str]) -> str:
        return (
            f"The labels are {a_few(labels, 6)}, and the classes are {a_few(self.classes, 6)}. "
            "Name the classes as the labels are named, or give --classes a table with each label as an id."
        )
