"""Finds the exact copies that get a label along with the images that a user has named."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.labels import Mask, is_set_by_user
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.value_types import are_equal
from embedstore.web.collection import Collection, RowsByPart
from embedstore.web.questions import Question


def with_copies(collection: Collection, question: Question, named: RowsByPart, store: Snapshot) -> dict[str, pa.Table]:
    """Returns the named rows and the copies that follow them, with their labels, by the uri of their part.

    A copy stays as it is if someone has given it another label than the named row has.
    """
    read = partial(question.labelled_rows, store)
    content_keys = np.unique(collection.keys(store, named, "content_hash"))
    named_rows = None  # They are read only if there is a copy.
    tables = {}
    for part, numbers in collection.locate(store, content_keys, "content_hash").rows.items():
        rows = pa.table(read(part)).take(numbers)
        is_named = np.isin(numbers, named.get(part, []))
        if not is_named.all():
            if named_rows is None:
                named_rows = collection.gather(store, named, read)
            rows = rows.filter(is_named | _follows(rows, named_rows))
        tables[part.uri] = rows
    return tables


def _follows(copies: pa.Table, named: pa.Table) -> Mask:
    """Returns for each row whether it has the bytes of a named row, and no other label that a user gave it."""
    originals = pc.index_in(copies["content_hash"], named["content_hash"].combine_chunks())
    has_same_label = are_equal(copies["label"], named["label"].take(originals))
    may_change = has_same_label | ~is_set_by_user(copies["origin"])
    follows: Mask = np.asarray(originals.is_valid(), bool) & may_change
    return follows
