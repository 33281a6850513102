"""Measures `import-vectors` on a million rows, from each kind of input.

The rows cycle through a few made-up photos, so that each has its true vector and the spot check does its real work.
Each row's file is a hard link, so reading the images costs their hashing but no disk.
"""

import argparse
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import embedstore
from embedstore.models.checkpoint import DEFAULT_MODEL
from embedstore.vectors import Vectors, to_column
from pipelines.bench.inputs import photo_like
from pipelines.bench.processes import Measured, compare, measure_command
from pipelines.report import machine

SCENES = 101  # a prime, so that evenly spaced rows show different ones
PHOTO_SIZE = (256, 256)  # as img2dataset saves them
FOLDER_FILES = 10_000
BLOCK_ROWS = 100_000

INPUTS = {
    "clip-retrieval's folder": ["embeddings"],
    "The same, with --no-read-files": ["embeddings", "--no-read-files"],
    ".npy with a CSV file": ["vectors.npy", "paths.csv"],
    "Parquet with a list column": ["vectors.parquet"],
}


def photo_path(row: int) -> str:
    return f"photos/{row // FOLDER_FILES:04}/{row:09}.jpg"


def write_photos(folder: Path, rows: int, model: str) -> Vectors:
    """Gives each row its file, and returns the vectors of the scenes."""
    scenes = [folder / f"scene-{number}.jpg" for number in range(SCENES)]
    for number, scene in enumerate(scenes):
        scene.write_bytes(photo_like(number, PHOTO_SIZE))
    for row in range(rows):
        file = folder / photo_path(row)
        if row % FOLDER_FILES == 0:
            file.parent.mkdir(parents=True)
        os.link(scenes[row % SCENES], file)
    return embedstore.Embedder(model).images(scenes)


def blocks(scene_vectors: Vectors, rows: int) -> Iterator[tuple[pa.Table, Vectors]]:
    """Yields the rows' table and vectors. A little noise makes the vectors as hard to compress as real ones."""
    random = np.random.default_rng(0)
    for start in range(0, rows, BLOCK_ROWS):
        numbers = np.arange(start, min(start + BLOCK_ROWS, rows))
        vectors = scene_vectors[numbers % SCENES]
        vectors += 1e-4 * random.standard_normal(vectors.shape, np.float32)
        paths = [photo_path(number) for number in numbers.tolist()]
        captions = [f"a made-up photo with the number {number}" for number in numbers.tolist()]
        yield pa.table({"image_path": paths, "caption": captions}), vectors


def write_inputs(folder: Path, rows: int, model: str) -> None:
    """Writes the same rows in each of the three forms."""
    for part in ("img_emb", "metadata"):
        (folder / "embeddings" / part).mkdir(parents=True)
    scene_vectors = write_photos(folder, rows, model)
    matrix = np.lib.format.open_memmap(folder / "vectors.npy", "w+", np.float32, (rows, scene_vectors.shape[1]))
    tables = []
    for number, (table, vectors) in enumerate(blocks(scene_vectors, rows)):
        np.save(folder / f"embeddings/img_emb/img_emb_{number}.npy", vectors.astype(np.float16))
        pq.write_table(table, folder / f"embeddings/metadata/metadata_{number}.parquet")
        matrix[number * BLOCK_ROWS :][: len(vectors)] = vectors
        tables.append(table)
    table = pa.concat_tables(tables)
    pyarrow.csv.write_csv(table, folder / "paths.csv")
    pq.write_table(table.append_column("embedding", to_column(matrix)), folder / "vectors.parquet")


def run_import(folder: Path, arguments: list[str], model: str) -> Measured:
    """Imports into a new store."""
    store = folder / "store"
    shutil.rmtree(store, ignore_errors=True)
    inputs = [argument if argument.startswith("--") else folder / argument for argument in arguments]
    return measure_command("import-vectors", *inputs, "--out", store, "--model", model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the inputs, which take 8 GB, and the store")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=1, help="0 only makes the inputs")
    parser.add_argument("--only", action="append", choices=INPUTS)
    options = parser.parse_args()
    if not options.folder.exists():
        write_inputs(options.folder, options.rows, options.model)
    if not options.rounds:
        return
    print(machine())
    names = options.only or INPUTS
    programs = {name: partial(run_import, options.folder, INPUTS[name], options.model) for name in names}
    compare("Input", programs, options.rounds)


if __name__ == "__main__":
    main()
