"""Turns what a user searches for into unit vectors."""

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
from embedstore.formats.store.fragments import split_name
from embedstore.formats.store.reader import Snapshot
from embedstore.models.loaded import ImageInput, LoadedModel
from embedstore.prompts.negation import log_reading, parse_negation, unquoted
from embedstore.prompts.vocabulary import embed_vocabulary
from embedstore.sources.files import stat_source
from embedstore.sources.items import named_as_image
from embedstore.sources.names import images_named, spelled, spellings_of
from embedstore.storage.disk import without_change_time
from embedstore.storage.locations import absolute
from embedstore.vectors import Vectors, unit

TEXT_WEIGHT = 3.0  # Relative to an image, whose scores spread three or four times as widely over a collection.
UNLIKE_WEIGHT = 0.5  # The share of the `unlike` examples' mean that is subtracted from a query.
ABSENT_WEIGHT = 0.5  # In "a street without cars", the weight of the cars against the street.

Example = ImageInput  # or a text, or a float vector [dim]


@dataclass(frozen=True)
class Like:
    """One query made of several examples: `Like(["a.jpg", "b.jpg", "at night"], unlike=["c.jpg"])`."""

    examples: Sequence[Example]
    unlike: Sequence[Example] = ()


Query = Example | Like


class Text(str):
    """A text, even if it ends in .jpg."""


class ImageName(str):
    """An image's name, even if it has no suffix."""


def parse_queries(queries: Query | Iterable[Query]) -> list[Like]:
    """Returns one query or several as a list of `Like`, whose fields are lists."""
    likes = []
    for query in _as_list(queries):
        like = query if isinstance(query, Like) else Like([query])
        likes.append(Like(_as_list(like.examples), _as_list(like.unlike)))
    return likes


def text_of(like: Like) -> str | None:
    """Returns the query's text if it is one text and nothing else, and otherwise None."""
    if len(like.examples) != 1 or like.unlike:
        return None
    example = like.examples[0]
    if isinstance(example, str) and not _is_image_name(example):
        return example
    return None


def has_negation(like: Like) -> bool:
    """Says whether the query asks for something to be absent."""
    texts = [example for example in like.examples if isinstance(example, str) and not _is_image_name(example)]
    return any(map(parse_negation, texts))


def embed_queries(likes: list[Like], store: Snapshot, get_model: Callable[[], LoadedModel]) -> Vectors:
    """Returns unit vectors [queries, dim]. The model is asked for only if a text or a new image needs it."""
    examples: list[Example] = []
    for like in likes:
        examples.extend(like.examples)
        examples.extend(like.unlike)
    vectors, is_text = _embed_examples(examples, store, get_model)
    weighted = vectors * np.where(is_text, TEXT_WEIGHT, 1)[:, None]

    queries = np.zeros((len(likes), store.space.dimension), np.float32)
    end = 0
    for position, like in enumerate(likes):
        if not like.examples:
            raise EmbedstoreError(f"The query at position {position} has no example.")
        start = end
        unlike_start = start + len(like.examples)
        end = unlike_start + len(like.unlike)
        query = weighted[start:unlike_start].mean(0)
        if like.unlike:
            query = query - UNLIKE_WEIGHT * weighted[unlike_start:end].mean(0)
        queries[position] = query
    return unit(queries)


def _as_list(value: Any) -> list[Any]:
    """Wraps a single query or example in a list, and turns a collection of them into one."""
    if isinstance(value, np.ndarray):
        is_image_batch = value.ndim == 4
        is_vector_batch = value.ndim == 2 and value.dtype.kind == "f"
        return list(value) if is_image_batch or is_vector_batch else [value]
    if isinstance(value, str | os.PathLike | bytes | Image.Image | Like):
        return [value]
    return list(value)


def _embed_examples(
    examples: list[Any], store: Snapshot, get_model: Callable[[], LoadedModel]
) -> tuple[Vectors, list[bool]]:
    """Returns the examples' vectors, and which of them are texts. A stored image is not encoded again."""
    vectors = np.zeros((len(examples), store.space.dimension), np.float32)
    names = {os.fspath(example) for example in examples if _is_image_name(example)}
    stored = _stored_vectors(names, store)
    texts: dict[int, str] = {}
    images: dict[int, ImageInput] = {}
    for position, example in enumerate(examples):
        is_name = _is_image_name(example)
        if is_name and os.fspath(example) in stored:
            vectors[position] = stored[os.fspath(example)]
        elif isinstance(example, str) and not is_name:
            if not example.strip():
                raise EmbedstoreError("A text to search for is empty.")
            texts[position] = example
        elif isinstance(example, list | tuple) or (isinstance(example, np.ndarray) and example.ndim == 1):
            vectors[position] = _to_unit_vector(example, store.space.dimension)
        else:
            images[position] = example
    if texts:
        vectors[list(texts)] = _embed_texts(list(texts.values()), get_model())
    if images:
        vectors[list(images)] = get_model().images_or_raise(list(images.values()))
    return vectors, [position in texts for position in range(len(examples))]


def _embed_texts(texts: list[str], model: LoadedModel) -> Vectors:
    """Returns vectors [texts, dim]. That of a negation points from the absent things toward everyday things."""
    for text in dict.fromkeys(texts):
        log_reading(text)
    negations = {position: negation for position, text in enumerate(texts) if (negation := parse_negation(text))}
    plain = [position for position in range(len(texts)) if position not in negations]
    vectors = np.zeros((len(texts), model.checkpoint.dimension), np.float32)
    vectors[plain] = model.texts([unquoted(texts[position]) for position in plain])
    if not negations:
        return vectors

    everyday = embed_vocabulary(model.prompts).mean(0)
    for position, negation in negations.items():
        absent = model.texts([f"a photo of {thing}" for thing in negation.absent])
        vectors[position] = everyday - absent.mean(0)
        if negation.subject:
            vectors[position] = model.texts([negation.subject])[0] + ABSENT_WEIGHT * vectors[position]
    return vectors


def _is_image_name(example: object) -> bool:
    """Says whether the example names an image. A plain string does if it ends like an image or a fragment."""
    if isinstance(example, ImageName):
        return True
    if isinstance(example, Text):
        return False
    if isinstance(example, str):
        file, fragment = split_name(example)
        return "." in file and (bool(fragment) or named_as_image(file))
    return isinstance(example, os.PathLike)


def _to_unit_vector(numbers: Any, dimension: int) -> Vectors:
    """Checks a vector that the user gave, and scales it to length 1."""
    with suppress(ValueError, TypeError):
        vector = np.asarray(numbers, np.float32)
        if vector.shape == (dimension,) and np.isfinite(vector).all() and vector.any():
            return unit(vector)
    raise EmbedstoreError(f"A query of length {len(numbers)} is not a vector of {dimension} finite numbers, not all 0.")


def _stored_vectors(names: set[str], store: Snapshot) -> dict[str, Vectors]:
    """Returns the vectors of the named images that the store holds.

    A file that exists is found by its uri, if it has not changed since. Any other name may be a path or a uri.
    """
    if not names:
        return {}
    names_by_key = {}
    file_stamps = {}
    for name in names:
        if os.path.isfile(name):
            uri, size, version = stat_source(absolute(name))
            names_by_key[uri] = name
            # An earlier release's row has no change time.
            file_stamps[name] = [(size, version), (size, without_change_time(version))]
        else:
            names_by_key[name] = name

    vectors = {}
    for name, rows in _find_named_rows(names_by_key, store).items():
        if len({row["content_hash"] for row in rows}) > 1:
            uris = [row["uri"] for row in rows]
            raise EmbedstoreError(f"{name} could be {a_few(uris)}. Give the whole uri.")
        row = rows[0]
        if name not in file_stamps or (row["size"], row["version"]) in file_stamps[name]:
            vectors[name] = np.array(row["embedding"], np.float32)
    return vectors


def _find_named_rows(names_by_key: dict[str, str], store: Snapshot) -> dict[str, list[Any]]:
    """Looks up each key, which is a path or a uri, and returns its rows under the name that the user gave."""
    # A part's vectors are read only if one of its uris contains one of the file names.
    file_names: list[str] = []
    for key in names_by_key:
        file_names.extend(spellings_of(spelled(key).rpartition("/")[2]))
    pattern = "|".join(map(re.escape, file_names))

    rows_by_name: dict[str, list[Any]] = defaultdict(list)
    for part in store.parts:
        may_match = pc.match_substring_regex(store.read(part, ["uri"])["uri"], pattern)
        if not pc.any(may_match).as_py():
            continue
        rows = store.read(part, ["uri", "path", "size", "version", "content_hash", "embedding"]).filter(may_match)
        for key, positions in images_named(names_by_key, rows).items():
            rows_by_name[names_by_key[key]] += rows.take(positions).to_pylist()
    return rows_by_name
