"""The one way to write a file that the user named.

It replaces a file only if embedstore wrote it and it holds nothing of the user's. Each output is claimed before the
work starts, so that a refusal costs nothing.
"""

import hashlib
import logging
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.index import Index, read_index
from embedstore.formats.legacy.outputs import looks_like_our_parquet, looks_like_our_records
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import is_users
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import FOLDERS
from embedstore.storage.disk import sweep
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.checksummed import is_intact, write_checksummed
from embedstore.tables.writing import as_records
from embedstore.vectors import with_columns

log = logging.getLogger(__name__)

RECORDS, PAGES = (".csv", ".jsonl"), (".html", ".htm")
OTHER_FORMATS = (".tsv", ".txt", ".json", ".ndjson", ".xls", ".xlsx", ".arrow", ".feather", ".gz", ".npy", *PAGES)


class WouldOverwrite(EmbedstoreError):
    def __init__(self, out: Location, reason: str) -> None:
        self.cause = f"{out} is not replaced, because {reason}."
        super().__init__(f"{self.cause} Choose another name, or add --overwrite.")


@dataclass(frozen=True)
class Output:
    file: str

    @classmethod
    def claim(cls, out: Location, overwrite: bool, suffixes: tuple[str, ...] = ()) -> "Output":
        """Without `suffixes` it is a table, and Parquet unless it is named as one of the RECORDS."""
        output = cls(file := absolute(out))
        if not file.lower().endswith(suffixes) if suffixes else file.lower().endswith(OTHER_FORMATS):
            endings = " or ".join(suffixes) or ".parquet, .csv or .jsonl"
            raise EmbedstoreError(f"Cannot write {out} in that format. End its name in {endings}.")
        (above, _, name), storage = (folder := file.rpartition("/")[0]).rpartition("/"), storage_for(file)
        if name in FOLDERS and storage.exists(f"{above}/failures/failures.parquet"):
            raise EmbedstoreError(f"{out} belongs to the store {above}. Write it elsewhere.")
        if not overwrite and storage.exists(file) and not output._is_ours():
            raise WouldOverwrite(out, "embedstore did not write it, or it has been changed since")
        sweep(folder)
        return output

    @property
    def is_records(self) -> bool:
        return self.file.lower().endswith(RECORDS)

    def write(self, tables: Iterable[pa.Table]) -> None:
        """There must be at least one."""
        storage, first = storage_for(self.file), next(rest := iter(tables))
        with storage.writing(self.file) as stream:
            if not self.is_records:
                if storage.exists(self.file) and looks_like_our_parquet(self.file):
                    self._keep_copy(self._digest())
                write_checksummed(stream, chain([first], rest))
                return
            digest = hashlib.sha256()
            for chunk in as_records(self.file, chain([first], rest)):
                digest.update(chunk)
                stream.write(chunk)
            old = [self._digest()] if storage.exists(self.file) and self._is_ours() else []  # in case of a crash here
            if old and old != [digest.hexdigest()] and not storage.exists(self._receipt):
                self._keep_copy(old[0])
            with storage.writing(self._receipt) as receipt:
                receipt.write(" ".join([digest.hexdigest(), *old]).encode())

    def write_page(self, html: str) -> None:
        with storage_for(self.file).writing(self.file) as page:
            page.write(html.encode())

    @property
    def _receipt(self) -> str:
        return "{0}/.{2}.embedstore".format(*self.file.rpartition("/"))

    def _digest(self) -> str:
        with storage_for(self.file).open(self.file) as stream:
            return str(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]

    def _keep_copy(self, digest: str) -> None:
        """Without a checksum, a table of ours cannot be told from one that the user has corrected."""
        (stem, _, ending), storage = self.file.rpartition("."), storage_for(self.file)
        with storage.open(self.file) as old, storage.writing(name := f"{stem}.{digest[:8]}.{ending}") as copy:
            shutil.copyfileobj(old, copy)
        log.warning("%s may have held changes of yours, so its old contents are kept as %s.", self.file, name)

    def _is_ours(self) -> bool:
        storage = storage_for(self.file)
        with suppress(EmbedstoreError, ValueError, TypeError):
            if not (head := storage.read(self.file, 1 << 16)):
                return True
            if self.file.lower().endswith(PAGES):
                return " · embedstore</title>".encode() in head and b"default-src 'none'" in head
            if not self.is_records:
                return is_intact(self.file) or looks_like_our_parquet(self.file)
            if storage.exists(self._receipt):
                return self._digest().encode() in storage.read(self._receipt).split()
            return looks_like_our_records(self.file)
        return False


def claim_index(
    out: Location,
    overwrite: bool,
    *,
    keeping: Collection[str] = (),
    store: Store | None = None,
    calibration: bool = False,
    made_from: Index | None = None,
    names: Iterable[str] = (),
) -> str:
    """An index holds the user's labels. Each must be among the contents that the new one is `keeping`, or in `store`.

    A calibration is replaced only by a new `calibration`, or by an index `made_from` one that has it. The names that
    the user gave to the groups of `discover` must be among its `names`.
    """
    storage = storage_for(root := absolute(out))
    if not overwrite and any(storage.exists(f"{root}/{name}") for name in ("classes.parquet", "index.faiss")):
        try:
            old = read_index(root)
        except EmbedstoreError:
            if storage.exists(f"{root}/classes.parquet") or not any(sweep(root)):  # unless a first write was killed
                raise WouldOverwrite(
                    out, "it holds a classes.parquet or an index.faiss that embedstore cannot read"
                ) from None
            return root
        if lost := _unsaved(old, old.fitted_on.difference(keeping), store):
            raise WouldOverwrite(out, f"it holds {len(lost):,} labels that would be lost")
        if old.calibrated_on and not calibration and not (made_from and _has_calibration_of(made_from, old)):
            raise WouldOverwrite(out, "it is calibrated")
        renamed = {key for key, name in old.class_names.items() if "|" in name and not old.templates}
        if renamed := renamed.difference(*(name.split("|") for name in names)):
            raise WouldOverwrite(out, f"it holds your names for the groups {a_few(renamed)}")
    sweep(root)
    return root


def _has_calibration_of(index: Index, old: Index) -> bool:
    """An index that was refined since its calibration has no threshold left to lose."""
    is_same = (index.temperature, index.min_probability) == (old.temperature, old.min_probability)
    return old.calibrated_on <= index.calibrated_on and (is_same or (bool(old.unrefined) and not old.min_probability))


def _unsaved(index: Index, contents: frozenset[str], store: Store | None) -> frozenset[str]:
    """Without those for which the store has the same label, or one that the user has set."""
    if not (contents and store):
        return contents
    store = store.asking(index.question)
    classes, saved = ClassMatcher(index.all_names, store.labels), set()
    for part in store.scan(["content_hash", "label", "origin"]):
        rows = with_columns(part, label=classes.column(part["label"]))
        rows = rows.filter(pc.field("label").is_valid() & pc.field("content_hash").isin(list(contents)))
        for key, label, origin in zip(*rows.to_pydict().values(), strict=True):
            if is_users(origin) or key not in index.examples or index.examples[key].label == label:
                saved.add(key)
    return contents - saved
