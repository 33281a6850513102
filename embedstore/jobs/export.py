"""export: answers as a CSV or JSON Lines file, or as a folder of images for each class."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from embedstore.delivery.folders import NOT_SURE, folder_names, sort_into
from embedstore.delivery.rows import delivered
from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import Location, absolute, scheme_of
from embedstore.files.parquet import open_parquet
from embedstore.files.records import write_records
from embedstore.formats.predictions import Predictions
from embedstore.jobs.answers import check_records_out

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


def export(
    predictions: Location,
    *,
    out: Location | None = None,
    folders: Location | None = None,
    link: bool = False,
    user_labels: bool = True,
) -> ExportSummary:
    """Deliver a predictions or tags file: as the table `out`, or by copying each image into `folders`/CLASS/.

    With `link`, local files are linked and not copied. A label that the user set is preferred to the model's answer,
    unless `user_labels` is false.
    """
    if (out is None) == (folders is None) or (link and out):
        raise EmbedstoreError("Give either --out FILE, or --folders DIR with or without --link.")
    run = Predictions.open(predictions)
    images = not_sure = by_user = 0
    answers: dict[str, list[str]] = {}
    sources, given = set[str](), set[str]()

    def tables() -> Iterator[pa.Table]:
        nonlocal images, not_sure, by_user
        with open_parquet(run.file) as file:
            for batch in file.iter_batches(16_384, columns=[name for name in run.columns if name != "top_k"]):
                yield (table := delivered(pa.table(batch), run.classes, user_labels=user_labels))
                ids = (
                    table["tags"].to_pylist()
                    if run.is_tags
                    else [[k] * bool(k) for k in table["prediction"].to_pylist()]
                )
                images, not_sure = images + len(ids), not_sure + ids.count([])
                by_user += table["answered_by"].to_pylist().count("user")
                given.update(*ids)
                if folders:
                    answers.update(zip(table["uri"].to_pylist(), ids, strict=True))
                    sources.update(_sources(batch))
        if unknown := sorted(given - run.classes.keys()):
            log.warning("Some of your labels are not classes, and are delivered as typed: %s.", a_few(unknown))

    if out is not None:
        write_records(check_records_out(out), tables())
        return ExportSummary(images, not_sure, by_user, 0)
    if scheme_of(root := absolute(str(folders))):
        raise EmbedstoreError(f"--folders is {root}. Expected a folder on a local disk.")
    for _ in tables():
        pass
    names = folder_names({*run.classes, *given})
    wanted = {uri: [names[key] for key in ids] or [NOT_SURE] for uri, ids in answers.items()}
    if unreadable := sort_into(Path(root), wanted, sources, link=link):
        message = f"{len(unreadable):,} of {images:,} images can no longer be read: {a_few(unreadable)}."
        if len(unreadable) == images:
            raise EmbedstoreError(message)
        log.warning("%s", message)
    return ExportSummary(images, not_sure, by_user, len(unreadable))


def _sources(rows: pa.RecordBatch) -> list[str]:
    if "source" in rows.column_names:  # the first release wrote none
        return list(rows["source"].unique().to_pylist())
    return [row["uri"].removesuffix(f"/{row['path']}") for row in rows.select(["uri", "path"]).to_pylist()]
