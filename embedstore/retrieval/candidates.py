"""The best rows of one segment: FAISS proposes candidates from its codes, and the true vectors rank them."""

import math

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.retrieval.segment import SearchParams, Segment, dots
from embedstore.vectors import Indices, Vectors

FEW_ROWS = 2000  # that are quicker to read than to look for
LIKE_AN_IMAGE = 0.5  # the cosine to some list's centre. A text's is under 0.35, and an image's over 0.6.


def candidates(
    segment: Segment,
    query: Vectors,
    k: int,
    allowed: NDArray[np.bool_] | None,
    *,
    filtered: bool = False,
    effort: SearchParams | None = None,
) -> tuple[Vectors, Indices]:
    """For one query [dim]: estimated scores and their rows, best first. The estimate is infinite if none was made."""
    count = len(segment) if allowed is None else int(np.count_nonzero(allowed))
    if segment.codes is None or (filtered and count <= FEW_ROWS):
        rows = np.arange(count) if allowed is None else np.flatnonzero(allowed)
        return np.full(count, np.inf, np.float32), rows
    rotated, lists = dots(segment.rotation, query)[None], segment.lists.nlist
    effort, more = effort or _effort_for(segment, rotated), max(1, k / 10)
    # A filter may leave only rows that lie far from the query, in lists that it would never probe.
    probes = lists if filtered else math.ceil(effort.probes * math.sqrt(more) * len(segment) / count)
    wanted = min(count, math.ceil(effort.candidates * more * (2 if filtered else 1)))
    bitmap = None if allowed is None else np.packbits(allowed, bitorder="little")
    selector = None if bitmap is None else faiss.IDSelectorBitmap(bitmap)
    for nprobe in (min(probes, lists), lists):
        options = faiss.SearchParametersIVF(nprobe=nprobe, sel=selector)
        [scores], [rows] = segment.lists.search(rotated, wanted, params=options)
        if np.count_nonzero(rows >= 0) >= min(k, count):
            break
    return scores[rows >= 0], rows[rows >= 0]


def _effort_for(segment: Segment, rotated: Vectors) -> SearchParams:
    """A text lies far from every image, so that its best rows are spread over many more lists."""
    nearest = segment.lists.quantizer.search(rotated, 1)[0].item()
    kind = "image" if nearest > LIKE_AN_IMAGE else "text"
    return segment.efforts.get(kind, SearchParams(segment.lists.nlist, 1000))
