"""Gives prototypes to the classes that are defined by example images.

Images are far nearer to each other than to any text, so the mean of the examples cannot compete with a text's
prototype. Instead, such a class gets a yes-or-no classifier, which is added to the prototypes of the texts that fit its
examples best. So it beats the texts only where that classifier says yes.
"""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedstore.classification.sampling import sample
from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.formats.example_classes import ExampleClasses
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.examples import fit_examples
from embedstore.learning.linear import Linear
from embedstore.models.loaded import BATCH_SIZE, LoadedModel
from embedstore.prompts.classes import Class
from embedstore.storage.locations import storage_for
from embedstore.vectors import Vectors, from_column

log = logging.getLogger(__name__)

MAX_COLLECTION_ROWS = 5000  # of the store, that the examples are contrasted with
WEIGHT = 3.0  # of the yes-or-no logits, where those of texts have a weight of 1

Encoded = dict[str, Vectors]  # a class's examples, by content hash


def with_example_classes(index: Index, classes: Sequence[Class], model: LoadedModel, store: Snapshot | None) -> Index:
    """Takes an index of the `classes` that have no examples, and returns it with all of them, in their order."""
    rows = [row for row, class_ in enumerate(classes) if class_.examples]
    encoded = [_encode(classes[row], model) for row in rows]
    content_hashes = _distinct_hashes([classes[row] for row in rows], encoded)
    examples = [np.stack(list(vectors.values())) for vectors in encoded]

    others = np.empty((0, index.space.dimension), np.float32)
    if store:
        collection = sample(store, MAX_COLLECTION_ROWS)
        is_other = [key not in content_hashes for key in collection["content_hash"].to_pylist()]
        others = from_column(collection["embedding"])[np.array(is_other, bool)]
    if len(rows) == 1 and not len(others):
        raise EmbedstoreError("The examples must be contrasted with other images, and the store has none.")

    yes_or_no = fit_examples(examples, others)
    example_classes = ExampleClasses(rows, yes_or_no.weights, yes_or_no.bias, content_hashes)
    scores = yes_or_no * (WEIGHT * index.temperature)
    if index.ids:
        scores = scores + _rivals(index, examples)
    return _with_rows(index, classes, example_classes, scores)


def _encode(class_: Class, model: LoadedModel) -> Encoded:
    """Encodes a class's examples. Those that cannot be used are skipped, unless that leaves none."""
    encoded = {}
    failures = []
    for start in range(0, len(class_.examples), BATCH_SIZE):
        data_by_uri = {}
        for uri in class_.examples[start : start + BATCH_SIZE]:
            try:
                data_by_uri[uri] = storage_for(uri).read(uri)
            except OSError as error:
                failures.append(f"{uri}: {first_line(error)}")
        vectors, _, errors = model.images(list(data_by_uri.values()))
        for position, (uri, data) in enumerate(data_by_uri.items()):
            if position in errors:
                failures.append(f"{uri}: {errors[position]}")
            else:
                encoded[hashlib.sha256(data).hexdigest()] = vectors[position]
    if not encoded:
        raise EmbedstoreError(f"No example of {class_.id!r} can be used: {a_few(failures, 2)}.")
    if failures:
        log.warning("%d examples of %r cannot be used: %s.", len(failures), class_.id, a_few(failures, 2))
    return encoded


def _distinct_hashes(classes: Sequence[Class], encoded: Sequence[Encoded]) -> frozenset[str]:
    """Returns the content hashes of all examples. Classes may share some, but two classes may not share all."""
    id_by_examples: dict[frozenset[str], str] = {}
    for class_, vectors in zip(classes, encoded, strict=True):
        first_id = id_by_examples.setdefault(frozenset(vectors), class_.id)
        if first_id != class_.id:
            raise EmbedstoreError(f"{first_id!r} and {class_.id!r} have the same examples. Give each its own.")
    return frozenset().union(*id_by_examples)


def _rivals(index: Index, examples: Sequence[Vectors]) -> Linear:
    """Returns for each class the mean of the rows of `index` that its examples would otherwise go to."""
    texts = Linear(index.prototypes, index.bias)
    best_rows = [texts(vectors).argmax(1) for vectors in examples]
    weights = np.stack([texts.weights[rows].mean(0) for rows in best_rows])
    bias = np.array([texts.bias[rows].mean() for rows in best_rows])
    return Linear(weights, bias)


def _with_rows(index: Index, classes: Sequence[Class], example_classes: ExampleClasses, scores: Linear) -> Index:
    """Inserts the rows of the example classes among those of the index."""
    rows = example_classes.rows
    ids = list(index.ids)
    names = list(index.names)
    for row in rows:
        ids.insert(row, classes[row].id)
        names.insert(row, "|".join(classes[row].names))
    text_rows = np.setdiff1d(np.arange(len(ids)), rows).tolist()
    positions = np.array(rows) - np.arange(len(rows))  # among the rows that the index has so far
    return replace(
        index,
        ids=ids,
        names=names,
        prototypes=np.insert(index.prototypes, positions, scores.weights, axis=0),
        bias=np.insert(index.bias, positions, scores.bias),
        background=np.insert(index.background, positions, False),
        complements={text_rows[row]: complement for row, complement in index.complements.items()},
        example_classes=example_classes,
        refined_on=example_classes.content_hashes,  # so that `evaluate` and `calibrate` leave the examples out
    )
