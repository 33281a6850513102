"""Finds the vectors and the tables among the files that the user named, and pairs them up row by row."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.importing.matrices import Matrix, NpyMatrix, ParquetMatrix, vector_columns
from embedstore.encoding.importing.members import Members
from embedstore.encoding.importing.path_tables import PathTable
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.value_types import stacked
from embedstore.sources.columns import ColumnNames
from embedstore.sources.items import named_as_image, suffix
from embedstore.sources.source import Source, expand
from embedstore.storage.locations import absolute, storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.tables.reading import is_parquet, read_rows
from embedstore.vectors import Vectors, with_columns

CLIP_RETRIEVAL_VECTORS = re.compile(r"/img_emb_(\d+)\.npy$")
CLIP_RETRIEVAL_TABLE = re.compile(r"/metadata_(\d+)\.parquet$")
TABLE_SUFFIXES = ("parquet", "pq", "csv", "tsv", "txt", "jsonl", "ndjson", "xlsx", "xlsm")


class Batch(NamedTuple):
    """Some consecutive rows of a shard."""

    start: int  # the number of the first, from 0
    rows: pa.Table
    vectors: Vectors  # of unit length


@dataclass(frozen=True)
class Shard:
    """A table, and the files whose vectors are in the order of its rows."""

    table: PathTable
    matrices: Sequence[Matrix]
    bases: tuple[str, ...]  # the folders that a relative path may start from, the likeliest first
    members: Members | None = None  # of the archives that hold the images, if the user has named any

    def __post_init__(self) -> None:
        vector_count = sum(matrix.count for matrix in self.matrices)
        if vector_count != self.table.count:
            raise EmbedstoreError(
                f"{self.name} has {vector_count:,} vectors, but {self.table.file} has {self.table.count:,} rows. "
                "Expected one row for each vector, in the same order."
            )

    @property
    def name(self) -> str:
        """The files of the vectors, for a message."""
        files = [matrix.file for matrix in self.matrices]
        return files[0] if len(files) == 1 else a_few(files)

    def batches(self, *, only_paths: bool) -> Iterator[Batch]:
        """Yields the rows with their vectors. Raises an error at the first that lacks a path or a usable vector."""
        tables = self.table.batches(only_paths=only_paths)
        waiting: list[pa.Table] = []  # the rows that have been read ahead of their vectors
        start = 0
        for matrix in self.matrices:
            for numbers in matrix.batches():
                while sum(map(len, waiting)) < len(numbers):
                    waiting.append(next(tables))
                rows = stacked(waiting)
                waiting = [rows.slice(len(numbers))]
                batch = self._checked(Batch(start, rows.slice(0, len(numbers)), numbers), matrix.file)
                yield self._with_member_uris(batch)
                start += len(numbers)

    def _with_member_uris(self, batch: Batch) -> Batch:
        """Returns the batch with a uri in the place of each name, if the images lie in archives."""
        if not self.members:
            return batch
        uris = self.members.uris(batch.rows[self.table.path_heading])
        return batch._replace(rows=with_columns(batch.rows, **{self.table.path_heading: uris}))

    def _checked(self, batch: Batch, file: str) -> Batch:
        """Returns the batch with its vectors in float32 and scaled to unit length."""
        paths = batch.rows[self.table.path_heading]
        is_empty = np.asarray(pc.equal(pc.utf8_trim_whitespace(paths.fill_null("")), ""), bool)
        if is_empty.any():
            row = batch.start + is_empty.argmax() + 1
            raise EmbedstoreError(f"Row {row:,} of {self.table.file} names no image. Every vector needs a path.")

        with np.errstate(all="ignore"):
            vectors = batch.vectors.astype(np.float32)
            lengths = np.sqrt(np.einsum("rd,rd->r", vectors, vectors))
        is_usable = np.isfinite(lengths) & (lengths > 0)
        if not is_usable.all():
            position = int(is_usable.argmin())
            fault = "is all zeros" if lengths[position] == 0 else "has values that are not finite"
            image = f"{paths[position]} (row {batch.start + position + 1:,})"
            raise EmbedstoreError(f"In {file}, the vector of {image} {fault}. Encode it again, or take its row out.")
        vectors /= lengths[:, None]
        return batch._replace(vectors=vectors)


@dataclass(frozen=True)
class ShardFinder:
    """Opens the inputs of one import. Each is checked for its dimension and its number of rows."""

    dimension: int
    columns: ColumnNames
    vector_column: str | None
    archives: Sequence[Source]  # that hold the images, if the user has named any

    def find(self, locations: Sequence[str]) -> list[Shard]:
        """Returns the shards that have any row. The nth `.npy` file goes with the nth table, or all go with one."""
        names = [absolute(name) for location in locations for name in expand(location)]
        shards = []
        files = []
        for name in dict.fromkeys(names):
            if not storage_for(name).is_folder(name):
                files.append(name)
            elif clip_retrieval_shards := self._from_clip_retrieval(name):
                shards += clip_retrieval_shards
            else:
                raise EmbedstoreError(
                    f"{name} is a folder without img_emb/img_emb_*.npy, so clip-retrieval did not write it. "
                    f"Name the files themselves, such as '{name}/*.parquet'."
                )
        shards += self._from_files(files)
        if not any(shard.table.count for shard in shards):
            raise EmbedstoreError(f"There is no vector in {a_few(names) or 'an empty list of files'}.")
        members = Members(self.archives) if self.archives else None
        return [replace(shard, members=members) for shard in shards if shard.table.count]

    def _from_files(self, files: list[str]) -> list[Shard]:
        npy_files = [file for file in files if suffix(file) == "npy"]
        tables = [file for file in files if suffix(file) != "npy"]
        if unknown := [file for file in tables if suffix(file) not in TABLE_SUFFIXES]:
            raise EmbedstoreError(f"Cannot import {unknown[0]}. Expected .npy, .parquet, or a table of paths.")
        if not npy_files:
            return [self._from_parquet(file) for file in tables]
        if len(tables) == 1:
            return [self._from_npy(npy_files, tables[0], self.columns, _bases_of(tables[0]))]
        if len(tables) != len(npy_files):
            raise EmbedstoreError(
                f"There are {len(npy_files):,} .npy files and {len(tables):,} tables. Give a table of the images' "
                "paths for each file, or one for all, as in: embedstore import-vectors vectors.npy paths.csv"
            )
        pairs = zip(npy_files, tables, strict=True)
        return [self._from_npy([file], table, self.columns, _bases_of(table)) for file, table in pairs]

    def _from_parquet(self, file: str) -> Shard:
        if not is_parquet(file):
            raise EmbedstoreError(f"{file} holds no vectors. Name the .npy file that goes with it too.")
        read_parquet(file, [])  # for a clear error if the file is missing or damaged
        names = vector_columns(file, self.dimension, self.vector_column)
        table = PathTable(file, self.columns, without=names)
        return Shard(table, [ParquetMatrix(file, names[0], self.dimension)], _bases_of(file))

    def _from_npy(self, files: list[str], table: str, columns: ColumnNames, bases: tuple[str, ...]) -> Shard:
        matrices = [NpyMatrix(file, self.dimension) for file in files]
        return Shard(PathTable(table, columns), matrices, bases)

    def _from_clip_retrieval(self, folder: str) -> list[Shard]:
        """Opens the output of `clip-retrieval inference`. The captions' own vectors, in `text_emb/`, are not used."""
        npy_files = _numbered_files(f"{folder}/img_emb", CLIP_RETRIEVAL_VECTORS)
        if not npy_files:
            return []
        tables = _numbered_files(f"{folder}/metadata", CLIP_RETRIEVAL_TABLE)
        if unpaired := sorted(npy_files.keys() ^ tables.keys()):
            file = (npy_files | tables)[unpaired[0]]
            raise EmbedstoreError(f"{file} lacks its partner. Expected the same numbers in img_emb/ and metadata/.")

        bases = _bases_of(folder)  # its paths start from wherever it was run
        shards = []
        for number in sorted(npy_files):
            usual_column = "image_path" if self.archives else _clip_retrieval_path_column(tables[number])
            columns = replace(self.columns, path=self.columns.path or usual_column)
            shards.append(self._from_npy([npy_files[number]], tables[number], columns, bases))
        return shards


def _bases_of(location: str) -> tuple[str, ...]:
    """Returns the folder that holds a file or a folder, and the working directory."""
    return tuple(dict.fromkeys([location.rpartition("/")[0], os.getcwd()]))


def _numbered_files(folder: str, pattern: re.Pattern[str]) -> dict[int, str]:
    matches = (pattern.search(file) for file, _, _ in storage_for(folder).files_in(folder))
    return {int(match[1]): match.string for match in matches if match}


def _clip_retrieval_path_column(table: str) -> str:
    """Returns the column that says where the images are. For img2dataset's shards, `image_path` is only a key."""
    image_path, url = next(read_rows(table, [], [("image_path",), ("url",)]), ["", ""])
    return "url" if url and not named_as_image(image_path) else "image_path"
