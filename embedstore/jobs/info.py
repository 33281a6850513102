"""info: what a store or an index holds."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index, is_index, read_index
from embedstore.formats.store.reader import Store, parquet_files
from embedstore.retrieval.maintenance import SearchSummary, summarise
from embedstore.retrieval.segment import index_folders
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.parquet import read_parquet


@dataclass(frozen=True)
class StoreInfo:
    model: str
    revision: str | None
    space_id: str
    dimension: int
    images: int
    failures: int
    parts: int
    sources: dict[str, int]
    """Images by source, most first. `labels` and `encoders` likewise."""
    labels: dict[str, int]
    encoders: dict[str, int]
    search: SearchSummary | None = None
    """None if build-search has not been run."""
    columns: dict[str, str] = field(default_factory=dict)
    """The user's own, with their types."""
    regions: int = 0
    """The images that have regions."""


@dataclass(frozen=True)
class IndexInfo:
    model: str
    revision: str | None
    space_id: str
    dimension: int
    classes: list[str]
    backgrounds: list[str]
    templates: list[str]
    temperature: float
    min_probability: float
    fitted_on: int
    """The number of labelled images that shaped it."""
    approximate: bool = False
    """Whether it was built with --fast."""
    allow_none: bool = False
    question: str = "label"


def info(location: Location) -> StoreInfo | IndexInfo:
    """Describe a store or an index."""
    if store := Store.find(location):
        return _of_store(store)
    if is_index(absolute(location)):
        return _of_index(read_index(location))
    raise EmbedstoreError(f"{location} is neither a store nor an index: it has no embeddings/ and no classes.parquet.")


def _of_store(store: Store) -> StoreInfo:
    counts: dict[str, Counter[str]] = {"source": Counter(), "label": Counter(), "encoder": Counter()}
    for part in store.scan(list(counts)):
        for column, counter in counts.items():
            counter.update(dict(row.values() for row in part[column].drop_null().value_counts().to_pylist()))
    space = store.space
    failures = sum(len(read_parquet(file, ["uri"])) for file in parquet_files(f"{store.root}/failures"))
    return StoreInfo(
        *(space.model, space.revision, space.id, space.dimension),
        images=counts["source"].total(),
        failures=failures,
        parts=len(store.parts),
        sources=dict(counts["source"].most_common()),
        labels=dict(counts["label"].most_common()),
        encoders=dict(counts["encoder"].most_common()),
        columns={name: str(store.metadata.field(name).type) for name in store.users_columns},
        regions=sum(pc.sum(part[0]).as_py() for part in store.scan(["has_regions"])) if store.regions else 0,
        search=summarise(store) if any(storage_for(each).files_in(each) for each in index_folders(store)) else None,
    )


def _of_index(index: Index) -> IndexInfo:
    space = index.space
    return IndexInfo(
        *(space.model, space.revision, space.id, space.dimension),
        classes=index.class_ids,
        backgrounds=[name for name, background in zip(index.names, index.background, strict=True) if background],
        templates=index.templates,
        temperature=index.temperature,
        min_probability=index.min_probability,
        fitted_on=len(index.fitted_on),
        approximate=index.approximate,
        allow_none=index.allow_none,
        question=index.question,
    )
