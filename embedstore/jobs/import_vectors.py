"""import-vectors: makes or extends a store from vectors that another program made."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from embedstore.encoding.importing.appender import Appender
from embedstore.encoding.importing.places import Place, PlaceFinder, written_names
from embedstore.encoding.importing.shards import Shard, ShardFinder
from embedstore.encoding.importing.spot_check import SpotCheck
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.formats.store.restore import restore_work
from embedstore.models.checkpoint import checkpoint_for, open_checkpoint
from embedstore.models.family import Checkpoint
from embedstore.models.reference_encoder import ReferenceEncoder
from embedstore.sources.columns import ColumnNames
from embedstore.sources.source import Source, find_sources, kind_by_name
from embedstore.storage.locations import Location, absolute
from embedstore.tables.in_memory import TableInput, as_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportSummary:
    """What `import_vectors` did. Each row of the input is in exactly one of the first three counts."""

    imported: int
    unchanged: int
    """The images that the store had already. They keep their vectors, labels and columns."""
    repeated: int
    """The rows that name the same image as an earlier row."""
    checked: int
    """The images that were encoded, to compare their vectors with the imported ones."""
    unread: int
    """The imported images whose bytes were not read, so that the store does not know their SHA-256."""
    columns: list[str]
    """The attached columns, under the names that they have in the store."""


def import_vectors(
    files: TableInput | Sequence[TableInput],
    *,
    out: Location,
    model: Location | None = None,
    source: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    vector_column: str | None = None,
    read_files: bool = True,
    allow_unchecked: bool = False,
    device: str = "auto",
    progress: Progress | None = None,
) -> ImportSummary:
    """Adds vectors that `model` made to the store `out`, with their tables' labels and other columns.

    `files` are output folders of clip-retrieval, `.npy` files with tables of paths in the same order, or Parquet files
    and DataFrames with a column of vectors. `source` is the images' folder, if the paths do not lead there. It may
    also be a glob or a range of tar or zip files, whose members the table names, with or without their suffixes.

    Nothing is written unless every vector is sound, and a few images that are encoded again agree with theirs. If no
    image can be read, that is an error unless `allow_unchecked`. With `read_files`, each local file is read for its
    content hash. After an interrupt, the same call resumes.
    """
    inputs = as_files(files)
    root = absolute(out)
    folder, archives = _folder_or_archives(source)
    checkpoint = _checkpoint_of(root, model)
    finder = ShardFinder(checkpoint.dimension, ColumnNames(path_column, label_column), vector_column, archives)
    shards = finder.find([os.fspath(location) for location in inputs])

    spot_check = SpotCheck(shards)
    places = _survey(shards, spot_check, folder, progress)
    checked = spot_check.run(places, ReferenceEncoder(checkpoint, device), allow_unchecked=allow_unchecked)

    total = sum(shard.table.count for shard in shards)
    with writing(root, checkpoint.space) as writer:
        appender = Appender(writer, read_files=read_files)
        done = 0
        for shard, place in zip(shards, places, strict=True):
            for batch in shard.batches(only_paths=False):
                appender.add(batch, shard.table, place)
                done += len(batch.rows)
                if progress:
                    progress(done, total)
        appender.finish()
        if appender.counts["imported"] and writer.store.regions:
            log.warning("The imported images have no regions. The next encode-images reads them to make those.")
        restore_work(writer, fold)
    counts = appender.counts
    return ImportSummary(
        counts["imported"], counts["unchanged"], counts["repeated"], checked, counts["unread"], appender.columns
    )


def _folder_or_archives(source: Location | None) -> tuple[str | None, list[Source]]:
    """Returns the folder that the user has named, or else the archives. A folder need not exist yet."""
    if not source:
        return None, []
    if kind_by_name(os.fspath(source)) in ("tar", "zip"):
        return None, find_sources([source])
    if os.path.isfile(source):
        raise EmbedstoreError(f"--source is the file {source}. Expected the images' folder, or tar or zip files.")
    return absolute(source), []


def _checkpoint_of(root: str, model: Location | None) -> Checkpoint:
    """Opens the model of the vectors. There is no default, because only the user knows what made them."""
    if store := Snapshot.find(root):
        return checkpoint_for(store.space, model, holder=root, growing=True)
    if model is None:
        raise EmbedstoreError("A new store needs --model: the Hugging Face name or the folder of the vectors' model.")
    return open_checkpoint(os.fspath(model))


def _survey(shards: list[Shard], spot_check: SpotCheck, folder: str | None, progress: Progress | None) -> list[Place]:
    """Goes through every row before any is written, and returns the place of each shard's images."""
    place_finder = PlaceFinder(folder)
    total = sum(shard.table.count for shard in shards)
    done = 0
    for number, shard in enumerate(shards):
        for batch in shard.batches(only_paths=True):
            names = written_names(batch.rows[shard.table.path_heading])
            place_finder.note(shard, names)
            spot_check.note(number, batch, names)
            done += len(names)
            if progress:
                progress(done, total)
    return place_finder.places(shards)
