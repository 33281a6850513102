"""Images joined with their captions, and split into training and validation."""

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

VALIDATION_SHARE = 0.2
FEWEST_IMAGES = 10


@dataclass(frozen=True)
class Pairs:
    images: list[Item]  # no two with the same bytes, so that a copy cannot leak into validation
    content_hashes: list[str]
    captions: list[str]
    image_of: Indices  # [captions]
    captions_without_image: int
    images_without_caption: int

    def split(self, seed: int) -> tuple[Indices, Indices]:
        """The captions for training and for validation. All those of one image go to the same side."""
        order = np.random.default_rng(seed).permutation(len(self.images))
        is_held_out = np.isin(self.image_of, order[: round(VALIDATION_SHARE * len(order))])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def digest(self) -> str:
        lines = (f"{self.content_hashes[n]} {caption}" for n, caption in zip(self.image_of, self.captions, strict=True))
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def read_bytes(item: Item) -> bytes:
    return storage_for(item.uri).read(item.uri) if item.data is None else item.data


def read_pixels(items: Sequence[Item], preprocess: Preprocess, threads: ThreadPoolExecutor) -> Pixels:
    """[items, height, width, 3]"""
    return np.stack(list(threads.map(lambda item: decode(read_bytes(item), preprocess).pixels, items)))


def join(sources: Sequence[Source], captions: Sequence[tuple[str, str]], preprocess: Preprocess) -> Pairs:
    """A caption names its image by its path below the source, by its uri, or by an ending that only it has."""
    items = [entry for source in sources for entry in source.list() if isinstance(entry, Item)]
    paths = {nfc(item.path) for item in items}
    # A name may also have more folders than the image's path: `data/cats/1.jpg` means `cats/1.jpg`.
    endings = {name: [spelled(name).split("/", n)[-1] for n in range(9)] for name, _ in captions}
    short = {name: next(filter(paths.__contains__, each), name) for name, each in endings.items()}
    table = pa.table({key: pa.array([getattr(item, key) for item in items], pa.string()) for key in ("uri", "path")})
    named, texts, orphans = images_named({*short, *short.values()}, table, "image"), defaultdict(list), []
    for name, caption in captions:
        found = [items[n] for n in named.get(name) or named.get(short[name], [])]
        if len(found) > 1:
            raise EmbedstoreError(f"{name} could be {a_few([item.path for item in found])}. Give the whole path.")
        if found:
            texts[found[0]].append(caption)
        else:
            orphans.append(name)
    bare = [item.path for item in items if item not in texts and named_as_image(item.path)]

    with ThreadPoolExecutor() as threads:
        digests = dict(zip(texts, threads.map(lambda item: _digest_if_sound(item, preprocess), texts), strict=True))
    broken = [item for item, digest in digests.items() if digest is None]
    left_out = {"Captions without an image": orphans, "Images without a caption": bare}
    for what, names in (left_out | {"Images that cannot be decoded": [each.path for each in broken]}).items():
        if names:
            log.warning("%s: %d, such as %s.", what, len(names), a_few(dict.fromkeys(names)))

    sound = {digest: item for item, digest in digests.items() if digest}
    if len(sound) < FEWEST_IMAGES:
        raise EmbedstoreError(f"Only {len(sound)} images have a caption. Training needs {FEWEST_IMAGES} at the least.")
    number = {digest: n for n, digest in enumerate(sorted(sound))}  # so that no listing's order reaches the model
    rows = sorted((number[digest], text) for item, digest in digests.items() if digest for text in texts[item])
    return Pairs(
        images=[sound[digest] for digest in number],
        content_hashes=list(number),
        captions=[text for _, text in rows],
        image_of=np.array([n for n, _ in rows]),
        captions_without_image=len(orphans) + sum(len(texts[item]) for item in broken),
        images_without_caption=len(bare),
    )


def _digest_if_sound(item: Item, preprocess: Preprocess) -> str | None:
    try:
        decode(data := read_bytes(item), preprocess)
    except (OSError, Undecodable):
        return None
    return hashlib.sha256(data).hexdigest()
