"""An image without a tag was answered no, which is not a doubt."""

from dataclasses import replace

import numpy as np
import pytest
from support import make_index, make_store, put

from embedstore import export, tag
from embedstore.formats.index import read_index, write_index

AXES = np.eye(32, dtype=np.float32)


@pytest.mark.parametrize("classes", [["dog"], ["dog", "cat"]])
def test_an_image_without_a_tag_is_none_of_these(classes, store, tmp_path):
    for n in range(3):
        put(tmp_path / f"photos/{n:06}.jpg", n)
    make_store(store, AXES[[0, 5, 6]], sources=[str(tmp_path / "photos")] * 3)
    index = make_index(tmp_path / "index", AXES[: len(classes)], classes)
    write_index(replace(read_index(index), vocabulary=AXES[3:]), index)
    tag(store, index=index, out=tmp_path / "t.parquet")

    root = tmp_path / "sorted"
    summary = export(tmp_path / "t.parquet", folders=root)
    files = sorted(file.relative_to(root).as_posix() for file in root.rglob("*.jpg"))
    assert files == ["dog/000000.jpg", "none of these/000001.jpg", "none of these/000002.jpg"]
    assert (summary.not_sure, summary.none_of_these) == (0, 2)
