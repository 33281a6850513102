"""Finds what the report shows of a `classify` run besides its scores. It all comes from the view `images`."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from embedstore.analysis.html_pages import data_uri, pictures_per_strip
from embedstore.analysis.scoring import Record
from embedstore.tables.database import Database

MAX_EXAMPLES = 24  # the images shown as likely label errors, and for each reason not to accept an answer
MAX_CONFUSIONS = 20  # the rows in the list of the commonest confusions
MAX_GRID_CLASSES = 30  # with more classes, the confusion matrix is a picture with a pixel for each cell
MAX_PICTURE_SIDE = 1000  # with more classes, neighbouring ones share a pixel of that picture
GAMMA = 0.4  # a cell's share is raised to this power, which keeps rare cells visible
STRIPS_PER_CLASS = 3  # surest, least sure and missed

# The last run's answers. `agreed` says whether every run gave the same one.
SHOWN = """
CREATE VIEW shown AS
SELECT *, status = 'scored' AND prediction <> label AS wrong,
       struct_pack(uri, path, label, prediction, probability,
                   wrong := status IN ('scored', 'fit') AND prediction <> label) AS image
FROM (SELECT uri, path, label, status, {agreed} AS agreed,
             prediction{last} AS prediction, probability{last} AS probability, accepted{last} AS accepted,
             reason{last} AS reason FROM images)
"""

# By class: how often it was the accepted answer, its surest and least sure images, and those that it missed.
GALLERIES = """
SELECT * FROM (
    SELECT prediction AS id, count(*) AS predicted, avg(probability) AS mean_probability,
           max_by(image, probability, {per_strip}) AS surest, min_by(image, probability, {per_strip}) AS least_sure
    FROM shown WHERE accepted GROUP BY ALL
) FULL JOIN (
    SELECT label AS id, max_by(image, probability, {per_strip}) FILTER (wrong) AS missed,
           count(*) FILTER (wrong) AS misses
    FROM shown WHERE status = 'scored' GROUP BY ALL
) USING (id)
ORDER BY len(missed) DESC NULLS LAST, predicted DESC
"""

# A label is suspect if every run gives the same other answer, and the last run is at least 90% sure of that answer
# or as sure as of its average right one.
LIKELY_LABEL_ERRORS = f"""
SELECT uri, path, label, prediction, probability FROM shown
WHERE wrong AND agreed
  AND probability >= least(0.9, (SELECT avg(probability) FROM shown WHERE status = 'scored' AND NOT wrong))
ORDER BY probability DESC, uri LIMIT {MAX_EXAMPLES}
"""
NOT_ACCEPTED = f"""
SELECT reason, count(*) AS count, min_by(image, uri, {MAX_EXAMPLES}) AS images FROM shown WHERE NOT accepted
GROUP BY ALL ORDER BY reason
"""


def class_findings(
    db: Database, run_count: int, class_ids: Sequence[str], *, is_scored: bool
) -> tuple[list[Record], Record]:
    """Returns each class's strips of images, and the other values that the template classes.html needs."""
    last = run_count - 1
    agreed = " AND ".join(f"prediction{n} = prediction{last}" for n in range(run_count))
    db.query(SHOWN.format(agreed=agreed, last=last))

    suspects = db.query(LIKELY_LABEL_ERRORS).to_pylist()
    not_accepted = db.query(NOT_ACCEPTED).to_pylist()
    rejected_images = [image for reason in not_accepted for image in reason["images"]]
    contents = {
        "confusion": _confusion_matrix(db, class_ids) if is_scored else None,
        "suspects": suspects,
        "not_accepted": not_accepted,
        "also_shown": suspects + rejected_images,
    }
    per_strip = pictures_per_strip(STRIPS_PER_CLASS * len(class_ids))
    galleries = db.query(GALLERIES.format(per_strip=per_strip)).to_pylist()
    return galleries, contents


def _confusion_matrix(db: Database, class_ids: Sequence[str]) -> Record:
    """Returns the last run's confusion matrix, as a grid or a picture, and its commonest mistakes.

    It reads the view `confusion`, which the evaluation of that run has left.
    """
    cells = db.query("FROM confusion").to_pylist()
    used_ids = {cell["label"] for cell in cells} | {cell["prediction"] for cell in cells}
    shown_ids = [class_id for class_id in class_ids if class_id in used_ids]
    side = min(len(shown_ids), MAX_PICTURE_SIDE)
    position = {class_id: n * side // len(shown_ids) for n, class_id in enumerate(shown_ids)}

    counts = np.zeros((side, side), np.int64)  # [label, prediction]
    for cell in cells:
        counts[position[cell["label"]], position[cell["prediction"]]] += cell["count"]
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    mistakes = [cell for cell in cells if cell["label"] != cell["prediction"]]
    top = mistakes[:MAX_CONFUSIONS]

    if len(shown_ids) <= MAX_GRID_CLASSES:
        return {"ids": shown_ids, "counts": counts.tolist(), "shares": shares.tolist(), "top": top}
    pixels = (255 * (1 - shares**GAMMA)).astype(np.uint8)
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "png")
    return {"picture": data_uri(png.getvalue(), "png"), "classes": len(shown_ids), "top": top}
