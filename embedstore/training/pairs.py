"""Images joined with their captions, and split into training and validation."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import storage_for
from embedstore.files.tables import typed_path
from embedstore.images.decode import Undecodable, decode
from embedstore.images.preprocess import Pixels, Preprocess
from embedstore.sources.items import Item, named_as_image
from embedstore.sources.source import Source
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
    by_name = defaultdict(list)
    for item in items:
        by_name[item.path.rpartition("/")[2]].append(item)
    exact = {name: item for item in items for name in (item.path, item.uri)}

    texts: dict[Item, list[str]] = defaultdict(list)
    orphans = []
    for image, caption in captions:
        name = typed_path(image)
        found = [exact[name]] if name in exact else _ending_alike(name, by_name[name.rpartition("/")[2]])
        if len(found) > 1:
            raise EmbedstoreError(f"{image} could be {a_few([item.path for item in found])}. Give the whole path.")
        if found:
            texts[found[0]].append(caption)
        else:
            orphans.append(image)
    bare = [item.path for item in items if item not in texts and named_as_image(item.path)]

    with ThreadPoolExecutor() as threads:
        digests = dict(zip(texts, threads.map(lambda item: _digest_if_sound(item, preprocess), texts), strict=True))
    broken = [item for item, digest in digests.items() if digest is None]
    for names, what in ((orphans, "Captions without an image"), (bare, "Images without a caption")):
        if names:
            log.warning("%s: %d, such as %s.", what, len(names), a_few(dict.fromkeys(names)))
    if broken:
        log.warning(
            "Images that cannot be decoded: %d, such as %s.", len(broken), a_few([each.path for each in broken])
        )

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


def _ending_alike(name: str, items: list[Item]) -> list[Item]:
    """`001.jpg` and `data/cats/001.jpg` may both mean `cats/001.jpg`, but `dogs/001.jpg` does not."""
    return [item for item in items if f"/{name}".endswith(f"/{item.path}") or f"/{item.path}".endswith(f"/{name}")]


def _digest_if_sound(item: Item, preprocess: Preprocess) -> str | None:
    try:
        decode(data := read_bytes(item), preprocess)
    except (OSError, Undecodable):
        return None
    return hashlib.sha256(data).hexdigest()
