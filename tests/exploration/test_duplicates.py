"""duplicates against comparing everything with everything."""

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from support import make_store, put, unit

from embedstore import duplicates
from embedstore.exploration import near_duplicates


def groups(table):
    found = {}
    for row in table.to_pylist():
        found.setdefault((row["group"], row["kind"], row["crosses_sources"]), []).append(row["path"])
    return found


def test_exact_copies_and_the_leak_between_two_sources(photos, encode, store, tmp_path):
    put(photos / "birds/hen-again.jpg", 0)
    encode(photos, put(tmp_path / "test/leak.jpg", 2).parent)
    assert groups(duplicates(store, threshold=1)) == {
        (1, "exact", True): ["foxes/fox.jpg", "leak.jpg"],
        (2, "exact", False): ["birds/hen-again.jpg", "birds/hen.jpg"],
    }


@pytest.mark.parametrize("max_exact_rows", [10**6, 100], ids=["all pairs", "cells"])
def test_similar_images_are_those_that_all_pairs_give(max_exact_rows, store, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_EXACT_ROWS", max_exact_rows)
    monkeypatch.setattr(near_duplicates, "BLOCK_ROWS", 128)
    random = np.random.default_rng(0)
    originals = unit(random.normal(size=(1500, 48)))
    copies = originals[[*range(100), *range(20), *[999] * 200]]  # pairs, triples and a crowd
    matrix = unit(np.concatenate([originals, copies + random.normal(0, 0.01, copies.shape)]))
    found = groups(duplicates(make_store(store, matrix), threshold=0.97))

    components = connected_components(matrix @ matrix.T >= 0.97)[1]
    expected = [[f"{n:06}.jpg" for n in np.flatnonzero(components == component)] for component in set(components)]
    assert sorted(found.values()) == sorted(paths for paths in expected if len(paths) > 1)
    assert {key[1:] for key in found} == {("similar", False)}


def test_a_store_without_copies_has_no_groups(store):
    assert len(duplicates(make_store(store, np.eye(4, dtype=np.float32)))) == 0


def test_memory_does_not_grow_with_the_square_of_a_group(store):
    import tracemalloc

    random = np.random.default_rng(0)
    make_store(store, unit(random.normal(size=32) + random.normal(0, 0.02, (5000, 32))))
    tracemalloc.start()
    found, (_, peak) = duplicates(store, threshold=0.97), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found["group"].to_pylist() == [1] * 5000
    assert peak < 100e6  # its 25 million pairs would take 400 MB
