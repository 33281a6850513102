"""Finds how many lists and candidates a search of a new segment needs, and measures the recall that they give."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedstore.retrieval.candidates import find_candidates
from embedstore.retrieval.segment import TUNED_K, SearchParams, Segment
from embedstore.vectors import Indices, Vectors

TRUE_NEIGHBOURS = 64  # True hits kept for each query. Copies of the tenth are as good as it is, so ten are too few.
TIE_TOLERANCE = 1e-6  # Scores that differ by less than this count as equal.
TARGET_RECALL = 0.997  # Asked of the few tuning queries, so that other queries get 0.99.
SAFETY_MARGIN = 1.2  # The chosen probes and candidates are multiplied by this, for the same reason.
CANDIDATE_COUNTS = (160, 225, 320, 450, 640, 1280, 2560, 5120)  # The numbers of candidates to choose from.
TRIAL_CANDIDATES = 640  # Fetched while the number of probes is chosen.
MIN_PROBES = 32  # A new image may lie between the clusters, where none of the stored tuning queries does.


def tune_segment(
    segment: Segment, queries: Vectors, image_count: int, true_scores: Vectors, true_rows: Indices
) -> dict[str, SearchParams]:
    """Returns the search parameters for "image" and for "text" queries, leaving out a kind that has no queries.

    The first `image_count` queries are stored rows, and the others are texts. `true_scores` and `true_rows` are
    [queries, TRUE_NEIGHBOURS], best first.
    """
    # An image query is a stored row, whose first hit is itself and proves nothing.
    kinds = (("image", slice(image_count), 1), ("text", slice(image_count, None), 0))
    params = {}
    for kind, selected, self_hits in kinds:
        if not len(queries[selected]):
            continue
        true_hits = []
        for scores, rows in zip(true_scores[selected], true_rows[selected], strict=True):
            tenth_score = scores[TUNED_K - 1 + self_hits]
            true_hits.append(rows[scores >= tenth_score - TIE_TOLERANCE])
        params[kind] = _tune(segment, queries[selected], true_hits, self_hits)
    return params


def _tune(segment: Segment, queries: Vectors, true_hits: list[Indices], self_hits: int) -> SearchParams:
    """Chooses the parameters on half of the queries, and measures their recall on the other half.

    A query's true hits are all the rows that are as good as its true tenth.
    """
    tuning_half = slice(0, None, 2)
    test_half = slice(1, None, 2)

    def measure_recalls(params: SearchParams, half: slice, candidate_counts: Sequence[int]) -> list[float]:
        """Returns the recall that each number of candidates gives."""
        hits = np.zeros(len(candidate_counts))
        for query, truth in zip(queries[half], true_hits[half], strict=True):
            _, rows = find_candidates(segment, query, TUNED_K, None, params=params)
            is_hit = np.isin(rows, truth)
            hits += [np.clip(is_hit[:count].sum() - self_hits, 0, TUNED_K) for count in candidate_counts]
        possible_hits = TUNED_K * len(queries[half])
        return list((hits / possible_hits).tolist())

    list_count = segment.lists.nlist
    for trial in _trials(list_count):
        recalls = measure_recalls(trial, tuning_half, CANDIDATE_COUNTS)
        if recalls[-1] >= TARGET_RECALL:
            break

    reachable = min(TARGET_RECALL, recalls[-1])
    enough = next(count for count, recall in zip(CANDIDATE_COUNTS, recalls, strict=True) if recall >= reachable)
    probes = max(MIN_PROBES, math.ceil(SAFETY_MARGIN * trial.probes))
    chosen = SearchParams(probes=min(list_count, probes), candidates=math.ceil(SAFETY_MARGIN * enough))
    [recall] = measure_recalls(chosen, test_half, [chosen.candidates])
    return replace(chosen, recall=recall)


def _trials(list_count: int) -> list[SearchParams]:
    """Returns the parameters to try, cheapest first. The probes rise from 1/128 of the lists by factors of sqrt(2)."""
    probe_counts = {math.ceil(list_count / 2 ** (step / 2)) for step in range(15)}
    trials = [SearchParams(probes, TRIAL_CANDIDATES) for probes in sorted(probe_counts)]
    trials.append(SearchParams(list_count, CANDIDATE_COUNTS[-1]))
    return trials
