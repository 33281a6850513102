"""Finds the pairs of images whose perceptual hashes are close."""

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.vectors import Indices

MAX_DIFFERING_BITS = 12  # copies of photos differ in up to 3, and copies of small or flat images in more
NEIGHBOURS = 4  # that each image is paired with, at most
MAX_EXACT_ROWS = 30_000  # up to so many rows, every pair is compared
SORTINGS = 12  # past that, the hashes are sorted so many times, each time with their bits in another order
WINDOW = 8  # and each is compared with so many that follow it
MAX_SORTED_BITS = 6  # the limit there, since a million hashes have many that are close by chance


def close_hash_pairs(hashes: NDArray[np.int64]) -> Indices:
    """Returns [pairs, 2] positions of hashes that differ in few bits."""
    if len(hashes) < 2:
        return np.empty((0, 2), np.int64)
    codes = np.ascontiguousarray(hashes).view(np.uint8).reshape(-1, 8)
    if len(hashes) > MAX_EXACT_ROWS:
        return _pairs_by_sorting(hashes, codes)
    index = faiss.IndexBinaryFlat(64)
    index.add(codes)
    distances, neighbours = index.search(codes, min(NEIGHBOURS + 1, len(codes)))
    rows, ranks = np.nonzero(distances <= MAX_DIFFERING_BITS)
    return np.column_stack([rows, neighbours[rows, ranks]])


def _pairs_by_sorting(hashes: NDArray[np.int64], codes: NDArray[np.uint8]) -> Indices:
    """Two hashes that differ in few bits sort close together whenever those bits come late."""
    random = np.random.default_rng(0)
    bits = np.unpackbits(codes, axis=1)
    pairs = []
    for _ in range(SORTINGS):
        keys = np.packbits(np.take(bits, random.permutation(64), axis=1), axis=1).view(np.uint64).ravel()
        order = np.argsort(keys)
        in_order = hashes[order]
        is_paired = np.zeros(len(hashes), bool)  # one pair a sorting is enough to link a crowd of copies
        for offset in range(1, WINDOW + 1):
            is_close = np.bitwise_count(in_order[:-offset] ^ in_order[offset:]) <= MAX_SORTED_BITS
            firsts = np.flatnonzero(is_close & ~is_paired[:-offset])
            is_paired[firsts] = True
            pairs.append(np.column_stack([order[firsts], order[firsts + offset]]))
    return np.concatenate(pairs)
