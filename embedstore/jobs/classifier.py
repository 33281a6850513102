"""Answers for images in memory, for a web service or a notebook."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.files.locations import Location
from embedstore.formats.index import read_index
from embedstore.methods.nearest import Ranker
from embedstore.methods.tagging import Tagger
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.loaded import ImageInput, LoadedModel, as_images, loaded_for
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.prototypes import Prompts
from embedstore.prompts.vocabulary import vocabulary_of
from embedstore.vectors import with_columns


class Classifier:
    """A loaded model and its classes: those of `index`, or named as for `build_prototypes`. Threads may share one.

    An image is a path, bytes, an open file, a PIL image or an array. One that cannot be used gets no answer, and its
    row's `error` says why. With `index`, `model` only says where the index's model is, if it has moved.
    """

    def __init__(
        self,
        index: Location | None = None,
        *,
        classes: Location | Sequence[str] | None = None,
        class_names: Sequence[str] = (),
        templates: Location | None = None,
        template: Sequence[str] = (),
        background: Sequence[str] = (),
        allow_none: bool = False,
        model: Location | LoadedModel | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        if prompts := Prompts.unless(index, classes, class_names, templates, template, background, allow_none):
            options: dict[str, Any] = {"device": device, "precision": precision}
            self._model = (
                model if isinstance(model, LoadedModel) else LoadedModel(choose_checkpoint(model, None), **options)
            )
            self._index = prompts.index(self._model.checkpoint.space, Ensemble(self._model.prompts))
        else:
            self._index = read_index(str(index))
            self._model = loaded_for(self._index.space, model, str(index), device=device, precision=precision)
        self._ranker = lru_cache(4)(lambda *options: Ranker(self._index, *options))
        self._tagger = lru_cache(4)(
            lambda *options: Tagger(self._index, vocabulary_of(self._index, lambda: self._model.prompts), *options)
        )

    def predict(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 5, min_probability: float | None = None
    ) -> pa.Table:
        """A row for each image, in order: prediction, score, probability, top_k, accepted, error."""
        table = self._answers(images, self._ranker(top_k, min_probability))
        return with_columns(table, accepted=table["accepted"].fill_null(False))

    def tag(
        self, images: ImageInput | Iterable[ImageInput], *, top_k: int = 5, min_probability: float = 0.5
    ) -> pa.Table:
        """A row for each image, in order: tags, tag_probabilities, top_k, error."""
        return self._answers(images, self._tagger(top_k, min_probability))

    def _answers(self, images: ImageInput | Iterable[ImageInput], method: Ranker | Tagger) -> pa.Table:
        vectors, errors = self._model.images(as_images(images))
        reasons = pa.array([errors.get(n) for n in range(len(vectors))], pa.string())
        rows = pa.array(np.arange(len(vectors)), mask=np.asarray(reasons.is_valid()))
        return method.answers(vectors).take(rows).append_column("error", reasons)
