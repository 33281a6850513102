"""export: answers as a CSV or JSON Lines file, or as a folder of images for each class."""

import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.delivery.folders import folder_names, sort_into
from embedstore.errors import EmbedstoreError, a_few, check_choice
from embedstore.formats import questions
from embedstore.formats.answers import NONE, NOT_SURE, AnswersFile
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import RECORDS, Output
from embedstore.formats.store.metadata import RECORDED
from embedstore.storage.locations import Location, absolute, listed, scheme_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportSummary:
    images: int
    not_sure: int
    """The images that got no class, or no tag."""
    by_user: int
    """The images whose answer is the user's own label."""
    unreadable: int
    """The images that could not be put into their folders."""
    none_of_these: int = 0
    """The images that an index with `allow_none` turned away. They are not among `not_sure`."""


def export(
    predictions: Location,
    *,
    out: Location | None = None,
    folders: Location | None = None,
    link: bool = False,
    user_labels: bool = True,
    column: Sequence[str] = (),
    overwrite: bool = False,
) -> ExportSummary:
    """Deliver a predictions or tags file: as the table `out`, as copies of the images in `folders`/CLASS/, or both.

    With `link`, local files are linked and not copied. A label that the user set is preferred to the model's answer,
    unless `user_labels` is false. `column` names those of added, taken, camera, latitude and longitude to include.
    """
    if not (out or folders) or (link and not folders):
        raise EmbedstoreError("Give --out FILE, or --folders DIR with or without --link, or both.")
    if folders and scheme_of(absolute(folders)):
        raise EmbedstoreError(f"--folders is {folders}. Expected a folder on a local disk.")
    if questions.has_several(absolute(predictions)) and out and not folders:
        return _export_several(
            absolute(predictions), Output.claim(out, overwrite, RECORDS), user_labels, listed(column)
        )
    run, output = AnswersFile.open(predictions), Output.claim(out, overwrite, RECORDS) if out else None
    classes, counts, answers, sources, unknown = (
        ClassMatcher(run.all_names, run.labels),
        Counter[str](),
        dict[str, list[str]](),
        set[str](),
        set[str](),
    )

    asked, turned_away = list(map(run.column, listed(column))), set[str]()

    def tables() -> Iterator[pa.Table]:
        for rows in run.scan([name for name in run.columns if name != "top_k"]):
            yield (table := run.kind.delivered(rows, classes, user_labels=user_labels, asked=asked))
            ids = [
                each if isinstance(each, list) else [each] * bool(each)
                for each in table["ancestor" if "ancestor" in table.column_names else 1].to_pylist()
            ]
            reasons = table["reason"].to_pylist() if "reason" in table.column_names else [None] * len(ids)
            counts.update(images=len(ids), by_user=table["answered_by"].to_pylist().count("user"))
            counts.update(not_sure=ids.count([]) - reasons.count(NONE), none_of_these=reasons.count(NONE))
            if user_labels and "user_label" in rows.column_names:
                unknown.update(
                    rows["user_label"].filter(pc.equal(table["answered_by"], "model")).drop_null().to_pylist()
                )
            if folders:
                images = rows["uris"].to_pylist() if "uris" in run.columns else [[x] for x in rows["uri"].to_pylist()]
                answers.update((uri, own) for uris, own in zip(images, ids, strict=True) for uri in uris)
                turned_away.update(*(uris for uris, why in zip(images, reasons, strict=True) if why == NONE))
                sources.update(rows["source"].unique().to_pylist())

    (output.write if output else partial(deque, maxlen=0))(tables())
    if unknown:
        log.warning(
            "Some of your labels are not classes, so the model answers for those images: %s.", a_few(sorted(unknown))
        )
    names = folder_names(run.all_names, run.tree)
    wanted = {
        uri: [names[key] for key in ids] or [NONE if uri in turned_away else NOT_SURE] for uri, ids in answers.items()
    }
    unreadable = sort_into(Path(absolute(folders)), wanted, sources, link=link) if folders else []
    if unreadable:
        message = f"{len(unreadable):,} of {len(wanted):,} images can no longer be read: {a_few(unreadable)}."
        if len(unreadable) == len(wanted):
            raise EmbedstoreError(message)
        log.warning("%s", message)
    return ExportSummary(**counts, unreadable=len(unreadable))


def _export_several(file: str, output: Output, user_labels: bool, asked: Sequence[str]) -> ExportSummary:
    """An image counts as not sure, or as the user's, if any of its answers is."""
    counts: Counter[str] = Counter()
    for name in asked:
        check_choice("column", name, RECORDED.names)

    def tables() -> Iterator[pa.Table]:
        for rows in questions.scan(file):
            table = questions.delivered(rows, user_labels=user_labels, asked=asked)
            names = questions.questions_of(rows)
            is_missing = np.array([table[name].is_null() for name in names])
            has_no_probability = np.array([table[f"{name}_probability"].is_null() for name in names])
            by_user = int((has_no_probability & ~is_missing).any(0).sum())
            counts.update(images=len(table), not_sure=int(is_missing.any(0).sum()), by_user=by_user)
            yield table

    output.write(tables())
    return ExportSummary(**counts, unreadable=0)
