"""info: describe what a store or an index of classes holds."""

from collections import Counter
from dataclasses import dataclass, field

import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index, is_index, read_index
from embedstore.formats.store.extras import LAYERS, REGIONS, Extra
from embedstore.formats.store.reader import Snapshot, parquet_files
from embedstore.retrieval.maintenance import SearchSummary, summarise_search_index
from embedstore.retrieval.segment import search_index_folders
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.parquet import read_parquet


@dataclass(frozen=True)
class StoreInfo:
    """What a store holds."""

    model: str
    revision: str | None
    space_id: str
    dimension: int
    images: int
    failures: int
    parts: int
    sources: dict[str, int]
    """The number of images from each source, most first. `labels` and `encoders` count likewise."""
    labels: dict[str, int]
    encoders: dict[str, int]
    search: SearchSummary | None = None
    """The state of the search index, or None if build-search has not been run."""
    columns: dict[str, str] = field(default_factory=dict)
    """The user's own columns, with their types."""
    regions: int = 0
    """The number of images that have regions."""
    layers: int = 0
    """The number of images that have a vector from the middle of the network."""


@dataclass(frozen=True)
class IndexInfo:
    """What an index of classes holds."""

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
    uses_layers: bool = False
    """Whether it has a second classifier, for images that have a vector from the middle of the network."""


def info(location: Location) -> StoreInfo | IndexInfo:
    """Describes a store, or an index of classes."""
    if store := Snapshot.find(location):
        return _describe_store(store)
    if is_index(absolute(location)):
        return _describe_index(read_index(location))
    raise EmbedstoreError(f"{location} is neither a store nor an index: it has no embeddings/ and no classes.parquet.")


def _describe_store(store: Snapshot) -> StoreInfo:
    """Counts what the store holds, in a scan of a few small columns."""
    counts: dict[str, Counter[str]] = {"source": Counter(), "label": Counter(), "encoder": Counter()}
    for part in store.scan(list(counts)):
        for column, counter in counts.items():
            for entry in part[column].drop_null().value_counts().to_pylist():
                counter[entry["values"]] += entry["counts"]
    failures = sum(len(read_parquet(file, ["uri"])) for file in parquet_files(f"{store.root}/failures"))

    has_search_index = any(storage_for(folder).files_in(folder) for folder in search_index_folders(store))

    space = store.space
    return StoreInfo(
        model=space.model,
        revision=space.revision,
        space_id=space.id,
        dimension=space.dimension,
        images=counts["source"].total(),
        failures=failures,
        parts=len(store.parts),
        sources=dict(counts["source"].most_common()),
        labels=dict(counts["label"].most_common()),
        encoders=dict(counts["encoder"].most_common()),
        columns={name: str(store.metadata.field(name).type) for name in store.user_columns},
        regions=_count_images_with(REGIONS, store),
        layers=_count_images_with(LAYERS, store),
        search=summarise_search_index(store) if has_search_index else None,
    )


def _count_images_with(extra: Extra, store: Snapshot) -> int:
    if not store.extra_files(extra):
        return 0
    return sum(pc.sum(part[extra.has_column]).as_py() for part in store.scan([extra.has_column]))


def _describe_index(index: Index) -> IndexInfo:
    space = index.space
    return IndexInfo(
        model=space.model,
        revision=space.revision,
        space_id=space.id,
        dimension=space.dimension,
        classes=index.class_ids,
        backgrounds=[name for name, background in zip(index.names, index.background, strict=True) if background],
        templates=index.templates,
        temperature=index.main_classifier.temperature,
        min_probability=index.main_classifier.min_probability,
        fitted_on=len(index.fitted_on),
        approximate=index.approximate,
        allow_none=index.allow_none,
        question=index.question,
        uses_layers=index.layered is not None,
    )
