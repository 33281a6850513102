"""From what a user searches for to unit vectors."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.reader import Store
from embedstore.models.loaded import ImageInput, LoadedModel
from embedstore.sources.items import named_as_image
from embedstore.sources.names import images_named, spelled, spellings_of
from embedstore.storage.locations import absolute, storage_for
from embedstore.vectors import Vectors, unit

TEXT_WEIGHT = 3.0  # beside an image, whose scores spread three or four times as widely over a collection
UNLIKE_WEIGHT = 0.5

Example = ImageInput  # or a text, or a float vector [dim]


@dataclass(frozen=True)
class Like:
    """One query made of several examples: `Like(["a.jpg", "b.jpg", "at night"], unlike=["c.jpg"])`."""

    examples: Sequence[Example]
    unlike: Sequence[Example] = ()


Query = Example | Like


class Text(str):
    """A text, even if it ends in .jpg."""


class Named(str):
    """An image's name, even if it has no suffix."""


def likes_of(queries: Query | Iterable[Query]) -> list[Like]:
    likes = (each if isinstance(each, Like) else Like([each]) for each in _several(queries))
    return [Like(_several(each.examples), _several(each.unlike)) for each in likes]


def text_of(like: Like) -> str | None:
    """If it is one text and nothing else."""
    first = like.examples[0] if len(like.examples) == 1 and not like.unlike else None
    return first if isinstance(first, str) and not _is_name(first) else None


def embed_queries(likes: list[Like], store: Store, model: Callable[[], LoadedModel]) -> Vectors:
    """[queries, dim]. The model is asked for only if a text or a new image needs it."""
    groups = [group for like in likes for group in (like.examples, like.unlike)]
    vectors, are_texts = _embed([example for group in groups for example in group], store, model)
    weighted = np.split(
        vectors * np.where(are_texts, TEXT_WEIGHT, 1)[:, None], np.cumsum([len(group) for group in groups])
    )
    found = np.zeros((len(likes), store.space.dimension), np.float32)
    for n, (like, unlike) in enumerate(zip(weighted[:-1:2], weighted[1::2], strict=True)):
        if not len(like):
            raise EmbedstoreError(f"The query at position {n} has no example.")
        found[n] = like.mean(0) - (UNLIKE_WEIGHT * unlike.mean(0) if len(unlike) else 0)
    return unit(found)


def _several(given: Any) -> list[Any]:
    if isinstance(given, np.ndarray):
        return list(given) if given.ndim == 4 or (given.ndim == 2 and given.dtype.kind == "f") else [given]
    return [given] if isinstance(given, str | os.PathLike | bytes | Image.Image | Like) else list(given)


def _embed(examples: list[Any], store: Store, model: Callable[[], LoadedModel]) -> tuple[Vectors, list[bool]]:
    vectors = np.zeros((len(examples), store.space.dimension), np.float32)
    names = {os.fspath(each) for each in examples if _is_name(each)}
    stored, texts, images = _stored_vectors(names, store), dict[int, str](), dict[int, ImageInput]()
    for n, example in enumerate(examples):
        if _is_name(example) and os.fspath(example) in stored:
            vectors[n] = stored[os.fspath(example)]
        elif isinstance(example, str) and not _is_name(example):
            if not example.strip():
                raise EmbedstoreError("A text to search for is empty.")
            texts[n] = example
        elif isinstance(example, list | tuple) or (isinstance(example, np.ndarray) and example.ndim == 1):
            vectors[n] = _checked(example, store.space.dimension)
        else:
            images[n] = example
    if texts:
        vectors[list(texts)] = model().texts(list(texts.values()))
    if images:
        vectors[list(images)] = model().sound_images(list(images.values()))
    return vectors, [n in texts for n in range(len(examples))]


def _is_name(example: object) -> bool:
    if isinstance(example, str) and not isinstance(example, Named):
        return not isinstance(example, Text) and "." in example and named_as_image(example)
    return isinstance(example, Named | os.PathLike)


def _checked(given: Any, dimension: int) -> Vectors:
    with suppress(ValueError, TypeError):
        vector = np.asarray(given, np.float32)
        if vector.shape == (dimension,) and np.isfinite(vector).all() and vector.any():
            return unit(vector)
    raise EmbedstoreError(f"A query of length {len(given)} is not a vector of {dimension} finite numbers, not all 0.")


def _stored_vectors(names: set[str], store: Store) -> dict[str, Vectors]:
    """A file that exists is found by its uri, if it has not changed since. Any other name may be a path or a uri."""
    files = {name: storage_for("").stat(absolute(name)) for name in names if os.path.isfile(name)}
    asked, found = (
        {files[name][0] if name in files else name: name for name in names},
        defaultdict[str, list[Any]](list),
    )
    endings = "|".join(re.escape(each) for key in asked for each in spellings_of(spelled(key).rpartition("/")[2]))
    for part in store.parts if names else ():
        if pc.any(near := pc.match_substring_regex(store.read(part, ["uri"])["uri"], endings)).as_py():
            rows = store.read(part, ["uri", "path", "size", "version", "content_hash", "embedding"]).filter(near)
            for key, positions in images_named(asked, rows).items():
                found[asked[key]] += rows.take(positions).to_pylist()
    for name, named in found.items():
        if len({row["content_hash"] for row in named}) > 1:
            raise EmbedstoreError(f"{name} could be {a_few([row['uri'] for row in named])}. Give the whole uri.")
    return {
        name: np.array(row["embedding"], np.float32)
        for name, (row, *_) in found.items()
        if name not in files or files[name][1:] == (row["size"], row["version"])
    }
