"""Many prompts for each class, averaged into one prototype."""

from collections.abc import Callable, Sequence

import numpy as np

from embedstore.index.classes import Class
from embedstore.index.templates import fill
from embedstore.models.prompts import PromptEncoder
from embedstore.vectors import Vectors, unit

PROMPTS_AT_ONCE = 16_384  # in memory; the model's batches are cut from these, across classes


def prompts_of(classes: Sequence[Class], templates: Sequence[str]) -> list[str]:
    return [fill(template, name) for each in classes for name in each.names for template in templates]


def ensemble(
    classes: Sequence[Class],
    templates: Sequence[str],
    encoder: PromptEncoder,
    *,
    raw: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Vectors:
    """Unit-length [classes, dim]."""
    total, done, sums = sum(len(each.names) for each in classes) * len(templates), 0, []
    step = max(1, PROMPTS_AT_ONCE // len(templates))

    def report(still_missing: int) -> None:
        if progress:
            progress(done - still_missing, total)

    for start in range(0, len(classes), step):
        group = classes[start : start + step]
        prompts = prompts_of(group, templates)
        done += len(prompts)
        vectors = encoder.embed(prompts, report)
        firsts = np.cumsum([0] + [len(each.names) * len(templates) for each in group[:-1]])
        # Normalised first, so that one long vector cannot outvote the other templates.
        sums.append(np.add.reduceat(vectors if raw else unit(vectors), firsts))
    return unit(np.concatenate(sums))
