"""duplicates: finds groups of exact and near copies."""

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.exploration.duplicates import find_duplicates
from embedstore.formats.store.reader import Snapshot
from embedstore.storage.locations import Location


def duplicates(store: Location, *, threshold: float | None = None, where: str | None = None) -> pa.Table:
    """Return a row for each image that has a copy.

    The columns are group, kind, crosses_sources, source, path, label, uri, content_hash and keep.
    A group is "exact" if its bytes are equal, and "near" if its images are one picture, resized or saved again. Its
    best image is the one to `keep`. Groups that cross sources come first.
    With a `threshold`, "similar" groups follow, which cosines of at least that join. All of their images are to `keep`.
    A threshold of 1 finds exact copies alone. With `where`, only the images that meet it are compared.
    """
    if threshold is not None and not 0 < threshold <= 1:
        raise EmbedstoreError(f"threshold is {threshold}. Expected a cosine above 0 and up to 1, such as 0.97.")
    return find_duplicates(Snapshot.open(store), threshold, where)
