import base64
import io
import os
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import HOSTILE, labels_of, make_index, make_store, put, unit, work_of, write_tar

import embedstore
from embedstore import EmbedstoreError, Store
from embedstore.retrieval import matrix

MATRIX = unit(np.random.default_rng(0).normal(size=(10, 8)))
PATHS = [f"{n:06}.jpg" for n in range(10)]


@pytest.fixture
def priced(store, small_parts):
    """Ten images in three parts. The nth costs n."""
    whole = Store(make_store(store, MATRIX, ["even", "odd"] * 5))
    whole.attach(pa.table({"path": PATHS, "price": range(10), "sizes": [["S", "M"]] * 4 + [None] * 6}))
    return whole


@pytest.fixture(params=["pyarrow", "polars", "pandas"])
def frame(request):
    library = pytest.importorskip(request.param)
    return pa.table if library is pa else library.DataFrame


def test_a_view_has_the_rows_and_vectors_that_meet_all_its_conditions(priced):
    view = priced.where("price < 2 OR price > 4 -- cheap or dear").where("label = 'odd'")
    rows = view.to_arrow()
    assert (len(priced), len(view), rows["price"].to_pylist()) == (10, 4, [1, 5, 7, 9])
    assert rows.column_names == view.columns and "embedding" not in view.columns
    assert view.vectors().dtype == np.float32
    assert np.array_equal(view.vectors(), MATRIX[[1, 5, 7, 9]])
    assert np.array_equal(priced.vectors(), MATRIX)
    assert view.head(3) == rows[:3]
    assert pa.table(view) == rows

    batches = list(priced.batches(3))
    assert list(map(len, batches)) == [3, 3, 3, 1]
    assert np.array_equal(pa.concat_tables(batches)["embedding"].to_pylist(), MATRIX)


def test_an_empty_view_keeps_its_columns(priced, tmp_path):
    index = make_index(tmp_path / "index", MATRIX[:2])
    empty = priced.where("price < 0")
    assert (len(empty), empty.vectors().shape, list(empty.batches())) == (0, (0, 8), [])
    assert empty.to_arrow() == empty.head() == priced.to_arrow()[:0]
    assert empty.classify(index) == priced.classify(index)[:0]
    assert empty.search(MATRIX[:1]) == priced.search(MATRIX[:1])[:0]


def test_vectors_start_again_if_a_writer_replaces_a_part(priced, store, monkeypatch):
    removals = ["price = 0"]

    def remove_once():  # called between counting the rows and reading them
        if removals:
            embedstore.remove(store, where=removals.pop())
        return 2

    monkeypatch.setattr(matrix, "usable_cores", remove_once)
    assert np.array_equal(priced.vectors(), MATRIX[1:])


def test_vectors_come_straight_from_plain_pages_and_damage_is_noticed(store, monkeypatch):
    many = unit(np.random.default_rng(1).normal(size=(3000, 500)))  # several pages
    whole = Store(make_store(store, many))
    with monkeypatch.context() as patch:
        patch.delattr(matrix, "from_column")  # which only the slower way needs
        assert np.array_equal(whole.vectors(), many)

    (part,) = store.glob("embeddings/*.parquet")
    data = part.read_bytes()
    part.write_bytes(data.replace(many[2000, :4].tobytes(), bytes(16)))
    with pytest.raises(EmbedstoreError, match="embedstore verify"):
        whole.vectors()
    pq.write_table(pq.read_table(pa.BufferReader(data)), part, compression="zstd")
    assert np.array_equal(whole.vectors(), many)


def test_a_view_classifies_and_searches_only_its_images_and_writes_nothing(priced, store, tmp_path):
    index = make_index(tmp_path / "index", MATRIX[:3])
    files = set(tmp_path.rglob("*"))
    dear = priced.where("price >= 5")
    answers = dear.classify(index)
    hits = dear.search(MATRIX[:1], top_k=3)
    assert set(tmp_path.rglob("*")) == files
    assert answers["prediction"].to_pylist() == [f"c{n}" for n in (MATRIX[5:] @ MATRIX[:3].T).argmax(1)]
    assert hits["price"].to_pylist() == list(5 + np.argsort(-MATRIX[5:] @ MATRIX[0])[:3])
    embedstore.classify(priced, index=index, out=tmp_path / "p.parquet", where="price >= 5")
    assert pq.read_table(tmp_path / "p.parquet") == answers


def test_a_view_changes_only_its_own_images(priced, store, caplog):
    cheap = priced.where("price < 2")
    table = pa.table({"path": PATHS[1:6], "label": ["new"] * 5, "note": ["seen"] * 5})
    assert cheap.label(table).changed == cheap.attach(table.drop_columns("label")).images == 1
    assert caplog.text.count("4 of the named images do not meet the condition") == 2
    assert [path for path, work in work_of(store, "label", "note").items() if {"new", "seen"} & set(work)] == PATHS[1:2]
    assert cheap.to_arrow(["label", "NOTE"]).to_pylist()[1] == {"label": "new", "note": "seen"}


def test_attaching_the_stores_own_rows_adds_only_the_new_column(priced):
    before = priced.to_arrow()
    priced.attach(before.append_column("cluster", [[7] * 10]))
    assert priced.to_arrow() == before.append_column("cluster", [[7] * 10])


def test_mistakes_are_explained(priced, tmp_path):
    index = make_index(tmp_path / "index", MATRIX[:2])
    view = priced.where("price < 2")
    for call, message in [
        (lambda: Store(tmp_path), "is not a store"),
        (lambda: priced.where("prize < 2"), "prize"),
        (lambda: view.where("true) OR (true"), "Cannot use"),
        (lambda: priced.where("random() < 0.1"), r"hash\(uri\)"),
        (lambda: priced.to_arrow(["prize"]), "no column 'prize'"),
        (lambda: priced.classify([index, "cat"]), "cat is not"),
        (lambda: view.attach(drop=["price"]), "every image"),
        (lambda: embedstore.remove(view, where="true"), "given a view"),
        (lambda: priced.label(pa.table({"name": ["a"]})), "<Table .*where a header with"),
        (lambda: priced.label(pa.chunked_array([["a"]])), "as a table"),
        (lambda: embedstore.show(pa.table({"path": ["a"]})), "no column 'uri'"),
    ]:
        with pytest.raises(EmbedstoreError, match=message):
            call()
    assert len(priced) == 10


def test_a_table_in_memory_works_as_a_path_does(frame, store, tmp_path):
    whole = Store(make_store(store, MATRIX))
    index = make_index(tmp_path / "index", MATRIX[:2], ["007", "NA"])
    labels = frame({"path": PATHS[:3], "label": ["007", "NA", None]})
    assert embedstore.evaluate(whole.classify(index), labels=labels).overall["top1"].to_pylist() == [1]
    assert whole.label(labels).changed == 2
    assert list(labels_of(store).values())[:3] == ["007", "NA", None]
    assert embedstore.refine(store, index=index, labels=labels, out=tmp_path / "refined").labelled == 2

    whole.attach(frame({"path": PATHS[:2], "sku": ["007", "8"], "price": [1.5, None], "sizes": [["S"], ["M", "L"]]}))
    assert list(work_of(store, "sku", "price", "sizes").values())[:2] == [("007", 1.5, ["S"]), ("8", None, ["M", "L"])]
    assert whole.columns[-3:] == ["sku", "price", "sizes"]


def test_categories_are_text_and_the_row_numbers_of_pandas_are_no_column(store):
    whole = Store(make_store(store, MATRIX))
    colours = pa.array(["red"], pa.large_string()).dictionary_encode()
    summary = whole.attach(pa.table({"path": PATHS[:1], "colour": colours, "__index_level_0__": [4]}))
    assert (summary.columns, work_of(store, "colour")[PATHS[0]]) == (["colour"], "red")


def test_class_names_and_tables_give_the_answers_of_an_index(photos, encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(photos / "birds/copy.jpg", 0)
    encode(photos, labels=pa.table({"path": ["birds/hen.jpg"], "label": ["hen"]}))
    whole = Store(store)
    assert whole.label(pa.table({"path": ["photos/foxes/fox.jpg"], "label": ["fox"]})).changed == 1  # from here
    classes = pa.table({"id": ["hen", "fox"], "name": ["hen", "fox"]})
    embedstore.build_prototypes(store=whole, classes=classes, out="index")
    embedstore.tag(store, index="index", out="tags.parquet")
    assert whole.classify(["hen", "fox"]) == whole.classify(classes) == whole.classify("index")
    assert whole.tag(np.array(["hen", "fox"]))["top_k"] == pq.read_table("tags.parquet")["top_k"]
    assert whole.where("label IS NOT NULL").search("a fox")["label"].null_count == 0
    assert whole.duplicates(threshold=1)["path"].to_pylist() == ["birds/copy.jpg", "birds/hen.jpg"]
    assert len(whole.where("path NOT LIKE '%copy%'").duplicates(threshold=1)) == 0


def test_a_notebook_shows_pictures_and_keeps_text_as_text(frame, store, tmp_path):
    red = io.BytesIO()
    Image.new("RGB", (400, 200), "red").save(red, "PNG")
    archive = write_tar(tmp_path / "a.tar", {"red.png": red.getvalue()})
    uris = [f"{archive}#red.png", str(tmp_path / "gone.jpg"), str(put(tmp_path / "third.jpg", 1))]
    html = embedstore.show(frame({"uri": uris, "label": [HOSTILE] * 3}), limit=2)._repr_html_()
    (data,) = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', html)
    picture = Image.open(io.BytesIO(base64.b64decode(data)))
    assert picture.width == 2 * picture.height and picture.getpixel((9, 9))[0] > 240
    assert "Cannot be read" in html and "first 2 rows" in html
    assert "&lt;img" in html and HOSTILE not in html


def test_the_captions_have_the_answer_to_each_of_several_questions(store, tmp_path):
    make_store(store, np.eye(2, dtype=np.float32)[:1])
    kind = make_index(tmp_path / "kind", np.eye(2, dtype=np.float32), ["boot", "hat"], question="kind")
    colour = make_index(tmp_path / "colour", np.eye(2, dtype=np.float32), ["red", "blue"], question="colour")
    html = embedstore.show(Store(store).classify([kind, colour])).html
    text = " ".join(re.sub("<[^>]*>", " ", html).split())
    assert "kind boot kind_probability 1.000 colour red colour_probability 1.000" in text


def test_a_notebook_shows_a_summary_of_a_view(store):
    html = Store(make_store(store, MATRIX, [HOSTILE] * 3 + [None] * 7)).where("path < '000008'")._repr_html_()
    assert "8, of which 3 are labelled" in html
    assert "&lt;img" in html and HOSTILE not in html


def test_opening_a_store_imports_no_large_library(store):
    script = f"import sys, embedstore; embedstore.Store({os.fspath(make_store(store, MATRIX))!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "faiss", "duckdb", "PIL", "polars"}.intersection(modules)
