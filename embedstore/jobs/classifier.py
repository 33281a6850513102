"""Classifies and tags images in memory, for a web service or a notebook."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import Ranker
from embedstore.classification.tagger import Tagger
from embedstore.errors import EmbedstoreError
from embedstore.formats.index import read_indexes
from embedstore.formats.questions import SUFFIXES
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.loaded import ImageInput, LoadedModel, as_images, load_model_for
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.prompts.vocabulary import vocabulary_of
from embedstore.storage.locations import Location, listed
from embedstore.tables.in_memory import TableInput, as_file
from embedstore.vectors import with_columns


class Classifier:
    """A loaded model and its classes: those of `index`, or named as for `build_prototypes`. Threads may share one.

    An image is a path, bytes, an open file, a PIL image or an array. One that cannot be used gets no answer, and its
    row's `error` says why. With `index`, `model` only says where the index's model is, if it has moved.
    `index` may be a list, with one index for each question.
    """

    def __init__(
        self,
        index: Location | Sequence[Location] | None = None,
        *,
        classes: TableInput | Sequence[Location] | None = None,
        templates: Location | None = None,
        template: Sequence[str] = (),
        background: Sequence[str] = (),
        allow_none: bool = False,
        model: Location | LoadedModel | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        classes = as_file(classes)
        if prompts := Prompts.unless(index, classes, templates, template, background, allow_none):
            if not isinstance(model, LoadedModel):
                model = LoadedModel(choose_checkpoint(model, None), device=device, precision=precision)
            self._model = model
            self._indexes = [prompts.index(model.checkpoint.space, Ensemble(model.prompts))]
        else:
            locations = listed(index or ())
            self._indexes = read_indexes(locations)
            space = self._indexes[0].space
            self._model = load_model_for(space, model, str(locations[0]), device=device, precision=precision)
        # These are kept for the last few combinations of options.
        self._rankers = lru_cache(4)(self._make_rankers)
        self._tagger = lru_cache(4)(self._make_tagger)

    def predict(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 5, min_probability: float | None = None
    ) -> pa.Table:
        """Returns a row for each image, in order: prediction, score, probability, top_k, accepted, error.

        With several indexes: QUESTION, QUESTION_probability and QUESTION_accepted for each, and error.
        """
        rankers = self._rankers(top_k, min_probability)
        tables, errors = self._answers(images, rankers)
        tables = [with_columns(table, accepted=table["accepted"].fill_null(False)) for table in tables]
        if len(tables) == 1:
            return tables[0].append_column("error", errors)
        columns = {}
        for ranker, table in zip(rankers, tables, strict=True):
            for name in ("prediction", "probability", "accepted"):
                columns[ranker.index.question + SUFFIXES[name]] = table[name]
        return pa.table(columns).append_column("error", errors)

    def tag(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 5, min_probability: float = 0.5
    ) -> pa.Table:
        """Returns a row for each image, in order: tags, tag_probabilities, top_k, error."""
        if len(self._indexes) > 1:
            raise EmbedstoreError("tag takes one index, and this Classifier has several.")
        tagger = self._tagger(top_k, min_probability)
        tables, errors = self._answers(images, [tagger])
        return tables[0].append_column("error", errors)

    def _make_rankers(self, top_k: int, min_probability: float | None) -> list[Ranker]:
        return [Ranker(index, top_k, min_probability) for index in self._indexes]

    def _make_tagger(self, top_k: int, min_probability: float) -> Tagger:
        index = self._indexes[0]
        vocabulary = vocabulary_of(index, lambda: self._model.prompts)
        return Tagger(index, vocabulary, top_k, min_probability)

    def _answers(
        self, images: ImageInput | Iterable[ImageInput], methods: Sequence[Ranker | Tagger]
    ) -> tuple[list[pa.Table], pa.Array]:
        """Returns each method's answers, and for each image the reason why it has none."""
        vectors, layers, errors = self._model.images(as_images(images))
        reasons = pa.array([errors.get(row) for row in range(len(vectors))], pa.string())
        # Taking a null position gives a row of nulls.
        rows = pa.array(np.arange(len(vectors)), mask=np.asarray(reasons.is_valid()))
        tables = []
        for method in methods:
            answers = method.answers(vectors, layers) if isinstance(method, Ranker) else method.answers(vectors)
            tables.append(answers.take(rows))
        return tables, reasons
