"""Checks a store against every rule of its format, and drops the files that break one."""

from contextlib import nullcontext
from dataclasses import dataclass

from embedstore.errors import Damaged, EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.formats.store.extras import EXTRAS
from embedstore.formats.store.faults import check_failures, check_part, check_tables, usual_space
from embedstore.formats.store.hash_index import HashIndex
from embedstore.formats.store.reader import Progress, parquet_files
from embedstore.formats.store.rows import FAILURES
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.storage.locations import Location, absolute
from embedstore.tables.parquet import read_parquet


@dataclass(frozen=True)
class Verification:
    """Says what a store holds, and which of its files are damaged."""

    parts: int
    images: int
    """The number of images in the sound parts."""
    faults: dict[str, str]
    """What is wrong, by file. Empty for a sound store."""


def verify(store: Location, *, drop: bool = False, progress: Progress | None = None) -> Verification:
    """Checks the whole store. With `drop`, empties each damaged part, so that the next run encodes its images again.

    Whatever can still be read of its labels and columns returns with them. Its bytes are kept in `STORE/dropped/`.
    """
    root = absolute(store)
    if not parquet_files(f"{root}/embeddings"):
        raise EmbedstoreError(f"{store} is not a store: it has no embeddings/*.parquet.")
    with lock_store(root) if drop else nullcontext() as lock:
        parts = parquet_files(f"{root}/embeddings")
        space = usual_space(root, parts)
        images, bad_parts = _check_parts(parts, space, progress)
        bad_failures = check_failures(f"{root}/failures")
        bad_sidecars = check_tables(f"{root}/metadata") | check_tables(f"{root}/departed")
        bad_extras: dict[str, str] = {}
        for extra in EXTRAS:
            bad_extras |= check_tables(f"{root}/{extra.folder}", extra.column)
        bad_changes = check_tables(f"{root}/history")

        if lock:
            with Writer(root, space, lock, check=False) as writer:
                for file in bad_extras:
                    writer.drop_sidecar(file, keep_copy=False)
                for file in bad_sidecars:
                    writer.drop_sidecar(file)
                for file in bad_changes:
                    writer.drop_change(file)
                for part in bad_parts:
                    writer.drop(parts.index(part))
                for file in bad_failures:
                    writer.write_failures(file, FAILURES.empty_table())
    return Verification(len(parts), images, bad_parts | bad_failures | bad_sidecars | bad_extras | bad_changes)


def _check_parts(parts: list[str], space: Space, progress: Progress | None) -> tuple[int, dict[str, str]]:
    """Returns the number of images in the sound parts, and what is wrong with each of the other parts."""
    seen = HashIndex()
    images = 0
    faults = {}
    for done, part in enumerate(parts, 1):
        try:
            images += check_part(read_parquet(part), part, space, seen)
        except Damaged as error:
            faults[part] = error.reason
        if progress:
            progress(done, len(parts))
    return images, faults
