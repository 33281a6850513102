"""What the report shows of one run, beyond its evaluation. All of it is drawn from a `Comparison`'s view `images`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from embedstore.analysis.database import Database
from embedstore.analysis.pages import pictures_each
from embedstore.analysis.thumbnails import data_uri

Record = dict[str, Any]

SUSPECTS, TOP_CONFUSIONS = 24, 20
GRID_UP_TO = 30  # classes. Past that a confusion matrix is a picture, with a pixel for each cell.


class Findings:
    def __init__(self, db: Database, runs: int) -> None:
        """Of the last run."""
        self._db, last = db, runs - 1
        agreed = " AND ".join(f"prediction{n} = prediction{last}" for n in range(runs))
        db.query(f"""
            CREATE VIEW shown AS
            SELECT *, status = 'scored' AND prediction <> label AS wrong,
                   struct_pack(uri, path, label, prediction, probability) AS image
            FROM (SELECT uri, path, label, status, {agreed} AS agreed,
                         prediction{last} AS prediction, probability{last} AS probability, accepted{last} AS accepted
                  FROM images)
        """)

    def galleries(self, classes: int) -> list[Record]:
        """By class: how often it was the accepted answer, its surest and least sure images, and those it missed."""
        each = pictures_each(3 * classes)
        return list(
            self._db.query(f"""
            SELECT * FROM (
                SELECT prediction AS id, count(*) AS predicted,
                       avg(probability) AS mean_probability,
                       max_by(image, probability, {each}) AS surest, min_by(image, probability, {each}) AS least_sure
                FROM shown WHERE accepted GROUP BY ALL
            ) FULL JOIN (
                SELECT label AS id, max_by(image, probability, {each}) FILTER (wrong) AS missed
                FROM shown WHERE status = 'scored' GROUP BY ALL
            ) USING (id)
            ORDER BY len(missed) DESC NULLS LAST, predicted DESC
        """).to_pylist()
        )

    def not_accepted(self) -> Record:
        query = f"SELECT count(*) AS count, min_by(image, uri, {SUSPECTS}) AS images FROM shown WHERE NOT accepted"
        return dict(self._db.query(query).to_pylist()[0])

    def suspects(self) -> list[Record]:
        """Likely label errors: every run gives one other answer, and is surer of it than of its average right one."""
        return list(
            self._db.query(f"""
                SELECT uri, path, label, prediction, probability FROM shown
                WHERE wrong AND agreed AND probability >= least(0.9, (
                    SELECT avg(probability) FROM shown WHERE status = 'scored' AND NOT wrong
                ))
                ORDER BY probability DESC, uri LIMIT {SUSPECTS}
            """).to_pylist()
        )

    def confusion(self, ids: Sequence[str]) -> Record:
        """Of the view that the evaluation of the last run has left."""
        cells = self._db.query("FROM confusion").to_pylist()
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
        shades = Image.fromarray((255 * (1 - shares**0.4)).astype(np.uint8))  # the root keeps rare cells visible
        return {"picture": data_uri(shades, "png"), "classes": len(place), "top": top}
