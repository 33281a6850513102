"""Finds a store's exact and near copies, and picks the image to keep from each group."""

import logging
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.exploration.near_duplicates import near_groups
from embedstore.formats.legacy.store import is_misread
from embedstore.formats.store.hash_index import digest_keys
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.tables.database import Database
from embedstore.vectors import Indices, from_column

log = logging.getLogger(__name__)

MAX_ASPECT_RATIO = 3  # squashed further than this, one page of text looks like any other
COLUMNS = ["source", "path", "label", "uri", "content_hash", "origin", "width", "height", "size"]

GROUPS_SQL = """
WITH described AS (
    SELECT *,
           count(*) OVER same_group AS members,
           min(uri) OVER same_group AS first,
           min(source) OVER same_group <> max(source) OVER same_group AS crosses_sources,
           if(min(content_hash) OVER same_group = max(content_hash) OVER same_group, 'exact', 'near') AS kind
    FROM copies
    WINDOW same_group AS (PARTITION BY component)
)
SELECT dense_rank() OVER (ORDER BY crosses_sources DESC, members DESC, first) AS "group",
       kind, crosses_sources, source, path, label, uri, content_hash,
       1 = row_number() OVER (
           PARTITION BY component ORDER BY label IS NULL, origin DESC, width::BIGINT * height DESC, size DESC, uri
       ) AS keep
FROM described
ORDER BY "group", uri
"""


def find_duplicates(store: Store, threshold: float) -> pa.Table:
    """Returns a row for each image that has equal bytes to another, or a cosine of at least `threshold`."""
    rows, components = _connected_components(store, threshold)
    has_copy = np.bincount(components)[components] > 1
    with Database() as db:
        db.connection.register("copies", rows.append_column("component", [components]).filter(has_copy))
        return db.query(GROUPS_SQL)


def _connected_components(store: Store, threshold: float) -> tuple[pa.Table, Indices]:
    """Returns the store's rows, and for each a number that it shares with its copies."""
    parts = []
    comparable_masks = []
    with tempfile.TemporaryFile() as spool:  # so that the vectors need not fit in memory
        for part in store.scan([*COLUMNS, "embedding", "encoder"]):
            comparable_masks.append(_is_comparable(part))
            parts.append(part.select(COLUMNS))
            spool.write(from_column(part["embedding"]).astype(np.float16).tobytes())
        if not parts:
            raise store.no_image()
        spool.flush()

        rows = pa.concat_tables(parts)
        keys = np.concatenate([digest_keys(part["content_hash"].to_pylist()) for part in parts])
        _, first_rows, content_numbers = np.unique(keys, return_index=True, return_inverse=True)
        if threshold == 1:
            return rows, content_numbers

        # Only the first row with each content is compared, and its exact copies follow it.
        is_comparable = np.concatenate(comparable_masks)
        compared_rows = np.sort(first_rows[is_comparable[first_rows]])
        if skipped := len(first_rows) - len(compared_rows):
            kinds = "animations, files of several pages, very long images, or outdated GIFs and TIFFs"
            log.info("%d files count only as exact copies. They are %s.", skipped, kinds)
        vectors = np.memmap(spool, np.float16, "r", shape=(len(rows), store.space.dimension))
        groups = near_groups(vectors, compared_rows, threshold)
        return rows, groups[first_rows][content_numbers]


def _is_comparable(rows: pa.Table) -> NDArray[np.bool_]:
    """Returns whether each vector stands for its whole file, so that a close vector means a near copy."""
    shorter, longer = np.sort([rows["width"], rows["height"]], axis=0)
    has_several_frames = pc.match_substring_regex(rows["encoder"], f"{FRAMES}|{PAGES}").to_numpy()
    is_gif_or_tiff = pc.match_substring_regex(rows["path"], r"(?i)\.(gif|tiff?)$").to_numpy()
    may_have_unseen_frames = is_gif_or_tiff & is_misread(rows)
    return np.asarray((longer <= MAX_ASPECT_RATIO * shorter) & ~has_several_frames & ~may_have_unseen_frames)
