"""Corrects prototypes by a few labels.

One ridge regression learns where the prototypes go wrong: each label minus the probabilities that its image was given.
An image that was answered rightly and surely teaches it nothing. A second one learns the labels themselves, and takes
over where they are many and the prototypes poor. It starts from the prototypes' answers to the whole collection, so a
class without labels is at no disadvantage. Ridge regression has its leave-one-out answers in closed form. They set the
blend, and accuracy is estimated from them.

A few labels, or labels of images that are much alike, vouch for each other and look better than they are. So the
prototypes keep a share that no label can take away. It fades as each class gets labels of different images, and it is
smaller where the names get most of the labels wrong, and so have little to lose.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from embedstore.learning.features import FeatureSettings, fit_features
from embedstore.learning.linear import Linear, probabilities_of
from embedstore.learning.ridge import held_out_answers, ridge_solution
from embedstore.vectors import Indices, Vectors

# The constants were chosen on the sets that `pipelines.public_sets.CHOSEN_ON` names.

# The regressions
FEATURES = FeatureSettings(neighbours=4, shrinkage=1.0, cluster_power=0)  # fine classes differ within a cluster
RIDGE = 0.1  # the penalty on the coefficients
COLLECTION_RIDGE = 1.0  # the same, where the targets are the prototypes' answers
RESIDUAL_TEMPERATURE = 2  # softens the probabilities, so that a narrow win still teaches the first regression

# The blend
DEFAULT_WEIGHTS = np.array([0.3, 0.7, 8.0, 3.0])  # of the names, the model to correct, and the two regressions
LABELS_PER_FACTOR = 12  # each weight may move by a factor of e for every so many labels
LIKELIHOOD_FLOOR = 0.001  # without it, one confident mistake among five labels would discredit the prototypes
MAX_LOGITS = 1_000_000  # that the weights are chosen on

# The share that no label can take away
TEXT_PRIOR_WEIGHT = 0.5  # the weight of the prototypes that come from the names
START_PRIOR_WEIGHT = 0.25  # the weight of the prototypes as they were refined without labels
HALVING_LABELS = 1.2  # the share is halved once each class has so many labels
ABUNDANT_LABELS = 20  # or once the labelled classes have so many, so that unlabelled ones cannot block a correction
ALIKE_COSINE = 0.95  # images that are this close count as one label
MAX_COMPARED = 256  # labels of one class that are compared for that
GOOD_NAME_ACCURACY = 0.6  # names with this accuracy on the labels keep all of their share


@dataclass(frozen=True)
class Prior:
    """What is known about a collection before any label."""

    text: Linear  # the model from the class names alone
    start: Linear  # the model to correct
    features: Linear  # from vectors to the inputs of the regressions
    coefficients: Vectors  # [classes, features] of a regression on the probabilities that `start` gives
    class_shares: Vectors  # [classes]: the share of the collection that `start` puts in each class


def fit_prior(text: Linear, start: Linear, collection: Vectors, neighbours: Indices) -> Prior:
    """Works out the prior from a sample of the collection, and its `nearest_neighbours`."""
    features = fit_features(collection, neighbours, FEATURES)
    logits = start(collection)
    coefficients = probabilities_of(logits).T @ ridge_solution(features(collection), COLLECTION_RIDGE)
    class_shares = np.bincount(logits.argmax(1), minlength=logits.shape[1]) / len(logits)
    return Prior(text, start, features, coefficients, class_shares.astype(np.float32))


def refine_labelled(prior: Prior, vectors: Vectors, classes: Indices, embeddings: Vectors) -> tuple[Linear, Vectors]:
    """Returns the corrected model, and each labelled row's logits [rows, classes] from a fit without that row.

    `embeddings` are the rows' `vectors` without any layer features. They tell which images are alike.
    """
    logits = prior.start(vectors)
    inputs = prior.features(vectors)
    one_hot: Vectors = np.zeros(logits.shape, np.float32)
    one_hot[np.arange(len(classes)), classes] = 1
    mistakes = one_hot - probabilities_of(np.divide(logits, RESIDUAL_TEMPERATURE))

    solution = ridge_solution(inputs, RIDGE)
    leverage = (solution * inputs).sum(1, keepdims=True)
    models = [prior.text, prior.start]
    held_out = [prior.text(vectors), logits]
    for targets, initial in ((mistakes, np.zeros_like(prior.coefficients)), (one_hot, prior.coefficients)):
        coefficients = np.asarray(initial + (targets - inputs @ initial.T).T @ solution, np.float32)
        models.append(Linear(coefficients @ prior.features.weights, coefficients @ prior.features.bias))
        held_out.append(held_out_answers(inputs @ coefficients.T, targets, leverage))

    terms = np.stack(held_out, -1)  # [rows, classes, 4]
    weights = _blend_weights(terms, classes)
    kept_weight = _kept_weight(prior, vectors, classes, embeddings)
    kept = (prior.text * TEXT_PRIOR_WEIGHT + prior.start * START_PRIOR_WEIGHT) * kept_weight
    blend = kept
    for model, weight in zip(models, weights, strict=True):
        blend = blend + model * weight
    return blend, terms @ weights + kept(vectors)


def _kept_weight(prior: Prior, vectors: Vectors, classes: Indices, embeddings: Vectors) -> float:
    """Returns how much of their share the prototypes keep, from 0 to 1."""
    name_accuracy = (prior.text(vectors).argmax(1) == classes).mean()
    name_quality = min(1, name_accuracy / GOOD_NAME_ACCURACY) ** 2
    label_counts = _distinct_label_counts(embeddings, classes, len(prior.class_shares))
    scarcities = 1 / (1 + (label_counts / HALVING_LABELS) ** 2)
    typical_count = label_counts[label_counts > 0].mean()
    abundance = 1 + (typical_count / ABUNDANT_LABELS) ** 2
    return float(name_quality * (scarcities @ prior.class_shares) / abundance)


def _distinct_label_counts(embeddings: Vectors, classes: Indices, class_count: int) -> Vectors:
    """Returns the number of labels of each class, where images that are alike count as one."""
    counts = np.zeros(class_count, np.float32)
    for class_number in np.unique(classes):
        members = embeddings[classes == class_number][:MAX_COMPARED]
        alike_counts = (members @ members.T >= ALIKE_COSINE).sum(1)
        counts[class_number] = (1 / alike_counts).sum()
    return counts


def _blend_weights(terms: Vectors, classes: Indices) -> Vectors:
    """Returns the weights of terms [rows, classes, 4] under which the labels are likeliest."""
    rows = np.random.default_rng(0).permutation(len(classes))[: MAX_LOGITS // terms.shape[1]]
    terms = terms[rows]
    true_cells = (np.arange(len(rows)), classes[rows])

    def weights_after(log_change: Vectors) -> Vectors:
        return np.asarray(DEFAULT_WEIGHTS * np.exp(log_change), np.float32)

    def loss_and_gradient(log_change: Vectors) -> tuple[float, Vectors]:
        weights = weights_after(log_change)
        probabilities = softmax(terms @ weights, axis=1)
        likelihoods = probabilities[true_cells] + LIKELIHOOD_FLOOR
        expected_terms = (probabilities[:, None] @ terms)[:, 0]  # [rows, 4]
        slopes = (probabilities[true_cells] / likelihoods) @ (expected_terms - terms[true_cells])
        loss = log_change @ log_change - np.log(likelihoods).sum()
        return loss, slopes * weights + 2 * log_change

    max_change = len(classes) / LABELS_PER_FACTOR
    bounds = [(-min(max_change, 4), min(max_change, 2))] * len(DEFAULT_WEIGHTS)
    result = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4)
    return weights_after(result.x)
