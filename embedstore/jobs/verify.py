"""verify: check every promise of the store format, and drop the parts that break one."""

from contextlib import nullcontext
from dataclasses import dataclass

from embedstore.errors import Damaged, EmbedstoreError
from embedstore.formats.store.faults import check_failures, check_part, check_tables, usual_space
from embedstore.formats.store.hash_index import HashIndex
from embedstore.formats.store.reader import Progress, parquet_files
from embedstore.formats.store.rows import FAILURES
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.storage.locations import Location, absolute
from embedstore.tables.parquet import read_parquet


@dataclass(frozen=True)
class Verification:
    parts: int
    images: int
    """In the parts that are sound."""
    faults: dict[str, str]
    """What is wrong, by file. Empty for a sound store."""


def verify(store: Location, *, drop: bool = False, progress: Progress | None = None) -> Verification:
    """Read the whole store. With `drop`, empty each part at fault, so that the next run encodes its images again.

    Whatever can still be read of its labels and columns returns with them. Its bytes are kept in `STORE/dropped/`.
    """
    if not parquet_files(f"{(root := absolute(store))}/embeddings"):
        raise EmbedstoreError(f"{store} is not a store: it has no embeddings/*.parquet.")
    with lock_store(root) if drop else nullcontext() as lock:
        parts = parquet_files(f"{root}/embeddings")
        space, seen, images, faults = usual_space(root, parts), HashIndex(), 0, {}
        for done, part in enumerate(parts, 1):
            try:
                images += check_part(read_parquet(part), part, space, seen)
            except Damaged as error:
                faults[part] = error.reason
            if progress:
                progress(done, len(parts))
        failures, beside = check_failures(f"{root}/failures"), check_tables(f"{root}/metadata")
        beside |= check_tables(f"{root}/departed")
        regions, changes = check_tables(f"{root}/regions", "regions"), check_tables(f"{root}/history")

        if lock:
            with Writer(root, space, lock, check=False) as writer:
                for file in regions:
                    writer.drop_sidecar(file, keep_copy=False)
                for file in beside:
                    writer.drop_sidecar(file)
                for file in changes:
                    writer.drop_change(file)
                for part in faults:
                    writer.drop(parts.index(part))
                for file in failures:
                    writer.write_failures(file, FAILURES.empty_table())
    return Verification(len(parts), images, faults | failures | beside | regions | changes)
