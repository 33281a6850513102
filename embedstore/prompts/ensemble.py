"""Many prompts for each class, averaged into one prototype."""

from collections.abc import Callable, Sequence

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class
from embedstore.prompts.templates import fill
from embedstore.vectors import Vectors, unit

MOST_PROMPTS = 2_000_000  # room for ImageNet-21k in OpenAI's 80 templates
PROMPTS_AT_ONCE = 16_384  # in memory; the model's batches are cut from these, across classes


def count_prompts(classes: Sequence[Class], templates: Sequence[str]) -> int:
    """Refuses a job that would take days."""
    if (count := sum(len(each.names) for each in classes) * len(templates)) > MOST_PROMPTS:
        raise EmbedstoreError(
            f"{len(classes):,} classes in {len(templates):,} templates are {count:,} prompts, and the limit is "
            f"{MOST_PROMPTS:,}. Use fewer templates, such as --templates openai-7 or single."
        )
    return count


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
    total, done, sums = count_prompts(classes, templates), 0, []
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
