"""Finds a store's copies, and picks the image to keep from each group.

Perceptual hashes and vectors only propose candidates. A cosine says that two images show the same thing, and not that
one is a copy of the other, so the pixels decide.
"""

import logging
import tempfile
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from embedstore.errors import IF_MOVED
from embedstore.exploration.copies import confirm_copies, read_unchanged
from embedstore.exploration.hash_pairs import close_hash_pairs
from embedstore.exploration.near_duplicates import near_groups
from embedstore.formats.legacy.store import is_misread
from embedstore.formats.store.fragments import are_fragments
from embedstore.formats.store.hash_index import digest_keys
from embedstore.formats.store.identity import file_exists
from embedstore.formats.store.metadata import PERCEPTUAL_HASH
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.images.decode import Undecodable, decode
from embedstore.images.perceptual_hash import perceptual_hash
from embedstore.images.preprocess import BICUBIC, Preprocess
from embedstore.sources.fetch import container_of, file_and_fragment
from embedstore.tables.database import Database
from embedstore.vectors import Indices, from_column, with_columns

log = logging.getLogger(__name__)

CANDIDATE_COSINE = 0.97  # from which on two vectors make their images candidates, whatever their hashes
MIN_COPY_COSINE = 0.6  # below which close hashes are taken for chance, and no file is read
PAIRS_AT_ONCE = 16_384
MAX_ASPECT_RATIO = 3  # squashed further than this, one page of text looks like any other
FOR_HASHING = Preprocess(224, 224, "squash", 1, BICUBIC, (), ())
COLUMNS = ["source", "path", "label", "uri", "content_hash", "origin", "width", "height", "size", PERCEPTUAL_HASH.name]

GROUPS_SQL = """
WITH described AS (
    SELECT *,
           count(*) OVER same_group AS members,
           min(uri) OVER same_group AS first,
           min(source) OVER same_group <> max(source) OVER same_group AS crosses_sources,
           CASE WHEN is_similar THEN 'similar'
                WHEN min(content_hash) OVER same_group = max(content_hash) OVER same_group THEN 'exact'
                ELSE 'near' END AS kind
    FROM copies
    WINDOW same_group AS (PARTITION BY is_similar, component)
)
SELECT dense_rank() OVER (ORDER BY is_similar, crosses_sources DESC, members DESC, first) AS "group",
       kind, crosses_sources, source, path, label, uri, content_hash, keep
FROM described
ORDER BY "group", uri
"""


def find_duplicates(store: Snapshot, threshold: float | None, where: str | None = None) -> pa.Table:
    """Returns a row for each image that has a copy. Given a `threshold`, groups of similar images follow."""
    with tempfile.TemporaryFile() as spool:  # so that the vectors need not fit in memory
        parts = []
        for part in store.scan([*COLUMNS, "embedding", "encoder", "version"], where):
            parts.append(with_columns(part.select(COLUMNS), is_comparable=_is_comparable(part)))
            spool.write(from_column(part["embedding"]).astype(np.float16).tobytes())
        if not parts:
            no_rows = with_columns(store.read(store.parts[-1], COLUMNS)[:0], keep=pa.array([], pa.bool_()))
            return _describe([_in_groups(no_rows, np.arange(0), is_similar=False)])
        spool.flush()
        rows = pa.concat_tables(parts)
        vectors = np.memmap(spool, np.float16, "r", shape=(len(rows), store.space.dimension))

        originals = _exact_originals(rows)  # for each row, the row to keep in its place
        similar_groups = np.arange(len(rows))
        if threshold != 1:
            rows = _with_hashes(rows, originals)
            compared = _rows_to_compare(rows, originals)
            similar_groups, vector_pairs = near_groups(vectors, compared, threshold or CANDIDATE_COSINE)
            pairs = np.concatenate([vector_pairs, _hash_pairs(rows, compared, vectors)])
            originals = _near_originals(rows, pairs)[originals]

    is_kept = originals == np.arange(len(rows))
    groups = [_in_groups(with_columns(rows, keep=is_kept), originals, is_similar=False)]
    if threshold:
        kept_rows = with_columns(rows, keep=is_kept).filter(is_kept)
        groups.append(_in_groups(kept_rows, similar_groups[is_kept], is_similar=True))
    return _describe(groups)


def _describe(groups: list[pa.Table]) -> pa.Table:
    """Numbers the groups of `_in_groups`, and says of what kind each is."""
    with Database() as db:
        db.connection.register("copies", pa.concat_tables(groups))
        return db.query(GROUPS_SQL)


def _in_groups(rows: pa.Table, components: Indices, *, is_similar: bool) -> pa.Table:
    """Returns the rows that share their component with another."""
    has_company = np.bincount(components)[components] > 1
    return with_columns(rows, component=components, is_similar=np.full(len(rows), is_similar)).filter(has_company)


def _exact_originals(rows: pa.Table) -> Indices:
    """Returns for each row the one to keep of those with its bytes: one whose file exists, and then a labelled one."""
    keys = np.concatenate([digest_keys(chunk.to_pylist()) for chunk in rows["content_hash"].chunks])
    _, contents, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[contents] > 1)
    copies = rows.take(repeated)
    files = [container_of(uri) or file_and_fragment(uri)[0] for uri in copies["uri"].to_pylist()]
    exists = [file.startswith("http") or file_exists(file) for file in files]
    copies = with_columns(copies, exists=pa.array(exists, pa.bool_()), is_labelled=copies["label"].is_valid())
    preference = [
        ("exists", "descending"),
        ("is_labelled", "descending"),
        ("origin", "descending"),
        ("uri", "ascending"),
    ]
    best_first = repeated[pc.sort_indices(copies, preference).to_numpy()]

    best_of_content = np.empty(len(counts), np.int64)
    best_of_content[contents] = np.arange(len(rows))
    repeated_contents, firsts = np.unique(contents[best_first], return_index=True)
    best_of_content[repeated_contents] = best_first[firsts]
    return best_of_content[contents]


def _with_hashes(rows: pa.Table, originals: Indices) -> pa.Table:
    """Reads the distinct images that have no stored hash. An imported one gets its width and height that way too."""
    hashes = rows[PERCEPTUAL_HASH.name].fill_null(-1).to_numpy().copy()
    widths = rows["width"].fill_null(0).to_numpy().copy()
    heights = rows["height"].fill_null(0).to_numpy().copy()
    is_comparable = rows["is_comparable"].to_numpy().copy()
    unhashed = np.flatnonzero((originals == np.arange(len(rows))) & is_comparable & (hashes < 0))
    if len(unhashed):
        log.info("Reading %d images that have no perceptual hash in the store.", len(unhashed))
    for row, data in read_unchanged(rows, unhashed):
        with suppress(Undecodable):
            picture = decode(data, FOR_HASHING)
            hashes[row] = perceptual_hash(picture.pixels)
            widths[row] = picture.width
            heights[row] = picture.height
            has_several_frames = picture.decoder.endswith((FRAMES, PAGES))
            is_comparable[row] = not has_several_frames and not _is_too_long(picture.width, picture.height)
    if unreadable := int((hashes[unhashed] < 0).sum()):
        log.warning("%d images cannot be read as they were encoded, so they are kept. %s.", unreadable, IF_MOVED)
    columns = {PERCEPTUAL_HASH.name: hashes, "width": widths, "height": heights, "is_comparable": is_comparable}
    return with_columns(rows, **columns)


def _rows_to_compare(rows: pa.Table, originals: Indices) -> Indices:
    """Returns one row for each content that can be compared. Its exact copies follow it."""
    is_distinct = originals == np.arange(len(rows))
    is_comparable = rows["is_comparable"].to_numpy()
    if skipped := int((is_distinct & ~is_comparable).sum()):
        kinds = "frames, pages, boxes, animations, files of several pages, very long images, or outdated GIFs and TIFFs"
        log.info("%d images count only as exact copies. They are %s.", skipped, kinds)
    return np.flatnonzero(is_distinct & is_comparable)


def _hash_pairs(rows: pa.Table, compared: Indices, vectors: NDArray[np.floating]) -> Indices:
    """Returns the [pairs, 2] of rows whose hashes are close."""
    hashes = rows[PERCEPTUAL_HASH.name].to_numpy()  # -1 for an image that has none
    hashed = compared[hashes[compared] >= 0]
    pairs = np.unique(np.sort(hashed[close_hash_pairs(hashes[hashed])], axis=1), axis=0)
    plausible = [pairs[:0]]
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        block = pairs[start : start + PAIRS_AT_ONCE]
        block = block[block[:, 0] != block[:, 1]]
        cosines = np.einsum("pd,pd->p", vectors[block[:, 0]], vectors[block[:, 1]], dtype=np.float32)
        plausible.append(block[cosines >= MIN_COPY_COSINE])
    return np.concatenate(plausible)


def _near_originals(rows: pa.Table, pairs: Indices) -> Indices:
    """Returns for each row the best copy of its picture: the one with the most pixels, and then the most bytes."""
    candidates, positions = np.unique(pairs, return_inverse=True)
    images = rows.take(candidates)
    images = with_columns(images, pixels=pc.multiply(images["width"].cast(pa.int64()), images["height"]))
    preference = [("pixels", "descending"), ("size", "descending"), ("origin", "descending"), ("uri", "ascending")]
    best_first = pc.sort_indices(images, preference).to_numpy().astype(np.int64)
    ranks = np.argsort(best_first)

    original_ranks, unreadable = confirm_copies(images.take(best_first), ranks[positions].reshape(-1, 2))
    if unreadable:
        log.warning(
            "%d possible copies cannot be read as they were encoded, so they are kept. %s.", unreadable, IF_MOVED
        )
    originals = np.arange(len(rows))
    originals[candidates[best_first]] = candidates[best_first[original_ranks]]
    return originals


def _is_comparable(rows: pa.Table) -> NDArray[np.bool_]:
    """Returns whether each row's picture stands for its whole file."""
    is_too_long = _is_too_long(rows["width"].fill_null(0).to_numpy(), rows["height"].fill_null(0).to_numpy())
    has_several_frames = pc.match_substring_regex(rows["encoder"], f"{FRAMES}|{PAGES}").to_numpy()
    has_several_frames = has_several_frames | are_fragments(rows["version"])
    is_gif_or_tiff = pc.match_substring_regex(rows["path"], r"(?i)\.(gif|tiff?)$").to_numpy()
    may_have_unseen_frames = is_gif_or_tiff & is_misread(rows)
    return np.asarray(~is_too_long & ~has_several_frames & ~may_have_unseen_frames)


def _is_too_long(widths: ArrayLike, heights: ArrayLike) -> NDArray[np.bool_]:
    return np.asarray(np.maximum(widths, heights) > MAX_ASPECT_RATIO * np.minimum(widths, heights))
