"""Gives a negated class, such as "not a dog", a prototype and a bias that make it the complement of the thing.

The evidence for a thing is how far its score leads the mean score of a general vocabulary, less a margin. That is
linear in the image's vector, so classifying is still a search for the nearest prototype, with a bias.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embedstore.formats.index import Complement, Index
from embedstore.prompts.classes import Class
from embedstore.prompts.negation import Negation, parse_negation, unquoted
from embedstore.vectors import Vectors

MARGIN = 4.0  # in logits: the threshold of `tag`, at the usual spread of an image's scores
EVIDENCE_WEIGHT = 0.25  # is low, so that "cat" still beats "not a dog" on a cat
SUBJECT_EVIDENCE_WEIGHT = 0.5  # the same for a class with a subject, such as "man without a hat"

ARTICLE = re.compile(r"^(?:an?|the)\s+", re.IGNORECASE)
HAVING = re.compile(r"\b(?:with|has|wearing|holding)\s+", re.IGNORECASE)


def negation_of(class_: Class) -> Negation | None:
    """Returns what the negations among a class's names say together, without articles, which templates add."""
    negations = [negation for name in class_.names if (negation := parse_negation(name))]
    if not negations:
        return None
    absent = [ARTICLE.sub("", thing) for negation in negations for thing in negation.absent]
    return Negation(ARTICLE.sub("", negations[0].subject), tuple(dict.fromkeys(absent)))


def pure_negations(class_names: Mapping[str, str]) -> list[str]:
    """Returns the ids of the classes that only say what is absent: "no dog", but not "a street without cars"."""
    ids = []
    for class_id, names in class_names.items():
        negation = negation_of(Class(class_id, tuple(names.split("|"))))
        if negation and not negation.subject:
            ids.append(class_id)
    return ids


class Complements:
    """The negated ones among an index's rows, and the things that the model is shown in their place."""

    def __init__(self, rows: Sequence[Class]) -> None:
        self._negations = {n: negation for n, row in enumerate(rows) if (negation := negation_of(row))}
        self._plain_rows = [n for n in range(len(rows)) if n not in self._negations]
        plain = [replace(rows[n], names=tuple(map(unquoted, rows[n].names))) for n in self._plain_rows]
        self.to_encode = plain  # the plain rows, and then the things that only negations name
        self._position_by_key: dict[str, int] = {}
        if not self._negations:
            return

        for position, class_ in enumerate(plain):
            for name in class_.names:
                self._position_by_key.setdefault(_key(name), position)
        for negation in self._negations.values():
            for name in filter(None, [negation.subject, *negation.absent]):
                if _key(name) not in self._position_by_key:
                    self._position_by_key[_key(name)] = len(self.to_encode)
                    self.to_encode.append(Class(name, (name,)))

    def apply(self, index: Index, vocabulary: Callable[[], Vectors]) -> Index:
        """Takes an index whose prototypes are still those of `to_encode`, and returns it with one for each row.

        A thing that is negated, but is no class, gets a background. So a dog is never accepted as "not a dog".
        """
        if not self._negations:
            return index
        encoded = index.prototypes
        # The last column of these vectors is the bias.
        texts = np.pad(encoded, ((0, 0), (0, 1)))
        baseline = np.append(vocabulary().mean(0), np.float32(MARGIN * index.temperature))
        rows = dict(zip(self._plain_rows, texts, strict=False))
        complements = {}
        ids = list(index.ids)

        for row, negation in self._negations.items():
            absent = [self._position_by_key[_key(thing)] for thing in negation.absent]
            opposites = [self._opposite(negation.subject, thing) for thing in negation.absent]
            if negation.subject:
                subject = self._position_by_key[_key(negation.subject)]
                anchor = texts[subject if opposites[0] is None else opposites[0]]
                rows[row] = anchor - SUBJECT_EVIDENCE_WEIGHT * (texts[absent].mean(0) - baseline)
                complements[row] = Complement(encoded[absent], encoded[subject])
            else:
                rows[row] = baseline - EVIDENCE_WEIGHT * (texts[absent].mean(0) - baseline)
                complements[row] = Complement(encoded[absent], None)

            for thing, position, opposite in zip(negation.absent, absent, opposites, strict=True):
                if opposite is None and not index.background[row]:
                    # This beats the negated class exactly where there is evidence for the thing.
                    rows[len(ids)] = rows[row] + EVIDENCE_WEIGHT * (texts[position] - baseline)
                    complements[len(ids)] = complements[row]
                    ids.append(f"{thing} (against {index.ids[row]})")

        matrix = np.stack([rows[row] for row in range(len(ids))]).astype(np.float32)
        added_ids = ids[len(index.ids) :]
        return replace(
            index,
            ids=ids,
            names=index.names + added_ids,
            prototypes=np.ascontiguousarray(matrix[:, :-1]),
            bias=np.ascontiguousarray(matrix[:, -1]),
            background=np.append(index.background, np.ones(len(added_ids), bool)),
            complements=complements,
        )

    def _opposite(self, subject: str, thing: str) -> int | None:
        """Returns the position of the plain row that affirms the thing: "man with a hat", or else "hat"."""
        for name in (f"{subject} {thing}", thing):
            position = self._position_by_key.get(_key(name))
            if position is not None and position < len(self._plain_rows):
                return position
        return None


def _key(name: str) -> str:
    """Returns a name without what varies between "no dogs" and its opposite: case, plurals, articles and "with"."""
    words = re.split(r"[\s_-]+", HAVING.sub("", name).casefold().strip())
    return " ".join(word.removesuffix("s") for word in words if word not in ("a", "an", "the"))
