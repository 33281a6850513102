"""How much of a store its search index covers, and how well."""

from dataclasses import dataclass

import numpy as np

from embedstore.formats.store.reader import Store
from embedstore.retrieval.segment import Segments


@dataclass(frozen=True)
class SearchSummary:
    indexed: int
    """The images that the index covers. The others are scanned."""
    stale_parts: int
    """The parts that it does not cover."""
    text_recall: float | None
    """Recall@10, as build-search measured it. None if it could not, or if the store is so small that it is exact."""
    image_recall: float | None
    indexed_now: int = 0


def summarise(store: Store) -> SearchSummary:
    parts = store.current_parts()
    segments = Segments(store).assign(parts)
    rows = {each: int(np.diff(each.starts)[live].sum()) for each, live in segments.items()}

    def recall(kind: str) -> float | None:
        measured = [
            (each.efforts[kind].recall, count) for each, count in rows.items() if kind in each.efforts and count
        ]
        return (
            sum(recall * count for recall, count in measured) / sum(count for _, count in measured)
            if measured
            else None
        )

    return SearchSummary(
        sum(rows.values()), len(parts) - sum(map(len, segments.values())), recall("text"), recall("image")
    )
