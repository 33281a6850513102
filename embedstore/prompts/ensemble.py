"""Averages many prompts for each class into one prototype."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError, a_few
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class
from embedstore.prompts.templates import fill
from embedstore.vectors import Vectors, unit

log = logging.getLogger(__name__)

MAX_PROMPTS = 2_000_000  # room for ImageNet-21k in OpenAI's 80 templates
PROMPTS_AT_ONCE = 16_384  # in memory; the model's batches are cut from these, across classes
TIMED_PROMPTS = 64  # the sample from which the time of a build is estimated
LONG_BUILD_SECONDS = 60  # a build that will take longer gets a warning

# These are for --fast, and were chosen on the names of Caltech-101.
FAST_TEMPLATES = 6  # the templates that every class gets
MIN_ANCHORS = 4  # anchors are the classes that get every template
MAX_ANCHORS = 12
CLASSES_PER_ANCHOR = 8  # sets the number of anchors between those limits


def count_prompts(classes: Sequence[Class], templates: Sequence[str]) -> int:
    """Returns the number of prompts, and refuses a job that would take days."""
    name_count = sum(len(class_.names) for class_ in classes)
    count = name_count * len(templates)
    if count > MAX_PROMPTS:
        raise EmbedstoreError(
            f"{len(classes):,} classes in {len(templates):,} templates are {count:,} prompts, and the limit is "
            f"{MAX_PROMPTS:,}. Use fewer templates, such as --templates openai-7 or single."
        )
    return count


def prompts_of(classes: Sequence[Class], templates: Sequence[str]) -> list[str]:
    """Returns every prompt, ordered by class, then by name, then by template."""
    prompts = []
    for class_ in classes:
        for name in class_.names:
            prompts += [fill(template, name, class_.parent) for template in templates]
    return prompts


def can_approximate(classes: Sequence[Class], templates: Sequence[str]) -> bool:
    """Returns whether there are enough classes and templates for --fast to save work."""
    return len(classes) > MIN_ANCHORS and len(templates) >= 2 * FAST_TEMPLATES


@dataclass
class Ensemble:
    """Encodes the prompts of classes, and averages them into prototypes."""

    encoder: PromptEncoder
    raw: bool = False  # whether the prompts' vectors are averaged without being normalised first
    progress: Callable[[int, int], None] | None = None  # is told the prompts that are done, and their total
    used: int = 0  # the prompts that have gone into prototypes so far
    _planned: int = 0  # the prompts that the whole build will use

    def exact(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """Returns unit-length [classes, dim]: the mean over all templates."""
        self._planned = count_prompts(classes, templates)
        quicker = "--fast, or --templates openai-7" if can_approximate(classes, templates) else "--templates single"
        self._warn_if_slow(classes, templates, quicker)
        weights = np.ones(len(templates), np.float32)
        sums = self._weighted_sum(classes, templates, weights)
        self._refuse_indistinguishable(classes, templates)
        return unit(sums)

    def approximate(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """Returns nearly what `exact` does, from far fewer prompts.

        A template shifts all names in much the same way. So a few classes, the anchors, are put into every template,
        and show which few templates, with which weights and offset, give the mean of all.
        """
        anchor_count = min(max(len(classes) // CLASSES_PER_ANCHOR, MIN_ANCHORS), MAX_ANCHORS)
        anchors = [classes[n] for n in np.linspace(0, len(classes) - 1, anchor_count, dtype=int)]
        self._planned = count_prompts(anchors, templates) + count_prompts(classes, templates[:FAST_TEMPLATES])
        self._warn_if_slow(anchors, templates, "--templates single")

        anchor_vectors = self.by_template(anchors, templates)  # [anchors, templates, dim]
        template_means = anchor_vectors.mean(0)  # [templates, dim]
        chosen, weights = _select_templates(anchor_vectors - template_means)
        offset = anchor_vectors.mean((0, 1)) - weights @ template_means[chosen]
        chosen_templates = [templates[n] for n in chosen]
        sums = self._weighted_sum(classes, chosen_templates, weights)
        self._refuse_indistinguishable(classes, chosen_templates)
        return unit(sums + offset)

    def by_template(self, classes: Sequence[Class], templates: Sequence[str]) -> Vectors:
        """Returns [classes, templates, dim]: the mean over each class's names."""
        prompts = prompts_of(classes, templates)
        self.used += len(prompts)
        vectors = self.encoder.embed(prompts, self._report_progress if self.progress else None)
        if not self.raw:
            vectors = unit(vectors)  # so that one long vector cannot outvote the other templates
        vectors = vectors.reshape(-1, len(templates), vectors.shape[1])  # [names, templates, dim]
        name_counts = np.array([len(class_.names) for class_ in classes])
        first_names = name_counts.cumsum() - name_counts
        means = np.add.reduceat(vectors, first_names) / name_counts[:, None, None]
        return np.asarray(means, np.float32)

    def _refuse_indistinguishable(self, classes: Sequence[Class], templates: Sequence[str]) -> None:
        """Raises an error if classes with different names are the same tokens to the model, in every template.

        Classes that were given the same name are allowed, because published lists such as ImageNet's have them.
        """
        groups = [list(classes)]
        for template in templates:
            groups = [part for group in groups for part in self._with_same_tokens(group, template)]
        for group in groups:
            spellings = {frozenset(map(str.casefold, prompts_of([class_], templates))) for class_ in group}
            if len(spellings) > 1:
                class_ids = a_few([class_.id for class_ in group])
                names = a_few(dict.fromkeys("|".join(class_.names) for class_ in group))
                raise EmbedstoreError(
                    f"The model cannot tell the classes {class_ids} apart, because it reads the prompts for {names} "
                    "as the same text. Spell the difference out in words, early in the prompt."
                )

    def _with_same_tokens(self, classes: Sequence[Class], template: str) -> list[list[Class]]:
        """Returns the groups of two or more classes whose prompts in this template are the same tokens."""
        if len(classes) < 2:
            return []
        digests = self.encoder.token_digests(prompts_of(classes, [template]))
        groups = defaultdict(list)
        for class_ in classes:
            class_digests = frozenset(digests[prompt] for prompt in prompts_of([class_], [template]))
            groups[class_digests].append(class_)
        return [group for group in groups.values() if len(group) > 1]

    def _report_progress(self, prompts_left: int) -> None:
        if self.progress:
            self.progress(self.used - prompts_left, max(self._planned, self.used))

    def _weighted_sum(self, classes: Sequence[Class], templates: Sequence[str], weights: Vectors) -> Vectors:
        """Returns [classes, dim]: the weighted sum over the templates, worked out for a group of classes at a time."""
        group_size = max(1, PROMPTS_AT_ONCE // len(templates))
        sums = []
        for start in range(0, len(classes), group_size):
            group = classes[start : start + group_size]
            sums.append(weights @ self.by_template(group, templates))
        return np.concatenate(sums)

    def _warn_if_slow(self, classes: Sequence[Class], templates: Sequence[str], quicker_options: str) -> None:
        """Times a sample of the prompts, and warns if all will take long. Those in the cache take no time."""
        if self._planned <= 4 * TIMED_PROMPTS:
            return
        picks = np.random.default_rng().integers((len(classes), len(templates)), size=(TIMED_PROMPTS, 2))
        sample = set()
        for class_number, template_number in picks:
            class_ = classes[class_number]
            sample.add(fill(templates[template_number], class_.names[0], class_.parent))
        seconds_before = self.encoder.seconds
        self.encoder.embed(list(sample))
        seconds = (self.encoder.seconds - seconds_before) * self._planned / len(sample)
        if seconds > LONG_BUILD_SECONDS:
            message = "Encoding %s prompts will take about %s. It is quicker with %s."
            log.warning(message, f"{self._planned:,}", _rough_duration(seconds), quicker_options)


def _rough_duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} hours"
    return f"{max(2, round(seconds / 60))} minutes"


def _select_templates(centred: Vectors) -> tuple[list[int], Vectors]:
    """Returns the few templates whose least-squares fit of the mean of all is best, and their weights.

    `centred` is [classes, templates, dim]. The templates are picked greedily, one at a time.
    """
    gram = np.einsum("csd,ctd->st", centred, centred, dtype=np.float64, optimize=True)  # [templates, templates]
    target = gram.mean(1)  # each template's inner product with the mean of all

    def fit_weights(subset: list[int]) -> Vectors:
        solution = np.linalg.lstsq(gram[np.ix_(subset, subset)], target[subset])[0]
        return np.asarray(solution, np.float32)

    def explained_variance(subset: list[int]) -> float:
        return float(target[subset] @ fit_weights(subset))

    chosen: list[int] = []
    for _ in range(FAST_TEMPLATES):
        candidates = [[*chosen, n] for n in range(len(gram)) if n not in chosen]
        chosen = max(candidates, key=explained_variance)
    return chosen, fit_weights(chosen)
