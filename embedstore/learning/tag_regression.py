"""Learns from true tags how to correct the logits that the class names give, each class as a yes-or-no question.

A ridge regression learns each class from the images' vectors. Its leave-one-out answers have a closed form, and a
logistic regression weighs them against the names. That is done twice: once trusting the names, with small changes that
all classes share, and once doubting them. Each class gets a mean of the two, by how likely each makes its labels. So a
name that works is left nearly as it is, and one that does not is overruled by twenty labels. As far as a name is in
doubt, the unlabelled images help too: see `self_training.py`.

The constants were chosen on coco128, steel defects, textures, groceries and small photos. `pipelines.tagging` and
`pipelines.yes_or_no` measure them on other sets.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from embedstore.classification.tag_corrections import Correction
from embedstore.learning.linear import Linear
from embedstore.learning.pca import principal_axes
from embedstore.learning.regressions import INTERCEPT, Mask, Matrix, logistic, ridge
from embedstore.learning.self_training import SelfTrainer
from embedstore.vectors import Vectors

# The principal components that the labels are regressed on. `refine` damps the directions in which neighbours differ,
# but those hold the answer to a question such as "is it blurry?".
MIN_COMPONENTS = 40
COMPONENTS_PER_LABEL = 2
SHRINKAGE = 0.025  # is added to each variance before whitening, so that only the strongest components are damped

# Priors for the weights of a trusted name's terms: its logit, a constant, and the ridge regression's answer.
TRUSTING_WEIGHTS = np.array([1.0, 0.0, 2.0])
SHARED_SPREADS = np.array([0.1, 0.2, 2.0])  # how far labels are expected to move the weights of all classes
CLASS_SPREADS = np.array([0.05, 0.8, 1.0])  # and then those of each class
# A doubted name's logit is standardised over the collection, and its denoised score is a fourth term.
DOUBTING_WEIGHTS = np.array([0.5, -2.2, 9.0, 0.7])
DOUBTING_SPREADS = np.array([0.5, 1.5, 4.0, 1.0])
PRIOR_DOUBT = -1.0  # the log odds that a single name is to be doubted. Among many, each is doubted less.

SELF_TRAINED_SHARE = 0.8  # of a doubted class's logit comes from the unlabelled images,
FEW_LABELS = 50  # and less where it has more labels than this
MIN_SELF_TRAINED_ROWS = 100  # a smaller collection teaches nothing

# People label about as many images with a class as without, however rare it is. That must not make it seem common.
MIN_PICKED_SHARE = 0.2  # of the labels say yes, where they were picked in that way
PICKED_RANGE = (1.3, 2.3)  # over so many standard errors, the labelled images cease to pass for a random sample
PREVALENCE_ROUNDS = 3  # of estimating a class's share of the collection. More would feed on their own errors.
MAX_SHIFT = 3.0  # in logits


class Images(NamedTuple):
    """What the regression sees of some images."""

    logits: Vectors  # [rows, classes], by the names
    vectors: Vectors  # [rows, dim]


def fit_tags(labelled: Images, is_shown: Mask, is_known: Mask, collection: Images) -> Correction:
    """Returns a correction that is learned from `is_shown` [rows, classes] where `is_known`.

    `collection` is a random sample of all the images.
    """
    to_components = _principal_components(collection.vectors)
    labelled = Images(labelled.logits, to_components(labelled.vectors))
    collection = Images(collection.logits, to_components(collection.vectors))
    trainer = SelfTrainer(collection.vectors)
    fit, doubts = _fit_labels(labelled, is_shown, is_known, collection, trainer)

    if len(collection.vectors) >= MIN_SELF_TRAINED_ROWS:
        scarcity = FEW_LABELS / is_known.sum(0).clip(min=FEW_LABELS)
        shares = (SELF_TRAINED_SHARE * doubts * scarcity).astype(np.float32)
        retrained = trainer.retrained(fit(*collection), shares)
        fit = Correction(
            name_weights=(1 - shares) * fit.name_weights,
            weights=(1 - shares[:, None]) * fit.weights + shares[:, None] * retrained.weights,
            offsets=(1 - shares) * fit.offsets + shares * retrained.bias,
        )
    offsets = fit.offsets + fit.weights @ to_components.bias
    return Correction(fit.name_weights, fit.weights @ to_components.weights, offsets)


def _principal_components(vectors: Vectors) -> Linear:
    """Returns a map to all the principal components, strongest first, whose variances add up to 1."""
    centre = vectors.mean(0)
    centred = vectors - centre
    axes = principal_axes(centred, min(centred.shape))[:, ::-1]
    axes = axes / np.float32(np.sqrt(centred.var(0).sum()) + 1e-6)
    return Linear(axes.T, -centre @ axes)


def _fit_labels(
    labelled: Images, is_shown: Mask, is_known: Mask, collection: Images, trainer: SelfTrainer
) -> tuple[Correction, Matrix]:
    """Returns a correction on principal components, and the probability that each name is to be doubted."""
    by_labels, held_out = _regress_labels(labelled.vectors, is_shown, is_known, collection.vectors)
    means = collection.logits.mean(0)
    spreads = collection.logits.std(0).clip(min=0.1)
    denoised = trainer.denoised_names((collection.logits - means) / spreads)

    term_list = [labelled.logits, np.ones_like(held_out), held_out, denoised(labelled.vectors)]
    terms = np.stack([term.T for term in term_list], -1)  # [classes, rows, 4]
    term_weights, doubts = _weigh_terms(terms, is_shown.T, is_known.T, means, spreads)
    name_weights, offsets, label_weights, denoised_weights = term_weights.T.astype(np.float32)
    weights = label_weights[:, None] * by_labels.weights + denoised_weights[:, None] * denoised.weights
    fit = Correction(name_weights, weights, offsets + label_weights * by_labels.bias)

    held_out_logits = np.einsum("crt,ct->rc", terms, term_weights)
    shifts = _prevalence_shifts(held_out_logits, is_shown, is_known, fit(*collection))
    return replace(fit, offsets=fit.offsets + shifts), doubts


def _regress_labels(components: Vectors, is_shown: Mask, is_known: Mask, collection: Vectors) -> tuple[Linear, Vectors]:
    """Returns a ridge regression on the strongest components, and each row's answers from a fit without it."""
    count = max(MIN_COMPONENTS, COMPONENTS_PER_LABEL * len(components))
    variances = collection[:, :count].var(0)
    scales = 1 / np.sqrt(variances + SHRINKAGE)
    scales /= np.sqrt(variances @ np.square(scales)) + 1e-6
    coefficients, held_out = ridge(components[:, :count] * scales, is_shown, is_known)

    weights = np.zeros((len(coefficients), components.shape[1]), np.float32)
    weights[:, :count] = coefficients[:, :-1] * scales
    return Linear(weights, INTERCEPT * coefficients[:, -1]), held_out


def _weigh_terms(terms: Vectors, truth: Mask, counts: Mask, means: Vectors, spreads: Vectors) -> tuple[Matrix, Matrix]:
    """Returns the weights [classes, 4] of the terms, and the probability that each name is to be doubted.

    `means` and `spreads` are those of the names' logits over the collection.
    """
    class_count = len(terms)
    trusted_terms = terms[:, :, :3]
    as_one_class = (trusted_terms.reshape(1, -1, 3), truth.reshape(1, -1), counts.reshape(1, -1))
    shared = logistic(*as_one_class, TRUSTING_WEIGHTS, SHARED_SPREADS)
    trusting = logistic(trusted_terms, truth, counts, shared.weights, CLASS_SPREADS)
    trusting_evidence = trusting.log_likelihood - trusting.log_complexity - shared.log_complexity / class_count

    doubted_terms = terms.copy()
    doubted_terms[:, :, 0] = (terms[:, :, 0] - means[:, None]) / spreads[:, None]
    doubting = logistic(doubted_terms, truth, counts, DOUBTING_WEIGHTS, DOUBTING_SPREADS)
    doubting.weights[:, 0] /= spreads
    doubting.weights[:, 1] -= doubting.weights[:, 0] * means
    doubting_evidence = doubting.log_likelihood - doubting.log_complexity

    has_labels = counts.any(1)
    doubts = has_labels * expit(PRIOR_DOUBT - math.log(class_count) + doubting_evidence - trusting_evidence)
    weights = doubts[:, None] * doubting.weights
    weights[:, :3] += (1 - doubts[:, None]) * trusting.weights
    weights[:, 2] = weights[:, 2].clip(min=0)  # leaving a label out tilts a useless fit against it, which is no signal
    weights[~has_labels] = (1, 0, 0, 0)
    return weights, doubts


def _prevalence_shifts(held_out: Vectors, is_shown: Mask, is_known: Mask, collection: Vectors) -> Vectors:
    """Returns what to add to each class's logits, if its labelled images are clearly no random sample.

    `held_out` and `collection` are logits [rows, classes]. A class's share of the collection is estimated by EM.
    """
    label_counts = is_known.sum(0).clip(min=1)
    yes_shares = ((is_shown & is_known).sum(0) + 0.5) / (label_counts + 1)
    shifts = np.zeros(len(yes_shares))
    for _ in range(PREVALENCE_ROUNDS):
        prevalences = expit(collection + shifts).mean(0)
        shifts = (logit(prevalences) - logit(yes_shares)).clip(-MAX_SHIFT, MAX_SHIFT)

    probabilities = expit(collection)
    gaps = expit(held_out).sum(0, where=is_known) / label_counts - probabilities.mean(0)
    standard_errors = probabilities.std(0) / np.sqrt(label_counts) + 1e-3
    shifts *= np.interp(np.abs(gaps) / standard_errors, PICKED_RANGE, (0, 1))
    may_be_picked = (yes_shares > MIN_PICKED_SHARE) & (is_shown & is_known).any(0)
    return np.where(may_be_picked, shifts, 0).astype(np.float32)
