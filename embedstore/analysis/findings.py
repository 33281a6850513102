"""What the report shows of one run, beyond its evaluation. All of it is drawn from the view `images`."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from embedstore.analysis.html_pages import data_uri, pictures_each
from embedstore.analysis.scoring import Record
from embedstore.tables.database import Database

SUSPECTS, TOP_CONFUSIONS = 24, 20
GRID_UP_TO = 30  # classes. Past that a confusion matrix is a picture, with a pixel for each cell.

SHOWN = """
CREATE VIEW shown AS
SELECT *, status = 'scored' AND prediction <> label AS wrong,
       struct_pack(uri, path, label, prediction, probability) AS image
FROM (SELECT uri, path, label, status, {agreed} AS agreed,
             prediction{last} AS prediction, probability{last} AS probability, accepted{last} AS accepted,
             reason{last} AS reason FROM images)
"""

# By class: how often it was the accepted answer, its surest and least sure images, and those that it missed.
GALLERIES = """
SELECT * FROM (
    SELECT prediction AS id, count(*) AS predicted, avg(probability) AS mean_probability,
           max_by(image, probability, {each}) AS surest, min_by(image, probability, {each}) AS least_sure
    FROM shown WHERE accepted GROUP BY ALL
) FULL JOIN (
    SELECT label AS id, max_by(image, probability, {each}) FILTER (wrong) AS missed,
           count(*) FILTER (wrong) AS misses
    FROM shown WHERE status = 'scored' GROUP BY ALL
) USING (id)
ORDER BY len(missed) DESC NULLS LAST, predicted DESC
"""

# Every run gives one other answer, and is surer of it than of its average right one.
LIKELY_LABEL_ERRORS = f"""
SELECT uri, path, label, prediction, probability FROM shown
WHERE wrong AND agreed
  AND probability >= least(0.9, (SELECT avg(probability) FROM shown WHERE status = 'scored' AND NOT wrong))
ORDER BY probability DESC, uri LIMIT {SUSPECTS}
"""
NOT_ACCEPTED = f"""
SELECT reason, count(*) AS count, min_by(image, uri, {SUSPECTS}) AS images FROM shown WHERE NOT accepted
GROUP BY ALL ORDER BY reason
"""


def findings(db: Database, runs: int, ids: Sequence[str], *, is_scored: bool) -> tuple[list[Record], Record]:
    agreed = " AND ".join(f"prediction{n} = prediction{runs - 1}" for n in range(runs))
    db.query(SHOWN.format(agreed=agreed, last=runs - 1))
    suspects, not_accepted = (db.query(each).to_pylist() for each in (LIKELY_LABEL_ERRORS, NOT_ACCEPTED))
    more = {"confusion": is_scored and _confusion(db, ids), "suspects": suspects, "not_accepted": not_accepted}
    more["also_shown"] = suspects + [image for each in not_accepted for image in each["images"]]
    return db.query(GALLERIES.format(each=pictures_each(3 * len(ids)))).to_pylist(), more


def _confusion(db: Database, ids: Sequence[str]) -> Record:
    """Of the view that the evaluation of the last run has left."""
    cells = db.query("FROM confusion").to_pylist()
    involved = {cell[key] for cell in cells for key in ("label", "prediction")}
    place = {class_id: n for n, class_id in enumerate(key for key in ids if key in involved)}
    side = min(len(place), 1000)  # past that, neighbouring classes share a pixel
    counts = np.zeros((side, side), np.int64)
    for cell in cells:
        counts[tuple(place[cell[key]] * side // len(place) for key in ("label", "prediction"))] += cell["count"]
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    top = [cell for cell in cells if cell["label"] != cell["prediction"]][:TOP_CONFUSIONS]
    if len(place) <= GRID_UP_TO:
        return {"ids": list(place), "counts": counts.tolist(), "shares": shares.tolist(), "top": top}
    # The root keeps rare cells visible.
    Image.fromarray((255 * (1 - shares**0.4)).astype(np.uint8)).save(png := io.BytesIO(), "png")
    return {"picture": data_uri(png.getvalue(), "png"), "classes": len(place), "top": top}
