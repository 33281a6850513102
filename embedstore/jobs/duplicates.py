"""duplicates: finds groups of exact and near copies."""

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.exploration.duplicates import find_duplicates
from embedstore.formats.store.reader import Store
from embedstore.storage.locations import Location


def duplicates(store: Location, *, threshold: float = 0.97) -> pa.Table:
    """Return a row for each image that has a copy.

    The columns are group, kind, crosses_sources, source, path, label, uri, content_hash and keep.
    One image of each group is to `keep`: a labelled one, else the largest.
    A group is joined by equal bytes or by cosines of at least `threshold`, and is "exact" if all its bytes are equal.
    Groups that cross sources come first. A threshold of 1 finds exact copies alone.
    """
    if not 0 < threshold <= 1:
        raise EmbedstoreError(f"threshold is {threshold}. Expected a cosine above 0 and up to 1, such as 0.97.")
    return find_duplicates(Store.open(store), threshold)
