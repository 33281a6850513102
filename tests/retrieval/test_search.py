"""Search against a NumPy product over everything that the parts hold."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import column, image_bytes, make_index, make_store, prototypes, put, run, unit, vectors

import embedstore
from embedstore import Embedder, EmbedstoreError, Like, Searcher, build_search, search
from embedstore.formats.store.reader import Snapshot
from embedstore.retrieval.build import _learn_rotation
from embedstore.retrieval.parquet_pages import read_rows
from embedstore.retrieval.segment import SearchParams
from embedstore.storage.disk import Disk

ROWS = 9000


def clustered(count, seed=0):
    centres, random = np.random.default_rng(0).normal(size=(40, 64)), np.random.default_rng(seed + 1)
    return unit(centres[random.integers(40, size=count)] + random.normal(size=(count, 64)))


MATRIX, QUERIES = clustered(ROWS), np.concatenate([clustered(20, 1), unit(np.eye(64)[:20])])


@pytest.fixture
def indexed(store, monkeypatch):
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 2000)
    monkeypatch.setattr("embedstore.retrieval.maintenance.MAX_SEGMENT_ROWS", 7000)
    monkeypatch.setattr("embedstore.jobs.build_search._text_queries", lambda *_: unit(-np.eye(64)))
    make_store(store, MATRIX, ["rare" if n % 700 == 0 else "even" if n % 2 == 0 else None for n in range(ROWS)])
    assert build_search(store).indexed == ROWS
    assert len(list(store.glob("search/*.faiss"))) == 2
    return store


def recall(hits, allowed=None):
    """Also checks that the scores are true cosines, and in order."""
    scores = np.where(True if allowed is None else allowed, QUERIES @ MATRIX.T, -9)
    found = np.array([int(path[:6]) for path in hits["path"].to_pylist()]).reshape(len(QUERIES), 10)
    true = np.take_along_axis(scores, found, 1)
    np.testing.assert_allclose(hits["score"], -np.sort(-true).ravel(), atol=1e-5)
    assert hits["query"].to_pylist() == np.repeat(range(len(QUERIES)), 10).tolist()
    return (true >= np.sort(scores)[:, -10:-9]).mean()


def test_the_search_index_finds_what_a_scan_finds_with_any_filter(indexed, monkeypatch):
    searcher, numbers = Searcher(indexed), np.arange(ROWS)
    assert recall(searcher.search(QUERIES, exact=True)) == 1
    assert len(searcher.search(QUERIES[0], top_k=np.int64(3), exact=True)) == 3
    monkeypatch.delattr("embedstore.retrieval.nearest_rows.NearestRows._scan")
    assert recall(searcher.search(QUERIES)) >= 0.99
    assert recall(searcher.search(QUERIES, where="label IS NULL"), numbers % 2 == 1) >= 0.99
    assert recall(searcher.search(QUERIES, where="label = 'rare'"), numbers % 700 == 0) == 1
    assert len(searcher.search(QUERIES, where="width > 5")) == len(searcher.search([])) == 0
    assert len(searcher.search(QUERIES[0], top_k=2 * ROWS)) == ROWS
    with ThreadPoolExecutor(4) as threads:
        assert [len(hits) for hits in threads.map(searcher.search, QUERIES)] == [10] * len(QUERIES)
    assert embedstore.info(indexed).search.image_recall >= 0.99


def test_the_search_index_reads_few_rows_and_its_recall_is_not_that_of_a_scan(indexed, monkeypatch):
    """With too little effort the same check fails, so the effort that was chosen is what makes it pass."""
    read, original = [], read_rows
    monkeypatch.setattr(
        "embedstore.retrieval.rows.read_rows", lambda *asked: read.append(len(asked[2])) or original(*asked)
    )
    assert recall(Searcher(indexed).search(QUERIES)) >= 0.99
    assert 0 < sum(read) < len(QUERIES) * ROWS / 10
    monkeypatch.setattr("embedstore.retrieval.candidates._params_for", lambda *_: SearchParams(1, 10))
    assert recall(Searcher(indexed).search(QUERIES)) < 0.9


def test_every_vector_is_read_rightly_out_of_its_pages(store):
    make_store(store, matrix := unit(np.random.default_rng(0).normal(size=(3000, 300))))
    for options in (
        {},
        {"data_page_size": 500, "write_batch_size": 70},
        {"row_group_size": 999, "data_page_version": "2.0"},
    ):
        if options:
            file = store / "embeddings/part-000000.parquet"
            pq.write_table(pq.read_table(file), file, compression="none", use_dictionary=False, **options)
        found = np.empty_like(matrix)
        assert read_rows(Snapshot.open(store).files[0], "embedding", range(2999, -1, -1), found.data.cast("B"))
        assert (found == matrix[::-1]).all()


def test_a_copy_of_the_store_keeps_its_search_index_and_other_vectors_lose_it(indexed, tmp_path):
    copy = shutil.copytree(indexed, tmp_path / "copy", copy_function=shutil.copy)
    assert (embedstore.info(copy).search.indexed, build_search(copy).indexed_now) == (ROWS, 0)
    table = pq.read_table(first := copy / "embeddings/part-000000.parquet")
    pq.write_table(table.take(np.arange(2000)[::-1]), first)
    assert embedstore.info(copy).search.stale_parts == 1
    assert recall(Searcher(copy).search(QUERIES)) >= 0.99


def test_a_search_during_writes_is_always_right(indexed, tmp_path):
    def relabel():
        for n in range(25):
            embedstore.label(indexed, put(tmp_path / "fix.csv", f"path,label\n000001.jpg,{'x' * (n + 1)}"))
            if n % 8 == 0:
                shutil.rmtree(indexed / "search")
                build_search(indexed)

    searcher = Searcher(indexed)
    with ThreadPoolExecutor(1) as thread:
        writing, searches = thread.submit(relabel), 0
        while not writing.done():
            assert recall(searcher.search(QUERIES, where="label IS DISTINCT FROM 'nothing'")) >= 0.99
            searches += 1
    assert searches > 1 and writing.result() is None
    assert searcher.search(MATRIX[1], 1)["label"].to_pylist() == ["x" * 25]


def test_the_rotation_keeps_cosines_and_gives_each_code_a_like_share_of_the_variance():
    skewed = unit(np.random.default_rng(0).normal(size=(2000, 128)) / np.arange(1, 129))
    rotated = _learn_rotation(skewed, 64).apply(skewed)
    np.testing.assert_allclose(rotated[:9] @ rotated.T, skewed[:9] @ skewed.T, atol=1e-5)
    before, after = (each.var(0).reshape(64, 2).sum(1) for each in (skewed, rotated))
    assert before.max() > 0.5 > 0.1 > after.max()


def test_a_search_is_right_before_the_update_which_costs_one_part(indexed, tmp_path):
    searcher = Searcher(indexed)
    assert searcher.search(MATRIX[1], 1, "label IS NULL")["path"].to_pylist() == ["000001.jpg"]
    embedstore.label(indexed, put(tmp_path / "fix.csv", "path,label\n000001.jpg,odd"))
    last = indexed / "embeddings/part-000004.parquet"
    pq.write_table(pq.read_table(last).slice(0, 500), last)  # compressed, as another tool would write it
    for stale in (1, 0):
        assert embedstore.info(indexed).search.stale_parts == stale
        assert searcher.search(MATRIX[1], 1)["label"].to_pylist() == ["odd"]
        assert searcher.search(MATRIX[1], 1, "label IS NULL")["path"].to_pylist() != ["000001.jpg"]
        assert recall(searcher.search(QUERIES), np.arange(ROWS) < 8500) >= 0.99
        assert build_search(indexed).indexed_now == (500 if stale else 0)


@pytest.mark.parametrize("suffix", ["faiss", "arrow"])
def test_a_damaged_segment_only_makes_a_search_slower(suffix, indexed, caplog):
    file = min(indexed.glob(f"search/*.{suffix}"))
    file.write_bytes(file.read_bytes()[:1000])
    assert recall(Searcher(indexed).search(QUERIES)) >= 0.99
    assert "Run build-search again" in caplog.text
    assert build_search(indexed).stale_parts == 0


def test_a_build_that_is_killed_before_its_commit_harms_nothing(store):
    script = (
        "import embedstore, os, pyarrow, sys; pyarrow.ipc.new_file = lambda *_: os.kill(os.getpid(), 9)\n"
        "import embedstore.jobs.build_search as job, numpy; job._text_queries = lambda *_: numpy.eye(64, dtype='f')\n"
        "embedstore.build_search(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, make_store(store, MATRIX)]).returncode == -9
    assert recall(Searcher(store).search(QUERIES)) == 1
    assert [file.suffix for file in store.glob("search/[!.]*")] == [".faiss"]


def test_a_read_only_store_has_its_search_index_in_the_cache(store, tiny_model, monkeypatch):
    from embedstore.models.checkpoint import open_checkpoint

    make_store(store, unit(MATRIX[:300, :32]), space=open_checkpoint(str(tiny_model)).space)
    lock = Disk.lock

    def refuse(self, root, folders):
        if root.startswith(str(store)):
            raise EmbedstoreError("Read-only file system.")
        return lock(self, root, folders)

    monkeypatch.setattr(Disk, "lock", refuse)
    assert build_search(store).text_recall >= 0.99
    assert (embedstore.info(store).search.indexed, (store / "search").exists()) == (300, False)


def test_a_condition_can_use_predictions_and_cannot_become_a_statement(indexed, tmp_path):
    embedstore.classify(indexed, index=make_index(tmp_path / "index", MATRIX[:2]), out=tmp_path / "p.parquet")
    hits = Searcher(indexed).search(QUERIES, where="prediction = 'c1'", predictions=tmp_path / "p.parquet")
    assert recall(hits, (MATRIX @ MATRIX[:2].T).argmax(1) == 1) >= 0.99
    for where in ("prediction = 'c1'", f"true; COPY (SELECT 1) TO '{tmp_path}/x'", " "):
        with pytest.raises(EmbedstoreError, match="--where"):
            Searcher(indexed).search(QUERIES, where=where)
    assert not (tmp_path / "x").exists()


def test_a_text_is_found_exactly_across_parts(small_parts, photos, encode, store, tmp_path):
    for seed in range(10, 25):
        put(photos / f"{seed}.jpg", seed)
    encode(photos)
    embedstore.build_prototypes(store=store, classes=["a red bicycle"], templates="bare", out=tmp_path / "index")
    scores = vectors(store) @ prototypes(tmp_path / "index")[0]
    found = search(store, "a red bicycle", top_k=6)
    assert found.column_names == ["score", "path", "label", "uri", "probability"]
    assert found["path"].to_pylist() == [column(store, "path")[n] for n in np.argsort(-scores)[:6]]
    np.testing.assert_allclose(found["score"], np.sort(scores)[::-1][:6], atol=1e-5)
    np.testing.assert_allclose(Embedder(store=store).texts("a red bicycle"), prototypes(tmp_path / "index"), atol=1e-6)
    for mistake in ({}, {"text": "owl", "image": "x.jpg"}, {"image": put(tmp_path / "bad.jpg", "rot")}):
        with pytest.raises(EmbedstoreError):
            search(store, **mistake)


def test_an_image_may_be_given_in_any_form_and_a_stored_one_is_not_decoded(photos, encode, store, monkeypatch):
    encode(photos)
    owl, (hen_vector, owl_vector, fox_vector) = photos / "birds/owl.jpg", vectors(store)
    forms = [owl, "birds/owl.jpg", image_bytes(1), Image.open(owl), np.asarray(Image.open(owl)), owl_vector]
    assert Searcher(store).search(forms, 1)["path"].to_pylist() == ["birds/owl.jpg"] * 6
    np.testing.assert_allclose(Embedder(store=store).images(owl)[0], owl_vector, atol=0.01)

    monkeypatch.delattr("embedstore.models.loaded.decode")
    hits = Searcher(store).search(Like([owl, "birds/hen.jpg"], unlike=["foxes/fox.jpg"])).sort_by("path")
    np.testing.assert_allclose(hits["score"], vectors(store) @ unit(hen_vector + owl_vector - fox_vector), atol=1e-5)


def test_the_command_takes_a_file_of_queries_and_draws_the_hits(photos, encode, store, tmp_path):
    encode(photos)
    queries = put(tmp_path / "queries.txt", "\ufeff<b>owl\r\n\r\nfoxes/fox.jpg\r\n")
    result = run("search", store, "--queries", queries, "--top-k", 1, "--format", "csv", "--html", tmp_path / "a.html")
    assert [line.split(",")[:2] for line in result.stdout.splitlines()] == [
        ["query", "text"],
        ["0", "<b>owl"],
        ["1", "foxes/fox.jpg"],
    ]
    page = (tmp_path / "a.html").read_text()
    assert (page.count("data:image/jpeg"), "<b>" in page, result.stderr) == (2, False, "")
