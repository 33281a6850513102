"""Many prompts for each class, averaged into one prototype."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class
from embedstore.prompts.templates import fill
from embedstore.vectors import Vectors, unit

log = logging.getLogger(__name__)

MOST_PROMPTS = 2_000_000  # room for ImageNet-21k in OpenAI's 80 templates
PROMPTS_AT_ONCE = 16_384  # in memory; the model's batches are cut from these, across classes
TIMED_PROMPTS, LONG_BUILD = 64, 60  # seconds
# For --fast: the templates that every class gets, and the classes that get every template.
# These were chosen on the names of Caltech-101.
FEW_TEMPLATES, FEWEST_ANCHORS, MOST_ANCHORS = 6, 4, 12


def count_prompts(classes: Sequence[Class], templates: Sequence[str]) -> int:
    """Refuses a job that would take days."""
    if (count := sum(len(each.names) for each in classes) * len(templates)) > MOST_PROMPTS:
        raise EmbedstoreError(
            f"{len(classes):,} classes in {len(templates):,} templates are {count:,} prompts, and the limit is "
            f"{MOST_PROMPTS:,}. Use fewer templates, such as --templates openai-7 or single."
        )
    return count


def prompts_of(classes: Sequence[Class], templates: Sequence[str]) -> list[str]:
    return [fill(template, name, each.parent) for each in classes for name in each.names for template in templates]


def can_approximate(classes: Sequence[Class], templates: Sequence[str]) -> bool:
    return len(classes) > FEWEST_ANCHORS and len(templates) >= 2 * FEW_TEMPLATES


@dataclass
class Ensemble:
    encoder: PromptEncoder
    raw: bool = False
    progress: Callable[[int, int], None] | None = None
    used: int = 0  # prompts
    _total: int = 0

    def exact(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """Unit-length [classes, dim]."""
        quicker = "--fast, or --templates openai-7" if can_approximate(classes, templates) else "--templates single"
        self._announce(classes, templates, count_prompts(classes, templates), quicker)
        return unit(self._weighted(classes, templates, np.ones(len(templates), np.float32)))

    def approximate(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """A template shifts all names in much the same way. So a few classes, the anchors, are put into every template,
        and show which few templates, with which weights and offset, give the mean of all."""
        count = min(max(len(classes) // 8, FEWEST_ANCHORS), MOST_ANCHORS)
        anchors = [classes[n] for n in np.linspace(0, len(classes) - 1, count, dtype=int)]
        total = count_prompts(anchors, templates) + count_prompts(classes, templates[:FEW_TEMPLATES])
        self._announce(anchors, templates, total, "--templates single")
        known = self.by_template(anchors, templates)
        chosen, weights = _best_few(known - known.mean(0))
        offset = known.mean((0, 1)) - weights @ known.mean(0)[chosen]
        return unit(self._weighted(classes, [templates[n] for n in chosen], weights) + offset)

    def by_template(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """[classes, templates, dim]: the mean over each class's names."""
        self.used += len(prompts := prompts_of(classes, templates))
        report, total = self.progress, max(self._total, self.used)
        vectors = self.encoder.embed(prompts, (lambda left: report(self.used - left, total)) if report else None)
        # Normalised first, so that one long vector cannot outvote the other templates.
        vectors = (vectors if self.raw else unit(vectors)).reshape(-1, len(templates), vectors.shape[1])
        names = np.array([len(each.names) for each in classes])
        return np.asarray(np.add.reduceat(vectors, names.cumsum() - names) / names[:, None, None], np.float32)

    def _weighted(self, classes: Sequence[Class], templates: Sequence[str], weights: Vectors) -> Vectors:
        step = max(1, PROMPTS_AT_ONCE // len(templates))
        groups = (classes[start : start + step] for start in range(0, len(classes), step))
        return np.concatenate([weights @ self.by_template(group, templates) for group in groups])

    def _announce(self, classes: Sequence[Class], templates: Sequence[str], total: int, quicker: str) -> None:
        """Times a sample of the prompts, in which those that are in the cache take no time."""
        self._total = total
        if total > 4 * TIMED_PROMPTS:
            picks = np.random.default_rng().integers((len(classes), len(templates)), size=(TIMED_PROMPTS, 2))
            before, sample = self.encoder.seconds, {prompts_of([classes[c]], [templates[t]])[0] for c, t in picks}
            self.encoder.embed(list(sample))
            if (seconds := (self.encoder.seconds - before) * total / len(sample)) > LONG_BUILD:
                long = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{max(2, round(seconds / 60))} minutes"
                log.warning(
                    "Encoding %s prompts will take about %s. It is quicker with %s.", f"{total:,}", long, quicker
                )


def _best_few(centred: Vectors) -> tuple[list[int], Vectors]:
    """[classes, templates, dim] -> the templates whose least-squares fit of the mean is best, picked one by one."""
    gram = np.einsum("csd,ctd->st", centred, centred, dtype=np.float64, optimize=True)
    target, chosen = gram.mean(1), list[int]()

    def weights(some: list[int]) -> Vectors:
        return np.asarray(np.linalg.lstsq(gram[np.ix_(some, some)], target[some])[0], np.float32)

    for _ in range(FEW_TEMPLATES):
        options = ([*chosen, n] for n in range(len(gram)) if n not in chosen)
        chosen = max(options, key=lambda some: float(target[some] @ weights(some)))
    return chosen, weights(chosen)
