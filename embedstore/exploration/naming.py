"""Names groups of images by the words that their images match best."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from embedstore.vectors import Indices, Vectors

COMMON_WORD_PENALTY = 0.25  # this share of a word's mean fit to all the images is taken from its fit to each
VOTERS = 200  # of each group's images vote on its words
VOTE_TEMPERATURE = 0.005  # of the softmax by which an image splits its vote among words that fit about as well
MIN_KEYWORDS = 2  # for each group
MAX_KEYWORDS = 3
MIN_VOTE_SHARE = 0.05  # that any word beyond the minimum needs
MIN_NAME_VOTES = 0.5  # a name needs this share of the votes of its group's best word


def vote_shares(vectors: Vectors, groups: Indices, word_vectors: Vectors) -> Vectors:
    """Returns [groups, words]: the share of each group's images that each word fits best.

    The words nearest to a group's mean would be "dog, goat, cat" for dogs alone. Votes show what is really in it.
    """
    common_fits = COMMON_WORD_PENALTY * (word_vectors @ vectors.mean(0))
    shares = []
    for group in range(groups.max() + 1):
        fits = vectors[groups == group][:VOTERS] @ word_vectors.T - common_fits
        shares.append(softmax(fits / VOTE_TEMPERATURE, axis=1).mean(0))
    return np.stack(shares)


def keywords_of(shares: Vectors, words: Sequence[str]) -> list[str]:
    """Returns the two or three words with the most votes, from one group's `shares`."""
    best = np.argsort(-shares, kind="stable")[:MAX_KEYWORDS]
    count = max(MIN_KEYWORDS, np.count_nonzero(shares[best] >= MIN_VOTE_SHARE))
    return [words[position] for position in best[:count]]


def name_groups(shares: Vectors, words: Sequence[str]) -> list[str]:
    """Gives each group a word, by the assignment with the most votes in which no two groups share one.

    A group for which only poor words are left gets its best word with a number, as in "dog 2".
    """
    assigned_groups, columns = linear_sum_assignment(shares, maximize=True)
    names = {}
    for group, column in zip(assigned_groups, columns, strict=True):
        is_keyword = words[column] in keywords_of(shares[group], words)
        if is_keyword and shares[group, column] >= MIN_NAME_VOTES * shares[group].max():
            names[group] = words[column]

    taken = {word.casefold() for word in words}
    for group in range(len(shares)):
        if group not in names:
            names[group] = _numbered(words[shares[group].argmax()], taken)
            taken.add(names[group].casefold())
    return [names[group] for group in range(len(shares))]


def _numbered(word: str, taken: set[str]) -> str:
    """Returns the word with the lowest number from 2 that makes a new name. `taken` is case-folded."""
    number = 2
    while f"{word} {number}".casefold() in taken:
        number += 1
    return f"{word} {number}"
