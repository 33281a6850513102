"""Exports a predictions or tags file as a table or as folders of images, and counts what it delivers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.delivery.folders import sort_into
from embedstore.delivery.names import folder_names
from embedstore.errors import IF_MOVED, EmbedstoreError, a_few
from embedstore.formats import questions
from embedstore.formats.answers import NONE, NOT_SURE, TAGS, AnswersFile, check_gps_column
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import Output
from embedstore.formats.store.metadata import FRAME_SECONDS
from embedstore.sources.fetch import file_and_fragment

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSummary:
    """Counts the images of an export."""

    images: int
    not_sure: int
    """The images that got no class, because no answer was probable enough."""
    by_user: int
    """The images whose answer is the user's own label."""
    unreadable: int
    """The images that could not be put into their folders."""
    none_of_these: int = 0
    """The images that an index with `allow_none` rejected, or that got no tag. They are not among `not_sure`."""


def export_answers(
    run: AnswersFile, output: Output | None, root: Path | None, *, link: bool, user_labels: bool, columns: Sequence[str]
) -> ExportSummary:
    """Writes the answers to `output`, sorts the images into folders below `root`, or both, in one pass over `run`."""
    matcher = ClassMatcher(run.all_names, run.labels)
    counts: Counter[str] = Counter()
    unknown_labels: set[str] = set()
    plan = FolderPlan(run, root) if root else None

    def delivered_tables() -> Iterator[pa.Table]:
        for rows in run.scan([name for name in run.columns if name not in ("top_k", "probabilities")]):
            table = run.kind.delivered(rows, matcher, user_labels=user_labels, asked=columns)
            yield table
            class_ids = _class_ids(table)
            reasons = _reasons(run, table, class_ids)
            counts["images"] += len(table)
            counts["by_user"] += table["answered_by"].to_pylist().count("user")
            counts["not_sure"] += class_ids.count([]) - reasons.count(NONE)
            counts["none_of_these"] += reasons.count(NONE)
            if user_labels and "user_label" in rows.column_names:
                unused_labels = rows["user_label"].filter(pc.equal(table["answered_by"], "model"))
                unknown_labels.update(unused_labels.drop_null().to_pylist())
            if plan:
                plan.add(rows, class_ids, reasons)

    if output:
        output.write(delivered_tables())
    else:
        for _ in delivered_tables():  # for the counts and the plan
            pass
    if unknown_labels:
        examples = a_few(sorted(unknown_labels))
        log.warning("Some of your labels are not classes, so the model answers for those images: %s.", examples)
    unreadable = plan.carry_out(link=link) if plan else 0
    return ExportSummary(**counts, unreadable=unreadable)


def export_questions(file: str, output: Output, *, user_labels: bool, columns: Sequence[str]) -> ExportSummary:
    """Writes a file with the answers to several questions as one table.

    An image counts as not sure, or as answered by the user, if any of its answers does.
    """
    counts: Counter[str] = Counter()

    def delivered_tables() -> Iterator[pa.Table]:
        for rows in questions.scan(file):
            for column in columns:
                check_gps_column(file, column, rows.column_names)
            table = questions.delivered(rows, user_labels=user_labels, asked=columns)
            names = questions.questions_of(rows)
            # Both are [questions, images]. An answer without a probability is the user's.
            has_no_answer = np.array([table[name].is_null() for name in names])
            has_no_probability = np.array([table[f"{name}_probability"].is_null() for name in names])
            counts["images"] += len(table)
            counts["not_sure"] += int(has_no_answer.any(0).sum())
            counts["by_user"] += int((has_no_probability & ~has_no_answer).any(0).sum())
            yield table

    output.write(delivered_tables())
    return ExportSummary(**counts, unreadable=0)


class FolderPlan:
    """Collects the folders that each image belongs in, and then puts the images there.

    A box becomes a picture of its own. A video or a document is copied whole, by what its frames or pages show.
    """

    def __init__(self, run: AnswersFile, root: Path) -> None:
        self._root = root
        self._class_folders = folder_names(run.all_names, run.tree)
        self._image_folders: dict[str, list[str]] = {}  # by uri
        self._content_hashes: dict[str, str] = {}  # by uri
        self._sources: set[str] = set()
        self._is_tags = run.kind is TAGS
        self._shares: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))  # by file and folder

    def add(self, rows: pa.Table, class_ids: Sequence[list[str]], reasons: Sequence[str | None]) -> None:
        """Adds rows of the answers file, with each row's classes and the reason if it was not accepted."""
        is_grouped = "uris" in rows.column_names  # then each row stands for several images
        groups = rows["uris"].to_pylist() if is_grouped else [[uri] for uri in rows["uri"].to_pylist()]
        has_seconds = FRAME_SECONDS.name in rows.column_names
        durations = rows[FRAME_SECONDS.name].to_pylist() if has_seconds else [None] * len(rows)
        for uris, ids, reason, seconds in zip(groups, class_ids, reasons, durations, strict=True):
            folders = [self._class_folders[class_id] for class_id in ids]
            if not folders:
                folders = [NONE if reason == NONE else NOT_SURE]
            for uri in uris:
                file, fragment = file_and_fragment(uri)
                if fragment and not fragment.startswith("xywh="):
                    for folder in folders:
                        self._shares[file][folder] += seconds or 1
                else:
                    self._image_folders[uri] = folders
        if "content_hash" in rows.column_names:
            self._content_hashes.update(zip(rows["uri"].to_pylist(), rows["content_hash"].to_pylist(), strict=True))
        self._sources.update(rows["source"].unique().to_pylist())

    def carry_out(self, *, link: bool) -> int:
        """Copies or links the images, and returns how many cannot be read. It is an error if that is all of them."""
        for file, shares in self._shares.items():
            self._image_folders[file] = self._folders_of_file(shares)
        unreadable = sort_into(self._root, self._image_folders, self._sources, self._content_hashes, link=link)
        if unreadable:
            total = len(self._image_folders)
            problem = f"{len(unreadable):,} of {total:,} images can no longer be read: {a_few(unreadable)}."
            message = f"{problem} {IF_MOVED}, and then write the answers again."
            if len(unreadable) == total:
                raise EmbedstoreError(message)
            log.warning("%s", message)
        return len(unreadable)

    def _folders_of_file(self, shares: dict[str, float]) -> list[str]:
        """Returns the folder of the class that a video shows longest, or a document most often. Or of each tag."""
        largest_first = sorted(shares, key=lambda folder: -shares[folder])
        classes = [folder for folder in largest_first if folder not in (NONE, NOT_SURE)]
        if self._is_tags and classes:
            return classes
        return (classes or largest_first)[:1]


def _reasons(run: AnswersFile, table: pa.Table, class_ids: Sequence[list[str]]) -> list[str | None]:
    """Returns why each delivered row has no class, or None where it has one or the file gives no reason."""
    if run.kind is TAGS:
        # Each tag is a yes-or-no question, so an image without any was answered no to all of them.
        return [None if ids else NONE for ids in class_ids]
    if "reason" in table.column_names:
        return list(table["reason"].to_pylist())
    return [None] * len(table)


def _class_ids(table: pa.Table) -> list[list[str]]:
    """Returns each delivered row's classes: its tags, its one class, or none."""
    # The second column is the prediction or the tags.
    answers = table["ancestor"] if "ancestor" in table.column_names else table.column(1)
    class_ids = []
    for answer in answers.to_pylist():
        if isinstance(answer, list):
            class_ids.append(answer)
        else:
            class_ids.append([answer] if answer else [])
    return class_ids
