"""The INDEX folder. `classes.parquet` is the truth; `index.faiss` is made from it for other programs to search."""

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
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.store.labels import LABEL
from embedstore.formats.store.reader import Store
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
    """An image is of no class if its `belonging` (see classification/open_set.py) is below `bar`."""

    temperature: float  # the model's own, which `calibrate` leaves alone
    weight: float
    usual_bar: float
    bar: float  # after any labels


@dataclass(frozen=True)
class Index:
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
    checksum: str = ""  # of the file that it was read from

    @property
    def class_names(self) -> dict[str, str]:
        return {key: name for key, name, other in zip(self.ids, self.names, self.background, strict=True) if not other}

    @property
    def all_names(self) -> dict[str, str]:
        """With the inner classes of a tree, which a label may name too."""
        return {**self.tree.names, **self.class_names}

    @property
    def text_prototypes(self) -> Vectors:
        """As they were before any `refine`, of unit length."""
        return unit(self.unrefined[0] if self.unrefined else self.prototypes)

    @property
    def fitted_on(self) -> frozenset[str]:
        return self.refined_on | self.calibrated_on

    @property
    def class_ids(self) -> list[str]:
        return list(self.class_names)


def is_index(root: str) -> bool:
    return storage_for(root).exists(f"{root}/classes.parquet")


def read_index(location: Location, store: Store | None = None) -> Index:
    """With a store, only if both are of one model."""
    if not is_index(root := absolute(location)):
        raise EmbedstoreError(f"{location} is not an index: it has no classes.parquet. Run build-prototypes first.")
    data = storage_for(root).read(file := f"{root}/classes.parquet")
    table = parse_parquet(data, file, fix="Build the index again.")
    space, footer = read_footer(table.schema, "index", file)
    if store:
        store.space.require(space, ours=store.root, theirs=root, fix=f"Rebuild it with --store {store.root}.")
    words = np.frombuffer(base64.b64decode(footer.get("vocabulary", "")), "<f2")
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
        examples={key: Example(*each) for key, each in json.loads(footer.get("examples", "{}")).items()},
        unrefined=(from_column(table["unrefined_weights"]), table["unrefined_bias"].to_numpy())
        if "unrefined_bias" in table.column_names
        else None,
        vocabulary=words.reshape(-1, space.dimension).astype(np.float32) if len(words) else None,
        approximate=footer.get("ensemble") == "approximate",
        tree=Tree.of(footer),
        none_rule=NoneRule(*rule) if (rule := json.loads(footer.get("none_rule", "null"))) else None,
        allow_none=footer.get("allow_none") == "true",
        question=footer.get("question", LABEL),
        suggested=frozenset(footer.get("suggested", "").split()),
        checksum=hashlib.sha256(data).hexdigest(),
    )


def open_with_index(store: Location, index: Location) -> tuple[Store, Index]:
    """The store, with the labels of the index's question, and the index."""
    opened = Store.open(store)
    classes = read_index(index, opened)
    return opened.asking(classes.question), classes


def read_indexes(locations: Location | Sequence[Location], store: Store | None = None) -> list[Index]:
    """One or more indexes of one model, each for a question of its own."""
    indexes: dict[str, Index] = {}
    places = listed(locations)
    if not places:
        raise EmbedstoreError("No index is given.")
    for location in places:
        index = read_index(location, store)
        first = next(iter(indexes.values()), index)
        first.space.require(index.space, ours=str(places[0]), theirs=str(location), fix="Build both with one model.")
        if index.question.lower() in indexes:
            fix = "Give each its own with: build-prototypes --question NAME"
            raise EmbedstoreError(f"Two of the indexes answer the question {index.question!r}. {fix}")
        indexes[index.question.lower()] = index
    return list(indexes.values())


def write_index(index: Index, location: Location) -> None:
    from embedstore.faiss_library import faiss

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
        vocabulary="" if index.vocabulary is None else base64.b64encode(index.vocabulary.astype("<f2").data).decode(),
        none_rule=json.dumps(index.none_rule),
        allow_none=json.dumps(index.allow_none),
        question=index.question,
        suggested=" ".join(sorted(index.suggested)),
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
        columns |= {"unrefined_weights": to_column(weights), "unrefined_bias": pa.array(bias, pa.float32())}
    flat = faiss.IndexFlatIP(index.space.dimension)
    flat.add(index.prototypes)

    root = absolute(location)
    storage = storage_for(root)
    # classes.parquet is published last, and is all that we read: a crash in between leaves the old index in force.
    with storage.writing(f"{root}/classes.parquet") as truth:
        truth.write(serialise(pa.table(columns, metadata=footer)))
        truth.flush()
        with storage.writing(f"{root}/index.faiss") as derived:
            derived.write(faiss.serialize_index(flat).tobytes())
