"""Learns a class from a few images of it, with no image that is known to be of another class.

The collection stands in for those. A class's direction leads from the collection's centre to the mean of its examples,
and an image is of the class if it has come about half of that way.

The constants were chosen on EuroSAT and Imagenette. `pipelines.refining` measures them on other sets.
"""

from collections.abc import Sequence

import numpy as np

from embedstore.learning.features import FeatureSettings, fit_features
from embedstore.learning.linear import Linear, whitening
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.vectors import Vectors

FEATURES = FeatureSettings(neighbours=10, shrinkage=0.3, cluster_power=0.2)  # a whole cluster should stand out
SHRINKAGE = 20  # of the collection's covariance, so that only its strongest directions are damped: see `whitening`
BOUNDARY = 0.45  # the share of a typical member's score from which an image is of the class
SLOPE = 8.0  # logits between the collection's centre and a typical member

# A typical member's score is estimated in three ways. Each errs on the low side somewhere, so the highest counts.
NEAREST_IMAGES = 10  # of the collection are taken to be members,
NEAREST_SHARE = 0.65  # and a typical member has this share of their score
OWN_SHARE = 0.4  # or this share of the score of the examples' own mean


def contrast_features(collection: Vectors) -> Linear:
    """Learns a map to centred features in which one class stands out from all the rest of the collection.

    A few directions, such as land against water, make up most of a collection's variance. They would put half of the
    images on the side of any class, so they are damped.
    """
    with_constant = fit_features(collection, nearest_neighbours(collection), FEATURES)
    features = Linear(with_constant.weights[:-1], with_constant.bias[:-1])
    values = features(collection)
    whiten = whitening(values.T @ values / len(values), SHRINKAGE)
    whiten /= np.sqrt(np.square(values @ whiten).sum(1).mean()) + 1e-9
    return Linear(whiten.T @ features.weights, whiten.T @ features.bias)


def fit_examples(examples: Sequence[Vectors], others: Vectors) -> Linear:
    """Returns a yes-or-no logit for each class, from its examples and from `others`, a sample of the collection."""
    features = contrast_features(np.concatenate([*examples, others]))
    members = [features(vectors) for vectors in examples]
    means = np.stack([rows.mean(0) for rows in members])  # [classes, features]

    typical_scores = OWN_SHARE * np.square(means).sum(1)
    typical_scores = np.maximum(typical_scores, np.array([_held_out_score(rows) for rows in members], np.float32))
    if len(others):
        nearest_scores = np.sort(features(others) @ means.T, axis=0)[-NEAREST_IMAGES:]
        typical_scores = np.maximum(typical_scores, NEAREST_SHARE * nearest_scores.mean(0))

    # All classes share one scale, so that the one with the nearest mean has the highest logit.
    scores = Linear(means @ features.weights, means @ features.bias - BOUNDARY * typical_scores)
    return scores * (SLOPE / float(typical_scores.mean() + 1e-9))


def _held_out_score(members: Vectors) -> float:
    """Returns the mean score of an example by the mean of the other examples, or 0 if there is no other."""
    pairs = len(members) * (len(members) - 1)
    pair_sum = np.square(members.sum(0)).sum() - np.square(members).sum()
    return float(pair_sum / pairs) if pairs else 0.0
