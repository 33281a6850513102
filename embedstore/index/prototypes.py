"""The INDEX folder. `classes.parquet` is the truth; `index.faiss` is made from it for other programs to search."""

import hashlib
import json
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError
from embedstore.footer import Space, read_footer, write_footer
from embedstore.parquet import parse_parquet, serialise
from embedstore.storage import Location, absolute, storage_for
from embedstore.store.reader import Store
from embedstore.store.sample import Labelled
from embedstore.vectors import Vectors, from_column, to_column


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
    fitted_on: dict[str, list[str]] = field(default_factory=dict)  # id -> content hashes of the rows that shaped it
    checksum: str = ""  # of the file that it was read from

    @property
    def class_ids(self) -> list[str]:
        return [class_id for class_id, background in zip(self.ids, self.background, strict=True) if not background]

    def also_fitted_on(self, rows: Labelled) -> "Index":
        """`rows.classes` are positions in `class_ids`."""
        ids, fitted = self.class_ids, {key: dict.fromkeys(contents) for key, contents in self.fitted_on.items()}
        for position, content in zip(rows.classes.tolist(), rows.content_hashes, strict=True):
            fitted.setdefault(ids[position], {})[content] = None
        return replace(self, fitted_on={key: list(contents) for key, contents in fitted.items()})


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
    ids = table["id"].to_pylist()
    return Index(
        space,
        ids,
        names=table["name"].to_pylist(),
        prototypes=from_column(table["prototype"]),
        bias=table["bias"].to_numpy(),
        background=table["background"].to_numpy(),
        templates=json.loads(footer["templates"]),
        temperature=float(footer["temperature"]),
        min_probability=float(footer["min_probability"]),
        fitted_on={key: rows for key, rows in zip(ids, table["fitted_on"].to_pylist(), strict=True) if rows},
        checksum=hashlib.sha256(data).hexdigest(),
    )


def write_index(index: Index, location: Location) -> None:
    import faiss

    footer = write_footer(
        "index",
        index.space,
        templates=json.dumps(index.templates),
        temperature=str(index.temperature),
        min_probability=str(index.min_probability),
    )
    columns = {
        "id": pa.array(index.ids, pa.string()),
        "name": pa.array(index.names, pa.string()),
        "prototype": to_column(index.prototypes),
        "bias": pa.array(index.bias, pa.float32()),
        "background": pa.array(index.background, pa.bool_()),
        "fitted_on": pa.array([index.fitted_on.get(key, []) for key in index.ids], pa.list_(pa.string())),
    }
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
