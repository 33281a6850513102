"""Writes the files that the user names.

A file is replaced only if embedstore wrote it and it holds nothing of the user's. Each output is claimed before the
work starts, so that a refusal costs nothing.

A Parquet file proves that it is unchanged by its own checksum. A CSV or JSON Lines file has a *receipt*: a hidden file
in the same folder that holds its SHA-256.
"""

import hashlib
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.index import Index, read_index
from embedstore.formats.legacy.outputs import HEAD_BYTES, looks_like_our_parquet, looks_like_our_records
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import is_set_by_user
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import FOLDERS
from embedstore.storage.disk import sweep
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.checksummed import is_intact, write_checksummed
from embedstore.tables.writing import encode_records
from embedstore.vectors import with_columns

log = logging.getLogger(__name__)

RECORDS = (".csv", ".jsonl")
PAGES = (".html", ".htm")
# A table is never written under these suffixes, since it would be Parquet and the name promises something else.
OTHER_FORMATS = (".tsv", ".txt", ".json", ".ndjson", ".xls", ".xlsx", ".arrow", ".feather", ".gz", ".npy", *PAGES)


class WouldOverwrite(EmbedstoreError):
    """Writing an output would destroy something of the user's."""

    def __init__(self, out: Location, reason: str) -> None:
        self.cause = f"{out} is not replaced, because {reason}."
        super().__init__(f"{self.cause} Choose another name, or add --overwrite.")


@dataclass(frozen=True)
class Output:
    """A file that may be written. Get one from `Output.claim`."""

    file: str

    @classmethod
    def claim(cls, out: Location, overwrite: bool, suffixes: tuple[str, ...] = ()) -> "Output":
        """Checks that `out` may be written, and that its name ends in one of `suffixes`.

        Without `suffixes` the output is a table. It is Parquet unless its name ends in one of RECORDS.
        """
        file = absolute(out)
        if not _has_allowed_suffix(file, suffixes):
            endings = " or ".join(suffixes) or ".parquet, .csv or .jsonl"
            raise EmbedstoreError(f"Cannot write {out} in that format. End its name in {endings}.")

        storage = storage_for(file)
        folder = file.rpartition("/")[0]
        parent, _, folder_name = folder.rpartition("/")
        if folder_name in FOLDERS and storage.exists(f"{parent}/failures/failures.parquet"):
            raise EmbedstoreError(f"{out} belongs to the store {parent}. Write it elsewhere.")

        output = cls(file)
        if not overwrite and storage.exists(file) and not output._is_ours():
            raise WouldOverwrite(out, "embedstore did not write it, or it has been changed since")
        sweep(folder)
        return output

    @property
    def is_records(self) -> bool:
        """Whether the file is CSV or JSON Lines."""
        return self.file.lower().endswith(RECORDS)

    def write(self, tables: Iterable[pa.Table]) -> None:
        """Writes the tables as one file. There must be at least one."""
        storage = storage_for(self.file)
        remaining = iter(tables)
        first = next(remaining)  # so that an early error comes before any file is opened
        all_tables = chain([first], remaining)
        with storage.writing(self.file) as stream:
            if self.is_records:
                self._write_records(stream, all_tables)
            else:
                self._write_parquet(stream, all_tables)

    def write_page(self, html: str) -> None:
        """Writes an HTML page."""
        with storage_for(self.file).writing(self.file) as page:
            page.write(html.encode())

    def _write_parquet(self, stream: BinaryIO, tables: Iterator[pa.Table]) -> None:
        if storage_for(self.file).exists(self.file) and looks_like_our_parquet(self.file):
            self._keep_copy(self._digest())
        write_checksummed(stream, tables)

    def _write_records(self, stream: BinaryIO, tables: Iterator[pa.Table]) -> None:
        """Writes CSV or JSON Lines to the stream, and publishes the receipt while the old file is still in place."""
        sha256 = hashlib.sha256()
        for chunk in encode_records(self.file, tables):
            sha256.update(chunk)
            stream.write(chunk)
        new_digest = sha256.hexdigest()

        storage = storage_for(self.file)
        digests = [new_digest]
        if storage.exists(self.file) and self._is_ours():
            old_digest = self._digest()
            digests.append(old_digest)  # a crash may leave the old file with the new receipt
            if old_digest != new_digest and not storage.exists(self._receipt):
                self._keep_copy(old_digest)
        with storage.writing(self._receipt) as receipt:
            receipt.write(" ".join(digests).encode())

    @property
    def _receipt(self) -> str:
        folder, _, name = self.file.rpartition("/")
        return f"{folder}/.{name}.embedstore"

    def _digest(self) -> str:
        with storage_for(self.file).open(self.file) as stream:
            return str(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]

    def _keep_copy(self, digest: str) -> None:
        """Copies the old file aside. Without a checksum, we cannot tell whether the user has corrected it."""
        storage = storage_for(self.file)
        stem, _, suffix = self.file.rpartition(".")
        copy_name = f"{stem}.{digest[:8]}.{suffix}"
        with storage.open(self.file) as old, storage.writing(copy_name) as copy:
            shutil.copyfileobj(old, copy)
        log.warning("%s may have held changes of yours, so its old contents are kept as %s.", self.file, copy_name)

    def _is_ours(self) -> bool:
        """Returns whether the existing file is empty, or is as embedstore wrote it."""
        storage = storage_for(self.file)
        with suppress(EmbedstoreError, ValueError, TypeError):
            head = storage.read(self.file, HEAD_BYTES)
            if not head:
                return True
            if self.file.lower().endswith(PAGES):
                return " · embedstore</title>".encode() in head and b"default-src 'none'" in head
            if not self.is_records:
                return is_intact(self.file) or looks_like_our_parquet(self.file)
            if storage.exists(self._receipt):
                return self._digest().encode() in storage.read(self._receipt).split()
            return looks_like_our_records(self.file)
        return False


def _has_allowed_suffix(file: str, suffixes: tuple[str, ...]) -> bool:
    if suffixes:
        return file.lower().endswith(suffixes)
    return not file.lower().endswith(OTHER_FORMATS)


def claim_index(
    out: Location,
    overwrite: bool,
    *,
    keeping: Collection[str] = (),
    store: Snapshot | None = None,
    calibration: bool = False,
    made_from: Index | None = None,
    names: Iterable[str] = (),
) -> str:
    """Checks that an index may be written to `out`, and returns its absolute location.

    Without `overwrite`, an old index is replaced only if none of the user's work is lost:

    - Each of its labels must be in `store`, or be for one of the content hashes that the new index is `keeping`.
    - Its calibration must be replaced by a new `calibration`, or live on in the index that the new one is `made_from`.
    - The names that the user gave to the groups of `discover` must be among the new `names`.
    """
    root = absolute(out)
    storage = storage_for(root)
    if not overwrite and any(storage.exists(f"{root}/{name}") for name in ("classes.parquet", "index.faiss")):
        try:
            old = read_index(root)
        except EmbedstoreError:
            # A first write that was killed leaves a temporary file, and no classes.parquet.
            if not storage.exists(f"{root}/classes.parquet") and any(sweep(root)):
                return root
            reason = "it holds a classes.parquet or an index.faiss that embedstore cannot read"
            raise WouldOverwrite(out, reason) from None
        labelled = old.fitted_on.difference(keeping)
        if old.example_classes:  # their images are in the user's folders, as other classes are in the user's file
            labelled -= old.example_classes.content_hashes - old.examples.keys()
        if lost_labels := _unsaved_labels(old, labelled, store):
            raise WouldOverwrite(out, f"it holds {len(lost_labels):,} labels that would be lost")
        if old.calibrated_on and not calibration and not _has_calibration_of(made_from, old):
            raise WouldOverwrite(out, "it is calibrated")
        if lost_groups := _groups_losing_names(old, names):
            raise WouldOverwrite(out, f"it holds your names for the groups {a_few(lost_groups)}")
    sweep(root)
    return root


def _has_calibration_of(index: Index | None, old: Index) -> bool:
    """Returns whether `index` carries on the calibration of `old`."""
    if index is None or not old.calibrated_on.issubset(index.calibrated_on):
        return False
    if old.unrefined and not old.main_classifier.min_probability:
        return True  # it was refined since its calibration, and has no threshold left to lose
    return index.temperature == old.temperature and index.min_probability == old.min_probability


def _groups_losing_names(old: Index, new_names: Iterable[str]) -> set[str]:
    """Returns the ids of the groups of `discover` that the user has named, and that the new index lacks."""
    named_groups = {class_id for class_id, name in old.class_names.items() if "|" in name and not old.templates}
    for name in new_names:
        named_groups.difference_update(name.split("|"))
    return named_groups


def _unsaved_labels(index: Index, content_hashes: frozenset[str], store: Snapshot | None) -> frozenset[str]:
    """Returns the content hashes for which the store has neither the index's label nor one that the user has set."""
    if not content_hashes or not store:
        return content_hashes
    store = store.asking(index.question)
    classes = ClassMatcher(index.all_names, store.labels)
    saved = set()
    for part in store.scan(["content_hash", "label", "origin"]):
        rows = with_columns(part, label=classes.column(part["label"]))
        rows = rows.filter(pc.field("label").is_valid() & pc.field("content_hash").isin(list(content_hashes)))
        for content_hash, label, origin in zip(*rows.to_pydict().values(), strict=True):
            example = index.examples.get(content_hash)
            if is_set_by_user(origin) or example is None or example.label == label:
                saved.add(content_hash)
    return content_hashes - saved
