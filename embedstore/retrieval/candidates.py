"""Asks FAISS for the rows of one segment that may be nearest to a query. Their true vectors rank them later."""

import math

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.retrieval.segment import TUNED_K, SearchParams, Segment, dot_products
from embedstore.vectors import Indices, Vectors

MAX_ROWS_TO_READ = 2000  # If a filter leaves no more rows than this, reading them all is quicker than a search.
MIN_IMAGE_COSINE = 0.5  # To the nearest list's centre. A text's is under 0.35, and an image's over 0.6.
UNTUNED_CANDIDATES = 1000  # For a kind of query that the segment was not tuned on.


def find_candidates(
    segment: Segment,
    query: Vectors,
    k: int,
    allowed: NDArray[np.bool_] | None,
    *,
    filtered: bool = False,
    params: SearchParams | None = None,
) -> tuple[Vectors, Indices]:
    """Returns estimated scores and their rows for one query [dim], best first.

    `allowed` masks the segment's rows, and `filtered` says whether a user's condition shaped that mask. If the rows
    are few, all of them are returned, and their estimates are infinite.
    """
    row_count = len(segment) if allowed is None else int(np.count_nonzero(allowed))
    if segment.codes is None or (filtered and row_count <= MAX_ROWS_TO_READ):
        rows = np.arange(row_count) if allowed is None else np.flatnonzero(allowed)
        return np.full(row_count, np.inf, np.float32), rows

    rotated = dot_products(segment.rotation, query)[None]  # [1, dim]
    params = params or _params_for(segment, rotated)
    list_count = segment.lists.nlist
    scale = max(1, k / TUNED_K)
    if filtered:
        # A filter may leave only rows that lie far from the query, in lists that it would never probe.
        probes = list_count
        wanted = math.ceil(params.candidates * scale * 2)
    else:
        probes = math.ceil(params.probes * math.sqrt(scale) * len(segment) / row_count)
        wanted = math.ceil(params.candidates * scale)

    selector = None
    if allowed is not None:
        bitmap = np.packbits(allowed, bitorder="little")  # It must stay alive while FAISS uses the selector.
        selector = faiss.IDSelectorBitmap(bitmap)

    # If the nearest lists hold fewer than k rows, the second round probes all of them.
    for nprobe in (min(probes, list_count), list_count):
        options = faiss.SearchParametersIVF(nprobe=nprobe, sel=selector)
        [scores], [rows] = segment.lists.search(rotated, min(row_count, wanted), params=options)
        is_row = rows >= 0  # FAISS pads with -1.
        if np.count_nonzero(is_row) >= min(k, row_count):
            break
    return scores[is_row], rows[is_row]


def _params_for(segment: Segment, rotated: Vectors) -> SearchParams:
    """Returns the parameters for an image or for a text, whichever the query resembles.

    A text lies far from every image, so its best rows are spread over many more lists.
    """
    cosine, _ = segment.lists.quantizer.search(rotated, 1)
    kind = "image" if cosine.item() > MIN_IMAGE_COSINE else "text"
    return segment.search_params.get(kind, SearchParams(segment.lists.nlist, UNTUNED_CANDIDATES))
