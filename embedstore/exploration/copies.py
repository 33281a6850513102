"""Confirms on the pixels which candidates are copies, and of which better image."""

import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from PIL import Image

from embedstore.exploration.near_duplicates import connected_groups
from embedstore.formats.store.identity import is_stand_in
from embedstore.images.decode import Undecodable
from embedstore.images.same_picture import comparable_picture, is_same_picture
from embedstore.resources import usable_cores
from embedstore.sources.fetch import fetch
from embedstore.vectors import Indices

CACHED_PICTURES = 64  # of up to 3 MB each
MAX_COMPARISONS = 8  # of one image with better ones


def read_unchanged(images: pa.Table, rows: Indices) -> Iterator[tuple[int, bytes]]:
    """Yields each of these rows with its file's bytes, if they can be read and are still those that were encoded.

    The bytes of an image that was imported without being read are taken on trust.
    """
    wanted = images.select(["uri", "content_hash"]).take(rows).to_pydict()
    positions = {uri: position for position, uri in enumerate(wanted["uri"])}
    for uri, data in fetch(positions):
        content_hash = wanted["content_hash"][positions[uri]]
        if is_stand_in(content_hash) or hashlib.sha256(data).hexdigest() == content_hash:
            yield int(rows[positions[uri]]), data


def confirm_copies(images: pa.Table, pairs: Indices) -> tuple[Indices, int]:
    """Returns for each image the row of the better image that it is a copy of, or its own row.

    `images` are sorted with the best first, and `pairs` are [pairs, 2] candidates. Also returns how many of those
    could not be read. An image is compared with the original itself, so copies never form a chain.
    """
    originals = np.arange(len(images))
    better_partners = defaultdict(list)
    for better, worse in np.unique(np.sort(pairs, axis=1), axis=0).tolist():
        better_partners[worse].append(better)
    candidates = np.unique(pairs)
    families = defaultdict(list)  # the candidates that pairs connect, each list with the best first
    for row, family in zip(candidates.tolist(), connected_groups(len(images), pairs)[candidates].tolist(), strict=True):
        families[family].append(row)

    with tempfile.TemporaryFile() as spool, ThreadPoolExecutor(usable_cores(), "compare") as threads:
        pictures = SpooledPictures(spool, images, candidates)

        def settle(family: list[int]) -> None:
            kept: list[int] = []
            for row in family:
                # The originals of its partners are the likeliest, and then the best others of the family.
                likeliest = [int(originals[partner]) for partner in better_partners[row]] + kept[:MAX_COMPARISONS]
                compared = list(dict.fromkeys(likeliest))[:MAX_COMPARISONS]
                originals[row] = next((other for other in compared if pictures.are_same(other, row)), row)
                if originals[row] == row:
                    kept.append(row)

        list(threads.map(settle, families.values()))
    return originals, len(candidates) - pictures.count


class SpooledPictures:
    """The candidates' files, copied into a temporary file so that each container is gone through only once."""

    def __init__(self, spool: BinaryIO, images: pa.Table, rows: Indices) -> None:
        self._spool = spool
        self._widths = images["width"].to_numpy()
        self._heights = images["height"].to_numpy()
        self._spans: dict[int, tuple[int, int]] = {}  # by row: the length and the offset
        for row, data in read_unchanged(images, rows):
            self._spans[row] = len(data), spool.tell()
            spool.write(data)
        spool.flush()
        self.count = len(self._spans)
        self._picture = lru_cache(CACHED_PICTURES)(self._decode)

    def are_same(self, row: int, other_row: int) -> bool:
        """Returns whether both can be read, and are one picture."""
        picture = self._picture(row)
        other = self._picture(other_row)
        return picture is not None and other is not None and is_same_picture(picture, other)

    def _decode(self, row: int) -> Image.Image | None:
        if row in self._spans:
            data = os.pread(self._spool.fileno(), *self._spans[row])
            with suppress(Undecodable):
                return comparable_picture(data, int(self._widths[row]), int(self._heights[row]))
        return None
