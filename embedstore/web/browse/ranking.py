"""Ranks the store's rows for a search, and says where the matches end.

A row's *strength* is the probability that it shows a text, or its cosine with a picture. The matches are the rows
whose strength is at least the *cut*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.formats.store.hash_index import hashes
from embedstore.formats.store.reader import Part
from embedstore.retrieval.matches import DEFAULT_MIN_PROBABILITY
from embedstore.retrieval.queries import Like, Text, embed_queries, text_of
from embedstore.vectors import Indices, with_columns
from embedstore.web.filters import ColumnFilter
from embedstore.web.site import Site

NEAREST = 1000  # The rows that are asked of the search index.
MAX_SCANNED_ROWS = 50_000  # A larger store is scanned for every match of a text only if the user asks.
CACHED_TEXTS = 8  # Their hits are kept, so that a change of the filters does not scan the store again.
STRENGTH_STEPS = 10_000  # Strengths are rounded down to so many steps, and a cut never parts two that are equal.
SIMILAR_RANKS = slice(4, 60)  # The cut of a picture is at the largest drop in strength among these.
BOX = pa.list_(pa.float32())

Strengths = NDArray[np.float64]


@dataclass(frozen=True)
class Ranking:
    """The rows that a search has found, strongest first. It also has those that the filters leave out, to count."""

    keys: Indices
    strengths: Strengths
    boxes: pa.ChunkedArray
    is_text: bool
    default_cut: float
    is_scanned: bool  # Whether every row was checked, so that none above the default cut is missing.


class Rankings:
    """Searches a site's store for the browsing page. Threads may share one."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._text_hits = lru_cache(CACHED_TEXTS)(self._find_text)

    def rank(self, query: Like, filters: Sequence[ColumnFilter], *, check_all: bool) -> Ranking:
        """Ranks the rows nearest to the query, the nearest that pass the filters, and every match if that is cheap."""
        collection = self._site.collection
        store = collection.store.now()
        size = store.retrying(collection.size)
        is_small = size <= MAX_SCANNED_ROWS
        text = text_of(query)
        is_scanned = text is not None and (is_small or check_all)

        if text is not None:
            hits = self._text_hits(text, tuple(store.searched), exact=is_small, scan=is_scanned and size > NEAREST)
            default_cut = DEFAULT_MIN_PROBABILITY
        else:
            query = Like(list(embed_queries([query], store, lambda: self._site.model)))  # An upload is encoded once.
            hits = _ranked(self._site.searcher.search(query, NEAREST, exact=is_small), "score")
            default_cut = _cut_at_largest_drop(_in_steps(hits["strength"]))
        if filters and size > NEAREST:
            filtered = self._site.searcher.search(query, NEAREST, partial(collection.selection, filters), is_small)
            hits = pa.concat_tables([hits, _ranked(filtered, "score" if text is None else "probability")])

        _, first_sightings = np.unique(hits["key"].to_numpy(), return_index=True)
        hits = hits.take(np.sort(first_sightings)).sort_by([("strength", "descending")])
        strengths = _in_steps(hits["strength"])
        return Ranking(hits["key"].to_numpy(), strengths, hits["box"], text is not None, default_cut, is_scanned)

    def _find_text(self, text: str, _files: tuple[Part, ...], *, exact: bool, scan: bool) -> pa.Table:
        """Returns the hits of a text in the whole store. The files are part of the cache's key."""
        searcher = self._site.searcher
        tables = [searcher.search(Text(text), NEAREST, exact=exact)]
        if scan:
            tables.append(searcher.all_matches(text))
        return pa.concat_tables(_ranked(hits, "probability") for hits in tables)


def _ranked(hits: pa.Table, strength_column: str) -> pa.Table:
    """Returns the key, strength and box of each hit."""
    if "box" not in hits.column_names:
        hits = with_columns(hits, box=pa.nulls(len(hits), BOX))
    strengths = hits[strength_column].cast(pa.float64())
    return pa.table({"key": hashes(hits["uri"].to_pylist()), "strength": strengths, "box": hits["box"].cast(BOX)})


def _in_steps(strengths: pa.ChunkedArray) -> Strengths:
    return np.asarray(np.floor(strengths.to_numpy() * STRENGTH_STEPS) / STRENGTH_STEPS)


def _cut_at_largest_drop(strengths: Strengths) -> float:
    """Returns the strength after which the likeness to a picture falls most. Among very few rows, all are kept."""
    nearer_half = strengths[: len(strengths) // 2]  # The least similar rows lie far apart too.
    candidates = nearer_half[SIMILAR_RANKS]
    if len(candidates) < 2:
        return float(strengths.min(initial=1))
    drops = -np.diff(candidates)
    return float(candidates[drops.argmax()])
