"""Product feeds, as manifests and as attached tables."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import put

from embedstore import attach, sql, undo
from embedstore.sources.feeds import images_in

HEN, OWL, FOX = "birds/hen.jpg", "birds/owl.jpg", "foxes/fox.jpg"


def stored(store, columns):
    table = sql(f"SELECT {columns} FROM embeddings ORDER BY path", store=store)
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.fixture(params=["manifest", "attach"])
def read_feed(request, photos, encode, store):
    def read(text):
        feed = put(photos / "feed.csv", text)
        if request.param == "manifest":
            return encode(feed)
        encode(photos)
        return attach(store, feed)

    return read


def test_products_that_share_a_photo_are_all_kept(read_feed, store, caplog):
    read_feed(f"sku,price,shop,path\nA,1.5,x,{HEN}\nB,,x,{HEN}\nA,1.5,x,{HEN}\nC,,,{OWL}\nC,3,y,{OWL}\nD,,,{FOX}\nE,,,")
    assert stored(store, "sku, price, shop") == [(["A", "B"], [1.5, None], "x"), (["C"], [3], "y"), (["D"], None, None)]
    assert "3 rows of" in caplog.text and "1 rows of" in caplog.text


def test_each_image_of_a_cell_gets_the_row(read_feed, store):
    read_feed(f'ID,Images\n1,"{HEN}, {OWL}"\n2,{FOX}\n')
    assert stored(store, "path, ID") == [(HEN, 1), (OWL, 1), (FOX, 2)]


def test_shopifys_continuation_rows_get_their_products_columns(read_feed, store):
    header = "Handle,Title,Variant SKU,Variant Price,Image Src,Image Alt Text"
    read_feed(f"{header}\nb,Bird,B-1,4.5,{HEN},front\nb,,,,{OWL},\nf,Fox,F-1,9,,\nf,,F-2,9,,\nf,,,,{FOX},\n")
    rows = stored(store, 'Title, "Variant SKU", "Variant Price", "Image Alt Text"')
    assert rows == [("Bird", "B-1", 4.5, "front"), ("Bird", "B-1", 4.5, None), ("Fox", None, 9, None)]


def test_a_handle_is_the_same_in_any_letter_case_and_unicode_form(read_feed, store):
    read_feed(f"Handle,Title,Image Src\ncaf\u00e9,Bird,{HEN}\ncafe\u0301,,{OWL}\nCAF\u00c9,,{FOX}\n")
    assert stored(store, "Title") == [("Bird",)] * 3


def test_rows_that_may_continue_a_product_stay_empty_and_are_counted(read_feed, store, caplog):
    read_feed(f"sku,path\nA,{HEN}\n,{OWL}\n,{FOX}\n")
    assert stored(store, "sku") == [("A",), (None,), (None,)]
    assert "2 rows of" in caplog.text and "stay empty" in caplog.text


def test_labels_continue_and_a_second_label_is_reported(photos, encode, store, caplog):
    encode(put(photos / "feed.csv", f"Handle,label,Image Src\nb,bird,{HEN}\nb,,{OWL}\nc,food,{HEN}\n"))
    assert stored(store, "label") == [("bird",), ("bird",)]
    assert "1 images several labels" in caplog.text


def test_single_values_and_lists_meet_in_one_column(photos, encode, store, tmp_path):
    encode(photos)
    attach(store, put(tmp_path / "a.csv", f"path,sku\n{FOX},7\n"))
    attach(store, put(tmp_path / "b.csv", f"path,sku\n{HEN},A\n{HEN},B\n"))
    assert stored(store, "sku") == [(["A", "B"],), (None,), (["7"],)]
    undo(store)
    assert stored(store, "sku") == [(None,), (None,), (7,)]
    attach(store, tmp_path / "b.csv")
    attach(store, put(tmp_path / "c.csv", f"path,sku\n{OWL},8\n"))
    assert stored(store, "sku") == [(["A", "B"],), (["8"],), (["7"],)]


def test_a_parquet_feed_may_list_its_images(photos, encode, store):
    pq.write_table(pa.table({"path": [[HEN, OWL], [OWL], []], "sku": [1, 2, 3]}), photos / "feed.parquet")
    encode(photos / "feed.parquet")
    assert stored(store, "sku") == [([1],), ([1, 2],)]


@pytest.mark.parametrize("separator", [",", ", ", "|", ";", "\n", " "])
@pytest.mark.parametrize("names", [["a.jpg", "b.PNG"], ["https://x.test/w_9,h_9/a.jpg?c=1,2", "https://x.test/7"]])
def test_a_cell_is_split_between_its_images(names, separator):
    assert images_in(separator.join(names), "/feed.csv") == names


@pytest.mark.parametrize("name", ["Smith, J.jpg", "a.jpg - Copy.png", "[1] a.jpg", "x.jpg,y.jpg"])
def test_one_name_is_not_split(name, tmp_path):
    put(tmp_path / "x.jpg,y.jpg", 1)
    assert images_in(name, str(tmp_path / "feed.csv")) == [name]
