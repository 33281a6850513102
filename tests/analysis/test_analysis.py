"""evaluate and sql against counts made by hand, and SciPy's statistics."""

import threading

import numpy as np
import pytest
from scipy.stats import binomtest
from support import make_index, make_store, put, unit

from embedstore import EmbedstoreError, attach, classify, evaluate, info, sql
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import Writer, lock_store

IDS = ["007", "7", "it's"]
# label, nearest class, how many
IMAGES = [("007", 0, 6), ("007", 1, 3), ("007", 2, 1), ("7", 1, 4), ("it's", 0, 2), ("NA", 0, 3), (None, 1, 5)]


@pytest.fixture
def folder(tmp_path):
    """A name that a glob, a hive reader or a careless quote would each trip on."""
    return tmp_path / "label=cat" / "it's [1]"


@pytest.fixture
def predict(folder):
    nearest = [k for _, k, count in IMAGES for _ in range(count)]
    make_store(
        folder / "store", np.eye(3, dtype=np.float32)[nearest], [name for name, _, n in IMAGES for _ in range(n)]
    )

    def run(name, order=(0, 1, 2), **options):
        index = make_index(folder / name, np.eye(3, dtype=np.float32)[list(order)], IDS)
        classify(folder / "store", index=index, out=folder / f"{name}.parquet", **options)
        return folder / f"{name}.parquet"

    return run


def test_each_class_is_scored_and_foreign_labels_are_set_apart(predict, caplog):
    result = evaluate(predict("a"))
    (overall,), (first, second, third) = result.overall.to_pylist(), result.classes.to_pylist()
    assert (overall["count"], overall["top1"], overall["top5"]) == (16, 10 / 16, 1)
    assert overall["mean_per_class"] == pytest.approx((0.6 + 1 + 0) / 3)
    assert (first["label"], first["count"], first["accuracy"], first["precision"]) == ("007", 10, 0.6, 6 / 8)
    assert (first["mistaken_for"], first["mistaken_count"], second["mistaken_for"]) == ("7", 3, None)
    for row in (first, second, third):
        expected = binomtest(row["correct"], row["count"]).proportion_ci(method="wilson")
        assert (row["low"], row["high"]) == pytest.approx(expected, abs=1e-6)
    assert (result.unlabelled, result.unknown_labels) == (5, {"NA": 3})
    assert "not among the classes ('NA')" in caplog.text


def test_top5_is_unknown_when_fewer_were_kept(predict):
    assert evaluate(predict("a", top_k=2)).overall["top5"].to_pylist() == [None]


def test_runs_are_compared_with_a_paired_test(predict):
    result = evaluate([predict("a"), predict("b", order=(1, 0, 2))])
    first, second = result.overall.to_pylist()
    assert (first["run"], first["difference"], second["run"], second["difference"]) == ("a", None, "b", -7 / 16)
    assert second["p_value"] == pytest.approx(binomtest(3, 13).pvalue)
    assert result.classes["difference"].to_pylist()[3:] == pytest.approx([-0.3, -1, 0])
    assert evaluate([predict("a"), predict("same")]).overall["p_value"][1].as_py() == 1


def test_runs_are_compared_on_their_common_images(predict, folder, caplog):
    whole = predict("a")
    make_store(folder / "fewer", np.eye(3, dtype=np.float32)[[0, 1]], ["007", "007"])
    classify(folder / "fewer", index=folder / "a", out=folder / "fewer.parquet")
    assert evaluate([whole, folder / "fewer.parquet"]).overall["top1"].to_pylist() == [1, 0.5]
    assert "22 are not in every file" in caplog.text


def test_a_label_file_overrides_only_the_rows_it_names(predict, tmp_path, caplog):
    labels = put(tmp_path / "labels.csv", "path,label\n000000.jpg,7\n/images/000023.jpg,7\nghost.jpg,7\n")
    result = evaluate(predict("a"), labels=labels)
    assert (result.classes["count"].to_pylist(), result.unlabelled) == ([9, 6, 2], 4)
    assert "'ghost.jpg'" in caplog.text


def test_folders_label_predictions_afterwards(photos, encode, store, tmp_path):
    from embedstore import build_prototypes

    encode(photos)
    build_prototypes(store=store, classes=["birds", "foxes"], templates="bare", out=tmp_path / "index")
    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    with pytest.raises(EmbedstoreError, match="3 have no label"):
        evaluate(tmp_path / "p.parquet")
    assert evaluate(tmp_path / "p.parquet", labels="folders").classes["count"].to_pylist() == [2, 1]


def test_the_five_views(predict, folder):
    def one(query):
        return list(sql(query, store=folder / "store", predictions=file).to_pylist()[0].values())

    file = predict("a")
    assert one("SELECT count(*), min(label), max(label) FROM embeddings") == [24, "007", "it's"]
    assert one("SELECT count(*) FROM failures") == [0]
    assert one("SELECT avg((prediction = label)::int) FROM predictions") == [pytest.approx(10 / 19)]
    assert one("SELECT accuracy FROM class_accuracy WHERE label = '007'") == [0.6]
    assert one("SELECT * FROM confusion WHERE label <> prediction") == ["007", "7", 3]
    assert info(folder / "store").labels == {"007": 10, "7": 4, "NA": 3, "it's": 2}


@pytest.fixture
def store_with_column(store, tmp_path):
    make_store(store, np.eye(1, dtype=np.float32))
    attach(store, put(tmp_path / "shops.csv", "path,shop\n000000.jpg,Leeds\n"))
    return store


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT shop FROM embeddings", "Leeds"),
        ("SELECT e FROM embeddings e", "Leeds"),
        ("SELECT to_json(Embeddings) FROM embeddings", "Leeds"),
        ("SELECT e.to_json() FROM embeddings e", "Leeds"),
        ("WITH t AS (FROM embeddings) SELECT t FROM t", "Leeds"),
        ("SELECT t FROM query_table('embeddings') t", "Leeds"),
        ("CREATE TABLE t AS FROM embeddings; SELECT t FROM t", "Leeds"),
        ("DESCRIBE embeddings", "shop"),
        ("SELECT name FROM pragma_table_info('embeddings')", "shop"),
        ("SELECT attname FROM pg_attribute", "shop"),
    ],
)
def test_a_query_sees_the_users_columns_without_naming_them(query, expected, store_with_column):
    assert expected in str(sql(query, store=store_with_column).to_pylist())


@pytest.mark.parametrize(
    "query",
    [
        "SELECT count(*) FROM embeddings",
        "SELECT e.path, width * height FROM embeddings e",
        "WITH t AS (SELECT path FROM embeddings) SELECT path FROM t, range(1)",
    ],
)
def test_a_query_of_the_parts_own_columns_reads_no_others(query, store_with_column, monkeypatch):
    monkeypatch.delattr(Snapshot, "read")
    assert len(sql(query, store=store_with_column)) == 1


@pytest.mark.parametrize(
    ("query", "message"), [("SELEC 1", "syntax error"), ("FROM confusion", "needs --predictions"), (" ", "empty")]
)
def test_a_bad_query_is_one_line(query, message):
    with pytest.raises(EmbedstoreError, match=f"^.*{message}.*$"):
        sql(query)


def test_reading_while_parts_are_rewritten(store):
    make_store(store, unit(np.random.default_rng(0).normal(size=(500, 16))))
    finished = threading.Event()

    def rewrite():
        with lock_store(str(store)) as lock, Writer(str(store), Snapshot.open(store).space, lock) as writer:
            n = 0
            while not finished.wait(0.05):
                writer.edit(0, {"/images/000000.jpg": {"label": "x" * (n := n + 1), "origin": 4}})

    (thread := threading.Thread(target=rewrite)).start()
    try:
        for _ in range(20):
            assert sql("SELECT count(DISTINCT uri) FROM embeddings", store=store)[0][0].as_py() == 500
            assert info(store).images == 500
    finally:
        finished.set()
        thread.join()
