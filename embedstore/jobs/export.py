"""Exports answers as a CSV or JSON Lines file, or as a folder of images for each class."""

from collections.abc import Sequence
from pathlib import Path

from embedstore.delivery.export import ExportSummary as ExportSummary, export_answers, export_questions
from embedstore.errors import EmbedstoreError
from embedstore.formats import questions
from embedstore.formats.answers import AnswersFile, recorded_columns
from embedstore.formats.outputs import RECORDS, Output
from embedstore.storage.locations import Location, absolute, listed, scheme_of
from embedstore.tables.in_memory import TableInput, as_file


def export(
    predictions: TableInput,
    *,
    out: Location | None = None,
    folders: Location | None = None,
    link: bool = False,
    user_labels: bool = True,
    column: Sequence[str] = (),
    overwrite: bool = False,
) -> ExportSummary:
    """Exports a predictions or tags file as the table `out`, as copies of the images in `folders`/CLASS/, or both.

    With `link`, local files are linked and not copied. A label that the user set is preferred to the model's answer,
    unless `user_labels` is false. `column` names those of added, updated, taken, camera, latitude and longitude to
    include.
    The last two must have been given to `classify` or `tag` as well.
    """
    predictions = as_file(predictions)
    if not (out or folders) or (link and not folders):
        raise EmbedstoreError("Give --out FILE, or --folders DIR with or without --link, or both.")
    if folders and scheme_of(absolute(folders)):
        raise EmbedstoreError(f"--folders is {folders}. Expected a folder on a local disk.")

    file = absolute(predictions)
    if questions.has_several(file) and out and not folders:
        table_output = Output.claim(out, overwrite, RECORDS)
        return export_questions(file, table_output, user_labels=user_labels, columns=recorded_columns(column))

    run = AnswersFile.open(predictions)
    output = Output.claim(out, overwrite, RECORDS) if out else None
    root = Path(absolute(folders)) if folders else None
    columns = [run.column(name) for name in listed(column)]
    return export_answers(run, output, root, link=link, user_labels=user_labels, columns=columns)
