"""duplicates: groups of exact and near copies."""

import logging
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.exploration.near_duplicates import near_groups
from embedstore.formats.legacy.store import is_misread
from embedstore.formats.store.hash_index import digest_keys
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.storage.locations import Location
from embedstore.tables.database import Database
from embedstore.vectors import from_column

log = logging.getLogger(__name__)

LONGEST = 3  # times its shorter side. Squashed further, one page of text looks like any other.
DESCRIBED = ["source", "path", "label", "uri", "content_hash", "origin", "width", "height", "size"]

GROUPS = """
WITH described AS (
    SELECT *, count(*) OVER mates AS members, min(uri) OVER mates AS first,
           min(source) OVER mates <> max(source) OVER mates AS crosses_sources,
           if(min(content_hash) OVER mates = max(content_hash) OVER mates, 'exact', 'near') AS kind
    FROM copies WINDOW mates AS (PARTITION BY component)
)
SELECT dense_rank() OVER (ORDER BY crosses_sources DESC, members DESC, first) AS "group",
       kind, crosses_sources, source, path, label, uri, content_hash,
       1 = row_number() OVER (
           PARTITION BY component ORDER BY label IS NULL, origin DESC, width::BIGINT * height DESC, size DESC, uri
       ) AS keep
FROM described ORDER BY "group", uri
"""


def duplicates(store: Location, *, threshold: float = 0.97) -> pa.Table:
    """A row for each image that has a copy: group, kind, crosses_sources, source, path, label, uri, content_hash, keep.

    One image of each group is to `keep`: a labelled one, else the largest.
    A group is joined by equal bytes or by cosines of at least `threshold`, and is "exact" if all its bytes are equal.
    Groups that cross sources come first. A threshold of 1 finds exact copies alone.
    """
    if not 0 < threshold <= 1:
        raise EmbedstoreError(f"threshold is {threshold}. Expected a cosine above 0 and up to 1, such as 0.97.")
    opened, parts, whole = Store.open(store), [], []
    with tempfile.TemporaryFile() as spool:  # so that the vectors need not fit in memory
        for part in opened.scan([*DESCRIBED, "embedding", "encoder"]):
            whole.append(_is_seen_whole(part))
            parts.append(part.select(DESCRIBED))
            spool.write(from_column(part["embedding"]).astype(np.float16).tobytes())
        if not parts:
            raise opened.no_image()
        spool.flush()
        rows = pa.concat_tables(parts)
        keys = np.concatenate([digest_keys(part["content_hash"].to_pylist()) for part in parts])
        _, firsts, component = np.unique(keys, return_index=True, return_inverse=True)
        if threshold < 1:
            vectors = np.memmap(spool, np.float16, "r", shape=(len(rows), opened.space.dimension))
            if partly := len(firsts) - len(compared := np.sort(firsts[np.concatenate(whole)[firsts]])):
                kinds = "animations, files of several pages, very long images, or outdated GIFs and TIFFs"
                log.info("%d files count only as exact copies. They are %s.", partly, kinds)
            component = near_groups(vectors, compared, threshold)[firsts][component]

    with Database() as db:
        has_copy = np.bincount(component)[component] > 1
        db.connection.register("copies", rows.append_column("component", [component]).filter(has_copy))
        return db.query(GROUPS)


def _is_seen_whole(rows: pa.Table) -> np.ndarray:
    sides = np.sort([rows["width"], rows["height"]], axis=0)
    may_have_more = pc.match_substring_regex(rows["path"], r"(?i)\.(gif|tiff?)$").to_numpy()
    unchecked = may_have_more & is_misread(rows)
    has_more = pc.match_substring_regex(rows["encoder"], f"{FRAMES}|{PAGES}").to_numpy()
    return np.asarray((sides[1] <= LONGEST * sides[0]) & ~has_more & ~unchecked)
