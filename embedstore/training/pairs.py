"""Joins images with their captions, and splits them into training and validation."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.images.decode import Undecodable, decode
from embedstore.images.preprocess import Pixels, Preprocess
from embedstore.sources.items import Item, named_as_image
from embedstore.sources.names import images_named, spelled
from embedstore.sources.source import Source
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import nfc
from embedstore.vectors import Indices

log = logging.getLogger(__name__)

# The share of the images that is held out for validation.
VALIDATION_SHARE = 0.2

# The fewest images with a caption that training accepts. Two of ten are then held out.
MIN_IMAGES = 10

# How many folders a caption file may name in front of an image's path.
MAX_EXTRA_FOLDERS = 8


@dataclass(frozen=True)
class Pairs:
    """Holds the images and the captions of a run, and counts what could not be paired."""

    images: list[Item]  # no two have the same bytes, so that a copy cannot leak into validation
    content_hashes: list[str]  # [images]
    captions: list[str]
    image_of_caption: Indices  # [captions], each a position in `images`
    captions_without_image: int
    images_without_caption: int

    def split(self, seed: int) -> tuple[Indices, Indices]:
        """Returns the rows of `captions` for training and for validation. An image's captions stay together."""
        shuffled_images = np.random.default_rng(seed).permutation(len(self.images))
        held_out_count = round(VALIDATION_SHARE * len(self.images))
        is_held_out = np.isin(self.image_of_caption, shuffled_images[:held_out_count])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def digest(self) -> str:
        """Returns a hash of all the pairs, by which a resumed run knows that it has the same data."""
        pairs = zip(self.image_of_caption, self.captions, strict=True)
        lines = (f"{self.content_hashes[image]} {caption}" for image, caption in pairs)
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def read_pixels(items: Sequence[Item], preprocess: Preprocess, threads: ThreadPoolExecutor) -> Pixels:
    """Reads and decodes images in parallel, and returns [items, height, width, 3]."""

    def read_one(item: Item) -> Pixels:
        return decode(_read_bytes(item), preprocess).pixels

    return np.stack(list(threads.map(read_one, items)))


def pair_captions(sources: Sequence[Source], captions: Sequence[tuple[str, str]], preprocess: Preprocess) -> Pairs:
    """Pairs each `(image name, caption)` with an image of the sources, and warns about whatever is left over."""
    items: list[Item] = []
    for source in sources:
        items.extend(entry for entry in source.list() if isinstance(entry, Item))
    captions_by_item, unmatched_names = _match_captions(items, captions)
    uncaptioned = [item.path for item in items if item not in captions_by_item and named_as_image(item.path)]
    hash_by_item = _hash_decodable(list(captions_by_item), preprocess)
    undecodable = [item for item in captions_by_item if item not in hash_by_item]

    _warn_left_out("Captions without an image", unmatched_names)
    _warn_left_out("Images without a caption", uncaptioned)
    _warn_left_out("Images that cannot be decoded", [item.path for item in undecodable])

    item_by_hash = {content_hash: item for item, content_hash in hash_by_item.items()}  # copies become one image
    if len(item_by_hash) < MIN_IMAGES:
        raise EmbedstoreError(
            f"Only {len(item_by_hash)} images have a caption. Training needs {MIN_IMAGES} at the least."
        )

    # Images and captions are sorted, so that the order of a listing cannot affect the model.
    content_hashes = sorted(item_by_hash)
    position_by_hash = {content_hash: position for position, content_hash in enumerate(content_hashes)}
    rows: list[tuple[int, str]] = []
    for item, content_hash in hash_by_item.items():
        rows.extend((position_by_hash[content_hash], caption) for caption in captions_by_item[item])
    rows.sort()

    lost_captions = sum(len(captions_by_item[item]) for item in undecodable)
    return Pairs(
        images=[item_by_hash[content_hash] for content_hash in content_hashes],
        content_hashes=content_hashes,
        captions=[caption for _, caption in rows],
        image_of_caption=np.array([position for position, _ in rows]),
        captions_without_image=len(unmatched_names) + lost_captions,
        images_without_caption=len(uncaptioned),
    )


def _match_captions(items: list[Item], captions: Sequence[tuple[str, str]]) -> tuple[dict[Item, list[str]], list[str]]:
    """Returns the captions of each image, and the image name of each caption that matches no image.

    A caption names its image by its path below the source, by its uri, or by an ending that only that image has.
    """
    paths = {nfc(item.path) for item in items}
    short_names = {name: _without_extra_folders(name, paths) for name, _ in captions}
    table = pa.table(
        {
            "uri": pa.array([item.uri for item in items], pa.string()),
            "path": pa.array([item.path for item in items], pa.string()),
        }
    )
    rows_by_name = images_named({*short_names, *short_names.values()}, table, "image")

    captions_by_item = defaultdict(list)
    unmatched_names = []
    for name, caption in captions:
        rows = rows_by_name.get(name) or rows_by_name.get(short_names[name], [])
        matches = [items[row] for row in rows]
        if len(matches) > 1:
            raise EmbedstoreError(f"{name} could be {a_few([item.path for item in matches])}. Give the whole path.")
        if matches:
            captions_by_item[matches[0]].append(caption)
        else:
            unmatched_names.append(name)
    return dict(captions_by_item), unmatched_names


def _without_extra_folders(name: str, paths: set[str]) -> str:
    """Returns the longest ending of `name` that is one of `paths`, or else `name` itself.

    A name may have more folders than the image's path: `data/cats/1.jpg` means `cats/1.jpg`.
    """
    normalised = spelled(name)
    for dropped_folders in range(MAX_EXTRA_FOLDERS + 1):
        ending = normalised.split("/", dropped_folders)[-1]
        if ending in paths:
            return ending
    return name


def _hash_decodable(items: list[Item], preprocess: Preprocess) -> dict[Item, str]:
    """Returns the SHA-256 of each image that can be read and decoded. The others are left out."""

    def hash_one(item: Item) -> str | None:
        try:
            data = _read_bytes(item)
            decode(data, preprocess)
        except (OSError, Undecodable):
            return None
        return hashlib.sha256(data).hexdigest()

    with ThreadPoolExecutor() as threads:
        hashes = list(threads.map(hash_one, items))
    return {item: content_hash for item, content_hash in zip(items, hashes, strict=True) if content_hash}


def _read_bytes(item: Item) -> bytes:
    if item.data is not None:
        return item.data
    return storage_for(item.uri).read(item.uri)


def _warn_left_out(description: str, names: list[str]) -> None:
    if names:
        distinct_names = dict.fromkeys(names)
        log.warning("%s: %d, such as %s.", description, len(names), a_few(distinct_names))
