"""FAISS against a NumPy product."""

import hashlib

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax
from support import make_index, make_store, unit

from embedstore import EmbedstoreError, SpaceMismatch, classify
from embedstore.formats.footer import Space

random = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("classes", "top_k", "biased"), [(1, 5, False), (3, 5, False), (40, 5, True), (3000, 2, False)]
)
def test_answers_equal_a_matrix_product(classes, top_k, biased, small_parts, store, tmp_path):
    images, matrix = unit(random.normal(size=(30, 16))), unit(random.normal(size=(classes, 16)))
    bias = random.normal(0, 0.2, classes).astype(np.float32) * biased
    make_store(store, images, ["c0"] * 30)
    index = make_index(tmp_path / "index", matrix, bias=bias, temperature=0.1)
    assert classify(store, index=index, out=tmp_path / "p.parquet", top_k=top_k).images == 30

    scores = images.astype(float) @ matrix.T + bias
    probabilities = softmax(scores / 0.1, axis=1)
    table = pq.read_table(tmp_path / "p.parquet")
    for n, row in enumerate(table.to_pylist()):
        best = np.argsort(-scores[n])[:top_k]
        assert [candidate["id"] for candidate in row["top_k"]] == [f"c{k}" for k in best]
        np.testing.assert_allclose([candidate["score"] for candidate in row["top_k"]], scores[n, best], atol=1e-5)
        np.testing.assert_allclose(
            [candidate["probability"] for candidate in row["top_k"]], probabilities[n, best], atol=1e-4
        )
        assert (row["prediction"], row["score"], row["probability"]) == tuple(row["top_k"][0].values())
        assert (row["path"], row["label"], row["accepted"], row["used_for_fit"]) == (f"{n:06}.jpg", "c0", True, False)
    checksum = hashlib.sha256((index / "classes.parquet").read_bytes()).hexdigest()
    assert table.schema.metadata[b"index_checksum"].decode() == checksum


def test_a_store_and_an_index_of_different_models_are_refused(store, tmp_path):
    make_store(store, np.eye(4, dtype=np.float32), space=Space("other", "none", None, 4))
    with pytest.raises(SpaceMismatch, match="Rebuild it with --store"):
        classify(store, index=make_index(tmp_path / "index", np.eye(4, dtype=np.float32)), out=tmp_path / "p.parquet")
    assert not (tmp_path / "p.parquet").exists()


def test_a_failed_run_leaves_the_old_predictions_and_none_can_overwrite_a_part(small_parts, store, tmp_path):
    make_store(store, unit(random.normal(size=(12, 4))))
    index, out = make_index(tmp_path / "index", np.eye(4, dtype=np.float32)), tmp_path / "p.parquet"
    classify(store, index=index, out=out)
    with pytest.raises(EmbedstoreError, match="belongs to the store"):
        classify(store, index=index, out=store / "embeddings/part-000000.parquet")
    (store / "embeddings/part-000001.parquet").write_bytes(b"rot")
    with pytest.raises(EmbedstoreError, match=r"part-000001.*verify"):
        classify(store, index=index, out=out)
    assert pq.read_metadata(out).num_rows == 12
