"""Corrects prototypes by a few labels.

One ridge regression learns where the prototypes go wrong: each label minus the probabilities that its image was given.
An image that was answered rightly and surely teaches it nothing, so a class without labels keeps its prototype. A
second one learns the labels themselves, and takes over where they are many and the prototypes poor. Ridge regression
has its leave-one-out answers in closed form. They set the blend of the three, and accuracy is estimated from them.

A few labels, or labels of images that are much alike, vouch for each other and look better than they are. So the
prototypes keep a share that no label can take away, and that fades as labels of different images come in. It
is smaller where the names get most of the labels wrong, and so have little to lose.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from embedstore.learning.linear import Linear, whitening
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors

# The features and the regressions
SHRINKAGE = 0.3  # of the covariance among neighbours: see `whitening`
CLUSTER_POWER = 0.2  # a direction is scaled by the variance between neighbourhoods, to this power
INTERCEPT = 0.1  # the value of the constant feature
RIDGE = 0.1  # the penalty on the coefficients

# The blend
DEFAULT_WEIGHTS = np.array([1.0, 8.0, 3.0])  # of the prototypes, and of the two regressions
LABELS_PER_FACTOR = 12  # each weight may move by a factor of e for every so many labels
LIKELIHOOD_FLOOR = 0.001  # without it, one confident mistake among five labels would discredit the prototypes
MAX_LOGITS = 1_000_000  # that the weights are chosen on

# The share that no label can take away
TEXT_PRIOR_WEIGHT = 0.5  # the weight of the prototypes that come from the names
START_PRIOR_WEIGHT = 0.25  # the weight of the prototypes as they were refined without labels
FEW_LABELS = 3  # the share is kept in full up to this many labels a class
ALIKE_COSINE = 0.95  # images that are this close count as one label
MAX_COMPARED = 256  # labels of one class that are compared for that
GOOD_NAME_ACCURACY = 0.6  # names with this accuracy on the labels keep all of their share


def fit_features(vectors: Vectors) -> Linear:
    """Learns a map from vectors to features, from a sample of the collection and no labels.

    Directions in which neighbours differ are noise, and shrink. Those in which neighbourhoods differ grow.
    """
    centre = vectors.mean(0)
    centred = vectors - centre
    neighbours = nearest_neighbours(centred)
    local_means = np.zeros_like(centred)
    for column in neighbours.T:
        local_means += centred[column] / neighbours.shape[1]

    noise_covariance = (centred - local_means).T @ (centred - local_means) / len(centred)
    whiten = whitening(noise_covariance, SHRINKAGE)
    variances, axes = np.linalg.eigh(whiten.T @ (local_means.T @ local_means) @ whiten)
    scales = (variances.clip(min=0) + 0.1 * variances.mean() + 1e-9) ** CLUSTER_POWER
    projection = whiten @ axes * scales
    mean_squared_length = ((centred.T @ centred) @ projection * projection).sum() / len(centred)
    projection /= np.sqrt(mean_squared_length) + 1e-9

    # The last feature is constant.
    weights = np.vstack([projection.T, np.zeros_like(centre)])
    bias = np.append(-centre @ projection, np.float32(INTERCEPT))
    return Linear(weights, bias)


def refine_labelled(
    text: Linear, start: Linear, features: Linear, vectors: Vectors, classes: Indices
) -> tuple[Linear, Vectors]:
    """Returns the corrected model, and each labelled row's logits [rows, classes] from a fit without that row.

    `text` is the model from the class names alone, and `start` is the model to correct.
    """
    logits = start(vectors)
    inputs = features(vectors)
    one_hot = np.zeros_like(logits)
    one_hot[np.arange(len(classes)), classes] = 1

    gram = (inputs.T @ inputs).astype(np.float64) + RIDGE * np.eye(inputs.shape[1])
    solved = inputs @ np.linalg.inv(gram).astype(np.float32)
    leverage = (solved * inputs).sum(1, keepdims=True)
    models = [start]
    held_out = [logits]
    for targets in (one_hot - softmax(logits, axis=1), one_hot):
        coefficients = targets.T @ solved
        models.append(Linear(coefficients @ features.weights, coefficients @ features.bias))
        held_out.append((inputs @ coefficients.T - leverage * targets) / (1 - leverage))

    terms = np.stack(held_out, -1)  # [rows, classes, 3]
    weights = _blend_weights(terms, classes)
    kept = _kept_share(text, start, vectors, classes)
    blend = kept
    for model, weight in zip(models, weights, strict=True):
        blend = blend + model * weight
    return blend, terms @ weights + kept(vectors)


def _kept_share(text: Linear, start: Linear, vectors: Vectors, classes: Indices) -> Linear:
    """Returns the part of the prototypes that no label can take away."""
    name_accuracy = (text(vectors).argmax(1) == classes).mean()
    name_quality = min(1, name_accuracy / GOOD_NAME_ACCURACY)
    scarcity = min(1, FEW_LABELS / _distinct_labels_per_class(vectors, classes))
    return (text * TEXT_PRIOR_WEIGHT + start * START_PRIOR_WEIGHT) * float(name_quality * scarcity) ** 2


def _distinct_labels_per_class(vectors: Vectors, classes: Indices) -> float:
    """Returns the mean number of labels of a labelled class, where images that are alike count as one."""
    counts = []
    for class_number in np.unique(classes):
        members = vectors[classes == class_number][:MAX_COMPARED]
        alike_counts = (members @ members.T >= ALIKE_COSINE).sum(1)
        counts.append((1 / alike_counts).sum())
    return float(np.mean(counts))


def _blend_weights(terms: Vectors, classes: Indices) -> Vectors:
    """Returns the weights of terms [rows, classes, 3] under which the labels are likeliest."""
    rows = np.random.default_rng(0).permutation(len(classes))[: MAX_LOGITS // terms.shape[1]]
    terms = terms[rows]
    true_cells = (np.arange(len(rows)), classes[rows])

    def weights_after(log_change: Vectors) -> Vectors:
        return np.asarray(DEFAULT_WEIGHTS * np.exp(log_change), np.float32)

    def loss_and_gradient(log_change: Vectors) -> tuple[float, Vectors]:
        weights = weights_after(log_change)
        probabilities = softmax(terms @ weights, axis=1)
        likelihoods = probabilities[true_cells] + LIKELIHOOD_FLOOR
        expected_terms = (probabilities[:, None] @ terms)[:, 0]  # [rows, 3]
        slopes = (probabilities[true_cells] / likelihoods) @ (expected_terms - terms[true_cells])
        loss = log_change @ log_change - np.log(likelihoods).sum()
        return loss, slopes * weights + 2 * log_change

    max_change = len(classes) / LABELS_PER_FACTOR
    bounds = [(-min(max_change, 4), min(max_change, 2))] * len(DEFAULT_WEIGHTS)
    result = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4)
    return weights_after(result.x)
