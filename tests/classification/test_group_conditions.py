"""--where on the columns of a file that --group-by wrote."""

import numpy as np
import pytest
from support import make_index, make_store, put

from embedstore import Searcher, attach, classify

AXES = np.eye(8, dtype=np.float32)


@pytest.mark.parametrize(
    ("where", "numbers"),
    [
        ("prediction = 'c0'", [0, 2, 4]),
        ("prediction = 'c1'", [1, 3, 5]),
        ("images = 1", [5]),
        ("prediction = 'c0' AND path > '000001.jpg'", [2, 4]),
        ("prediction IS NULL", [6]),
    ],
)
def test_a_groups_answer_holds_for_each_of_its_images(where, numbers, small_parts, store, tmp_path):
    make_store(store, AXES[[0, 1, 0, 1, 7, 1, 0]])
    rows = [f"{n:06}.jpg,{sku}" for n, sku in enumerate("ababa")]
    attach(store, put(tmp_path / "skus.csv", "\n".join(["path,sku", *rows])))
    out = tmp_path / "p.parquet"
    classify(store, index=make_index(tmp_path / "index", AXES[:2]), out=out, group_by="sku", where="path < '000006'")
    hits = Searcher(store).search(AXES[:1], where=where, predictions=out)
    assert sorted(hits["path"].to_pylist()) == [f"{n:06}.jpg" for n in numbers]
