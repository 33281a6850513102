"""Measures how well templates, and sets of them, classify some labelled images."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.tables.database import Database
from embedstore.vectors import Indices, Vectors, unit

PairedTest = Callable[[int, int], float]  # the images that only one side gets right, and only the other -> a p-value

# $1 is the number of images. low and high bound the 95% Wilson interval.
RANKED_SETS_SQL = """
SELECT name, templates, correct / $1 AS accuracy,
       wilson(correct, $1, -1.959964) AS low,
       wilson(correct, $1, 1.959964) AS high,
       p_value
FROM sets
ORDER BY accuracy DESC, templates, name
"""


class TemplateScorer:
    """Classifies labelled images by prototypes that are made from some of the templates."""

    def __init__(self, images: Vectors, classes: Indices, templates: list[str], prompt_vectors: Vectors) -> None:
        """`classes` are the true ones of `images`. `prompt_vectors` are [classes, templates, dim]."""
        self._images = images
        self._classes = classes
        self._templates = templates
        self._by_template = prompt_vectors.swapaxes(0, 1)  # [templates, classes, dim]

    def rank_sets(self, sets: Mapping[str, list[str]], paired_test: PairedTest) -> pa.Table:
        """Returns a row for each set, best first: name, templates, accuracy, low, high, p_value against the best."""
        hits = {}
        for name, templates in sets.items():
            positions = [self._templates.index(template) for template in templates]
            hits[name] = self._is_right(self._by_template[positions].sum(0))
        best_name = min(sets, key=lambda name: (-hits[name].sum(), len(sets[name]), name))
        best_hits = hits[best_name]

        p_values = []
        for set_hits in hits.values():
            gained = int((set_hits & ~best_hits).sum())
            lost = int((best_hits & ~set_hits).sum())
            p_values.append(paired_test(gained, lost))
        columns = {
            "name": list(sets),
            "templates": [len(templates) for templates in sets.values()],
            "correct": [int(set_hits.sum()) for set_hits in hits.values()],
            "p_value": p_values,
        }
        with Database() as db:
            db.connection.register("sets", pa.table(columns))
            return db.query(RANKED_SETS_SQL, [len(self._classes)])

    def rank_templates(self) -> pa.Table:
        """Returns a row for each template, most helpful first: template, accuracy, effect.

        The effect is the accuracy gained by giving the template half the weight in the mean of all of them.
        """
        mean = self._by_template.mean(0)
        alone = [self._is_right(prototypes).mean() for prototypes in self._by_template]
        with_mean = [self._is_right(mean + prototypes).mean() for prototypes in self._by_template]
        effects = np.array(with_mean) - self._is_right(mean).mean()
        table = pa.table({"template": self._templates, "accuracy": alone, "effect": effects})
        return table.sort_by([("effect", "descending"), ("accuracy", "descending")])

    def _is_right(self, prototypes: Vectors) -> NDArray[np.bool_]:
        """Returns whether each image gets its true class from prototypes [classes, dim] of any length."""
        answers = (self._images @ unit(prototypes).T).argmax(1)
        return np.asarray(answers == self._classes)
