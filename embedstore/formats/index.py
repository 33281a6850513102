"""Reads and writes the INDEX folder.

`classes.parquet` holds the whole index. `index.faiss` is derived from it, for other programs to search.
"""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError
from embedstore.formats.example_classes import ExampleClasses
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.layer_classifier import LayerClassifier
from embedstore.formats.store.labels import LABEL
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import nfc_column
from embedstore.formats.tree import Tree
from embedstore.storage.locations import Location, absolute, listed, storage_for
from embedstore.tables.parquet import parse_parquet, serialise
from embedstore.vectors import Vectors, from_column, to_column, unit


class Example(NamedTuple):
    """A labelled image that shaped an index, and the answer that it gets from one fitted without it."""

    label: str
    by_user: bool
    prediction: str
    accepted: bool


class NoneRule(NamedTuple):
    """The rule for "none of these": an image is of no class if its open-set score is below `threshold`.

    classification/open_set.py computes the score.
    """

    temperature: float  # the model's own, which `calibrate` leaves alone
    weight: float
    default_threshold: float  # the threshold without labels
    threshold: float  # as any labels have adjusted it
    contrast: float = 0.0  # the weight of the classes' mean logit, which is subtracted. Earlier releases had none.


class Complement(NamedTuple):
    """What a negated class such as "a street without cars" is made of: the text prototypes of the things it names."""

    absent: Vectors  # [things, dim]
    subject: Vectors | None  # [dim]. "No cars" has none.


@dataclass(frozen=True)
class Index:
    """A classifier: a prototype for each class, and all that labels have taught it."""

    space: Space
    ids: list[str]
    names: list[str]
    prototypes: Vectors  # [rows, dim]
    bias: Vectors  # [rows]
    background: NDArray[np.bool_]  # [rows]: not a class, but something that none of the classes is
    templates: list[str]
    temperature: float  # logit = score / temperature
    min_probability: float = 0.0
    # Content hashes of the images whose labels shaped the prototypes, and the temperature and threshold.
    refined_on: frozenset[str] = frozenset()
    calibrated_on: frozenset[str] = frozenset()
    examples: Mapping[str, Example] = field(default_factory=dict)  # by content hash. The first release kept none.
    # Of a refined index: the weights [rows, dim] and biases [rows] of the logits that every round starts from.
    unrefined: tuple[Vectors, Vectors] | None = None
    vocabulary: Vectors | None = None  # [words, dim] that tags are scored against. The first release kept none.
    approximate: bool = False  # the prototypes are those of build-prototypes --fast
    tree: Tree = field(default_factory=Tree)
    none_rule: NoneRule | None = None
    allow_none: bool = False  # otherwise the rule only gives a hint
    question: str = LABEL  # the store's column that holds the labels for these classes
    suggested: frozenset[str] = frozenset()  # those of the examples that were picked, and so are no random sample
    # By row, for each negated class and each background that was added for one. These rows are no text's prototype.
    complements: Mapping[int, Complement] = field(default_factory=dict)
    example_classes: ExampleClasses | None = None  # these rows are no text's prototype either
    # For images that have a middle-layer vector, this replaces the prototypes, bias, temperature and threshold.
    layered: LayerClassifier | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)  # by id, so that the classes can be built again
    keywords: Mapping[str, list[str]] = field(default_factory=dict)  # by id: what `discover` saw in each group
    checksum: str = ""  # of the file that it was read from

    @property
    def class_names(self) -> dict[str, str]:
        """The names of the classes by id, without the background rows."""
        rows = zip(self.ids, self.names, self.background, strict=True)
        return {class_id: name for class_id, name, is_background in rows if not is_background}

    @property
    def all_names(self) -> dict[str, str]:
        """The names of the classes by id, including the inner classes of a tree, which a label may name too."""
        return {**self.tree.names, **self.class_names}

    @property
    def text_prototypes(self) -> Vectors:
        """The prototypes as they were before any `refine`, of unit length."""
        if self.unrefined:
            weights, _ = self.unrefined
            return unit(weights)
        return unit(self.prototypes)

    @property
    def main_classifier(self) -> "Index | LayerClassifier":
        """The holder of the prototypes, bias, temperature and threshold that apply to an image with a layer vector."""
        return self.layered or self

    @property
    def fitted_on(self) -> frozenset[str]:
        """The content hashes of all images whose labels shaped the index."""
        return self.refined_on | self.calibrated_on

    @property
    def class_ids(self) -> list[str]:
        return list(self.class_names)


def is_index(root: str) -> bool:
    return storage_for(root).exists(f"{root}/classes.parquet")


def read_index(location: Location, store: Snapshot | None = None) -> Index:
    """Reads an index. If a store is given, both must be of one model."""
    root = absolute(location)
    if not is_index(root):
        raise EmbedstoreError(f"{location} is not an index: it has no classes.parquet. Run build-prototypes first.")
    file = f"{root}/classes.parquet"
    data = storage_for(root).read(file)
    table = parse_parquet(data, file, fix="Build the index again.")
    space, footer = read_footer(table.schema, "index", file)
    if store:
        store.space.require(space, ours=store.root, theirs=root, fix=f"Rebuild it with --store {store.root}.")

    examples = json.loads(footer.get("examples", "{}"))
    none_rule = json.loads(footer.get("none_rule", "null"))
    unrefined = None
    if "unrefined_bias" in table.column_names:
        unrefined = from_column(table["unrefined_weights"]), table["unrefined_bias"].to_numpy()
    return Index(
        space,
        ids=nfc_column(table["id"]).to_pylist(),
        names=table["name"].to_pylist(),
        prototypes=from_column(table["prototype"]),
        bias=table["bias"].to_numpy(),
        background=table["background"].to_numpy(),
        templates=json.loads(footer["templates"]),
        temperature=float(footer["temperature"]),
        min_probability=float(footer["min_probability"]),
        refined_on=frozenset(footer["refined_on"].split()),
        calibrated_on=frozenset(footer["calibrated_on"].split()),
        examples={content_hash: Example(*fields) for content_hash, fields in examples.items()},
        unrefined=unrefined,
        vocabulary=_decode_vocabulary(footer.get("vocabulary", ""), space.dimension),
        approximate=footer.get("ensemble") == "approximate",
        tree=Tree.of(footer),
        none_rule=NoneRule(*none_rule) if none_rule else None,
        allow_none=footer.get("allow_none") == "true",
        question=footer.get("question", LABEL),
        suggested=frozenset(footer.get("suggested", "").split()),
        complements=_decode_complements(footer.get("complements", "{}")),
        example_classes=ExampleClasses.of(table, footer),
        layered=LayerClassifier.of(table, footer),
        descriptions=json.loads(footer.get("descriptions", "{}")),
        keywords=json.loads(footer.get("keywords", "{}")),
        checksum=hashlib.sha256(data).hexdigest(),
    )


def open_with_index(store: Location, index: Location) -> tuple[Snapshot, Index]:
    """Opens a store and an index. The store's `label` is the column of the index's question."""
    opened_store = Snapshot.open(store)
    opened_index = read_index(index, opened_store)
    return opened_store.asking(opened_index.question), opened_index


def read_indexes(locations: Location | Sequence[Location], store: Snapshot | None = None) -> list[Index]:
    """Reads one or more indexes, which must be of one model and must each answer a different question."""
    locations = listed(locations)
    if not locations:
        raise EmbedstoreError("No index is given.")
    indexes: list[Index] = []
    for location in locations:
        index = read_index(location, store)
        if indexes:
            fix = "Build both with one model."
            indexes[0].space.require(index.space, ours=str(locations[0]), theirs=str(location), fix=fix)
        if any(other.question.lower() == index.question.lower() for other in indexes):
            fix = "Give each its own with: build-prototypes --question NAME"
            raise EmbedstoreError(f"Two of the indexes answer the question {index.question!r}. {fix}")
        indexes.append(index)
    return indexes


def write_index(index: Index, location: Location) -> None:
    """Writes both files of an index, in place of any that are there."""
    from embedstore.faiss_library import faiss

    table = _classes_table(index)
    faiss_index = faiss.IndexFlatIP(index.space.dimension)
    faiss_index.add(index.prototypes)

    root = absolute(location)
    storage = storage_for(root)
    # classes.parquet is published last, and is all that we read: a crash in between leaves the old index in force.
    with storage.writing(f"{root}/classes.parquet") as classes_file:
        classes_file.write(serialise(table))
        classes_file.flush()
        with storage.writing(f"{root}/index.faiss") as faiss_file:
            faiss_file.write(faiss.serialize_index(faiss_index).tobytes())


def _classes_table(index: Index) -> pa.Table:
    """Returns the contents of `classes.parquet`: a row for each prototype, and everything else in the footer."""
    footer = write_footer(
        "index",
        index.space,
        templates=json.dumps(index.templates),
        ensemble="approximate" if index.approximate else "exact",
        temperature=str(index.temperature),
        min_probability=str(index.min_probability),
        refined_on=" ".join(sorted(index.refined_on)),
        calibrated_on=" ".join(sorted(index.calibrated_on)),
        examples=json.dumps(index.examples),
        vocabulary=_encode_vocabulary(index.vocabulary),
        none_rule=json.dumps(index.none_rule),
        allow_none=json.dumps(index.allow_none),
        question=index.question,
        suggested=" ".join(sorted(index.suggested)),
        complements=_encode_complements(index.complements),
        descriptions=json.dumps(index.descriptions),
        keywords=json.dumps(index.keywords),
        **index.tree.footer(),
    )
    columns = {
        "id": pa.array(index.ids, pa.string()),
        "name": pa.array(index.names, pa.string()),
        "prototype": to_column(index.prototypes),
        "bias": pa.array(index.bias, pa.float32()),
        "background": pa.array(index.background, pa.bool_()),
    }
    if index.unrefined:
        weights, bias = index.unrefined
        columns["unrefined_weights"] = to_column(weights)
        columns["unrefined_bias"] = pa.array(bias, pa.float32())
    if index.example_classes:
        columns |= index.example_classes.columns(len(index.ids))
        footer |= index.example_classes.footer()
    if index.layered:
        columns |= index.layered.columns()
        footer |= index.layered.footer()
    return pa.table(columns, metadata=footer)


def _encode_complements(complements: Mapping[int, Complement]) -> str:
    """Encodes the complements for the footer, as a JSON object with a key for each row."""
    records = {}
    for row, (absent, subject) in complements.items():
        records[row] = {"absent": absent.tolist(), "subject": None if subject is None else subject.tolist()}
    return json.dumps(records)


def _decode_complements(text: str) -> dict[int, Complement]:
    complements = {}
    for row, record in json.loads(text).items():
        subject = np.array(record["subject"], np.float32) if record["subject"] else None
        complements[int(row)] = Complement(np.array(record["absent"], np.float32), subject)
    return complements


def _encode_vocabulary(vocabulary: Vectors | None) -> str:
    """Encodes [words, dim] vectors for the footer, as little-endian float16 in base64."""
    if vocabulary is None:
        return ""
    return base64.b64encode(vocabulary.astype("<f2").data).decode()


def _decode_vocabulary(text: str, dimension: int) -> Vectors | None:
    values = np.frombuffer(base64.b64decode(text), "<f2")
    if not len(values):
        return None
    return values.reshape(-1, dimension).astype(np.float32)
