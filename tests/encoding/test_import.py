"""import-vectors. The foreign vectors come from plain transformers, as a user's own script would make them."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image
from support import column, cosines, image_bytes, labels_of, picture, put, unit, vectors, work_of, write_tar

import embedstore
from embedstore import EmbedstoreError, import_vectors
from embedstore.cli import run

NAMES = [f"{folder}/{number}.jpg" for folder in ("cats", "dogs") for number in range(6)]


def by_transformers(model, pictures):
    pixels = transformers.SiglipImageProcessor.from_pretrained(model)(pictures, return_tensors="pt").pixel_values
    with torch.no_grad():
        return transformers.SiglipModel.from_pretrained(model).vision_model(pixels).pooler_output.numpy()


@pytest.fixture(scope="module")
def foreign(tiny_model, tmp_path_factory):
    """The vectors of NAMES, which are not of unit length."""
    folder = tmp_path_factory.mktemp("foreign")
    return by_transformers(tiny_model, [Image.open(put(folder / name, seed)) for seed, name in enumerate(NAMES)])


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        put(tmp_path / "photos" / name, seed)
    return tmp_path / "photos"


@pytest.fixture
def bring(store, tiny_model, photos):
    return lambda *files, **options: import_vectors(list(files), **{"out": store, "model": tiny_model} | options)


def npy(matrix, name="vectors.npy"):
    np.save(name, matrix)
    return name


def listing(names=NAMES, folder="photos/"):
    return put(Path("paths.txt"), "".join(f"{folder}{name}\n" for name in names))


def sha256(file):
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def clip_retrieval_folder(folder, matrix, columns, shards=2):
    """As `clip-retrieval inference` 2.45 writes it: float16, and rows dealt out to the shards in turn."""
    for part in ("img_emb", "metadata"):
        (folder / part).mkdir(parents=True)
    for shard in range(shards):
        np.save(folder / f"img_emb/img_emb_{shard}.npy", unit(matrix[shard::shards]).astype(np.float16))
        table = {name: pa.array(values[shard::shards], pa.large_string()) for name, values in columns.items()}
        pq.write_table(pa.table(table), folder / f"metadata/metadata_{shard}.parquet")
    return folder


def test_clip_retrievals_folder_becomes_the_store_that_encode_images_would_make(
    small_parts, foreign, photos, store, tiny_model, encode, tmp_path, capsys
):
    columns = {"image_path": [f"photos/{name}" for name in NAMES], "caption": [f"a {name}" for name in NAMES]}
    folder = clip_retrieval_folder(tmp_path / "runs/embeddings", foreign, columns)
    command = ["import-vectors", str(folder), "--out", str(store), "--model", str(tiny_model), "--format", "json"]
    assert run(command) == 0
    expected = {"imported": 12, "unchanged": 0, "repeated": 0, "checked": 12, "unread": 0, "columns": ["caption"]}
    assert json.loads(capsys.readouterr().out) == expected

    assert work_of(store, "caption") == {name: f"a {name}" for name in NAMES}
    assert set(column(store, "source")) == {str(photos)}
    assert column(store, "content_hash") == [sha256(photos / name) for name in NAMES]
    np.testing.assert_allclose(vectors(store), unit(foreign), atol=1e-3)
    assert embedstore.verify(store).faults == {}
    assert encode(photos) == {"unchanged": 12}
    (photos / NAMES[0]).rename(photos / "renamed.jpg")
    put(photos / NAMES[1], 99)
    assert encode(photos) == {"unchanged": 10, "reused": 1, "moved": 1, "encoded": 1}


def test_a_table_brings_labels_and_typed_columns_that_the_users_own_outrank(bring, foreign, store, caplog):
    lines = [f"{number},photos/{name},00{number % 2},{number}.5,x\n" for number, name in enumerate(NAMES)]
    table = put(Path("table.csv"), "sku,file_name,label,price,width\n" + "".join(lines))
    summary = bring(npy(np.asfortranarray(foreign.astype(np.float64))), table)
    assert summary.columns == ["sku", "price", "width_user"] and "width is width_user" in caplog.text
    assert work_of(store, "label", "sku", "price")["cats/1.jpg"] == ("001", 1, 1.5)
    np.testing.assert_allclose(vectors(store), unit(foreign), atol=1e-6)
    embedstore.label(store, "folders")
    assert set(column(store, "label")) == {"cats", "dogs"}


def test_parquet_and_dataframes_extend_a_store_and_keep_what_it_has(bring, foreign, photos, store, encode):
    encode(photos / "cats", labels=put(Path("labels.csv"), "path,label\n0.jpg,mine"))
    before = vectors(store)
    paths = [str(photos / name) for name in NAMES]
    table = pa.table({"path": paths, "text": list(-foreign), "clip": list(foreign), "sizes": [[1, 2]] * 12})
    table = pa.concat_tables([table, table[-1:]])
    pq.write_table(table, "vectors.parquet", row_group_size=5)
    with pytest.raises(EmbedstoreError, match="could be in 'text', 'clip'"):
        bring("vectors.parquet")

    summary = bring("vectors.parquet", vector_column="clip", model=None)
    assert (summary.imported, summary.unchanged, summary.repeated, summary.columns) == (6, 6, 1, ["sizes"])
    np.testing.assert_array_equal(vectors(store)[:6], before)
    assert labels_of(store)["0.jpg"] == "mine"
    assert bring(table, vector_column="clip").imported == 0


def test_an_interrupted_import_resumes(small_parts, bring, foreign, store, monkeypatch):
    monkeypatch.setattr("embedstore.encoding.importing.matrices.BATCH_ROWS", 3)
    files = npy(foreign[:7], "a.npy"), npy(foreign[7:], "b.npy"), listing()

    def interrupt(done, total):
        if store.exists() and done > 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bring(*files, progress=interrupt)
    summary = bring(*files)
    assert (summary.unchanged, summary.imported) == (8, 4)
    np.testing.assert_allclose(vectors(store), unit(foreign), atol=1e-6)


def with_row(matrix, row, value):
    return np.where(np.arange(len(matrix))[:, None] == row, value, matrix)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda matrix: matrix[:-1], "11 vectors, but .*paths.txt has 12 rows"),
        (lambda matrix: matrix[:, :16], "dimension 16, but the model's dimension is 32"),
        (lambda matrix: matrix[0], r"float32 \(32,\)"),
        (lambda matrix: matrix.astype(object), "holds object"),
        (lambda matrix: with_row(matrix, 7, np.nan), r"photos/dogs/1.jpg \(row 8\) has values that are not finite"),
        (lambda matrix: with_row(matrix, 7, np.inf), "not finite"),
        (lambda matrix: with_row(matrix, 11, 0), "dogs/5.jpg .* is all zeros"),
        (lambda matrix: np.roll(matrix, 1, axis=0), "out of step"),
        (lambda matrix: matrix[[*range(10), 11, 10]], "out of step"),
        (lambda matrix: matrix[::-1], "out of step"),
        (lambda matrix: np.roll(matrix, 1, axis=1), "12 of the 12 images .* disagree"),  # as another model's would
    ],
)
def test_bad_vectors_are_refused_by_name_and_nothing_is_written(spoil, message, bring, foreign, store):
    with pytest.raises(EmbedstoreError, match=message):
        bring(npy(spoil(foreign)), listing(), allow_unchecked=True)
    assert not store.exists()


def test_bad_files_are_refused_by_name(bring, foreign, store, tmp_path):
    cut = put(Path("cut.npy"), Path(npy(foreign)).read_bytes()[:-4])
    paths = [f"photos/{name}" for name in NAMES]
    unpaired = clip_retrieval_folder(tmp_path / "out", foreign, {"image_path": paths})
    (unpaired / "metadata/metadata_1.parquet").unlink()
    for files, message in [
        ([cut, listing()], "cut short"),
        ([put(Path("text.npy"), "text"), listing()], "Cannot read .*text.npy"),
        ([npy(foreign)], "Give a table"),
        ([listing()], "holds no vectors"),
        (["photos"], "clip-retrieval did not write it"),
        (["missing.parquet"], "Cannot read"),
        ([unpaired], "img_emb_1.npy lacks its partner"),
        ([npy(foreign), put(Path("other.csv"), "what\nx")], "--path-column"),
        ([pa.table({"path": paths, "vector": [*foreign[:11], None]})], "Row 12 .* of dimension 0"),
        ([pa.table({"path": [*paths[:11], None], "vector": list(foreign)})], "Row 12 .* names no image"),
    ]:
        with pytest.raises(EmbedstoreError, match=message):
            bring(*files)
    with pytest.raises(EmbedstoreError, match="needs --model"):
        bring(npy(foreign), listing(), model=None)
    assert not store.exists()


def test_among_images_that_all_look_alike_the_vectors_of_other_images_are_refused(bring, tiny_model, tmp_path):
    pictures = [Image.blend(picture(0), picture(seed), 0.1) for seed in range(1, 25)]
    for name, image in zip(NAMES, pictures, strict=False):
        image.save(put(tmp_path / "scans" / name, b""), "PNG")
    matrix = by_transformers(tiny_model, pictures)
    assert cosines(matrix[:12], matrix[12:]).min() > 0.97
    with pytest.raises(EmbedstoreError, match=r"disagree|out of step"):
        bring(npy(matrix[12:]), listing(folder="scans/"))
    assert bring(npy(matrix[:12].astype(np.float16)), listing(folder="scans/")).checked == 12


def test_an_edited_photo_and_ignored_transparency_are_warned_of(bring, foreign, photos, caplog):
    Image.new("RGB", (40, 40), "white").save(photos / NAMES[3])
    faint = Image.open(photos / NAMES[5])
    faint.putalpha(20)
    faint.save(photos / NAMES[5], "PNG")
    assert bring(npy(foreign), listing()).imported == 12
    assert f"may have changed since: '{photos / NAMES[3]}'" in caplog.text
    assert f"without their EXIF rotation or transparency, such as {photos / NAMES[5]}" in caplog.text


@pytest.mark.parametrize("written", ["", "photos/", "/another/machine/photos/", "C:\\data\\"])
def test_source_says_where_the_images_are(written, bring, foreign, photos, store):
    moved = photos.rename(photos.with_name("elsewhere"))
    with pytest.raises(EmbedstoreError, match=r"None of the 12 images .* --source.* --allow-unchecked"):
        bring(npy(foreign), listing(folder=written))
    assert bring(npy(foreign), listing(folder=written), source=moved).checked == 12
    assert column(store, "uri") == [str(moved / name) for name in NAMES]


def test_unread_rows_keep_their_vectors_labels_and_history_when_their_files_turn_up(
    small_parts, bring, foreign, photos, store, encode, tmp_path
):
    hidden = photos.rename(tmp_path / "hidden")
    summary = bring(npy(foreign), listing(), allow_unchecked=True)
    assert (summary.checked, summary.unread) == (0, 12)
    assert set(column(store, "size")) == {None} and len(set(column(store, "content_hash"))) == 12
    assert embedstore.verify(store).faults == {}
    assert len(embedstore.duplicates(store)) == 0
    assert embedstore.search(store, image=hidden / NAMES[4])["path"][0].as_py() == NAMES[4]
    embedstore.label(store, put(Path("labels.csv"), "path,label\ncats/0.jpg,tabby"))
    before = vectors(store)

    hidden.rename(photos)
    os.utime(put(photos / NAMES[-1], 99), (time.time() + 5,) * 2)
    assert encode(photos) == {"unchanged": 11, "encoded": 1}
    np.testing.assert_array_equal(vectors(store)[:-1], before[:-1])
    assert column(store, "content_hash") == [sha256(photos / name) for name in NAMES]
    assert embedstore.sql("SELECT path FROM embeddings WHERE updated > added", store=store)[0].to_pylist() == NAMES[-1:]
    assert labels_of(store)["cats/0.jpg"] == "tabby"
    assert embedstore.undo(store).images == 1 and labels_of(store)["cats/0.jpg"] is None


def test_unread_rows_can_be_relocated_and_give_their_work_to_another_store(bring, foreign, photos, store, encode):
    table = pa.table({"path": [f"/gone/{name}" for name in NAMES], "label": NAMES, "vector": list(foreign)})
    bring(table, allow_unchecked=True)
    assert embedstore.relocate(store, photos).moved == 12
    encode(photos, out="new")
    assert embedstore.attach("new", store).images == 12
    assert column("new", "label") == NAMES
    assert encode(listing()) == {"unchanged": 12}


def test_the_rows_of_another_store_bring_only_the_users_columns(bring, photos, store, encode):
    encode(photos, out="old")
    old = embedstore.Store("old")
    old.attach(pa.table({"path": NAMES, "price": range(12)}))
    assert bring(pa.concat_tables(old.batches())).columns == ["price"]
    embedstore.relocate(store, shutil.copytree(photos, "copy"))
    rows = embedstore.Store(store).to_arrow()
    assert rows["file_uri"].to_pylist() == [os.path.abspath(f"copy/{path}") for path in rows["path"].to_pylist()]


def test_members_of_a_shard_and_links_are_not_encoded_again(bring, foreign, store, encode, site, tmp_path):
    write_tar(tmp_path / "shard.tar", {name: image_bytes(seed) for seed, name in enumerate(NAMES[:6])})
    assert bring(npy(foreign[:6]), listing(NAMES[:6], "shard.tar#")).checked == 6
    assert "encoded" not in encode("shard.tar")

    site.files = {f"{seed}.jpg": image_bytes(seed) for seed in range(6, 12)}
    links = [f"{site.url}/{name}" for name in site.files]
    columns = {"image_path": [f"{seed:09}" for seed in range(6)], "url": [f"{link}?token=secret" for link in links]}
    assert bring(clip_retrieval_folder(tmp_path / "out", foreign[6:], columns)).checked == 6
    assert set(links) < set(column(store, "uri"))
    assert not any(b"secret" in file.read_bytes() for file in store.rglob("*.parquet"))
    assert encode(listing(links, "")) == {"unchanged": 6}


def test_webdataset_keys_are_found_in_the_shards_that_are_the_source(bring, foreign, store, encode, tmp_path):
    for shard in range(2):
        images = {f"{seed:09}.jpg": image_bytes(seed) for seed in range(6 * shard, 6 * shard + 6)}
        write_tar(tmp_path / f"shards/{shard}.tar", images)
    columns = {"image_path": [f"{seed:09}" for seed in range(12)], "url": ["http://127.0.0.1:9/gone.jpg"] * 12}
    folder = clip_retrieval_folder(tmp_path / "out", foreign, columns)
    with pytest.raises(EmbedstoreError, match=r"No image in .*0.tar' is called 000000006"):
        bring(folder, source="shards/0.tar")
    shutil.copy("shards/0.tar", "shards/copy.tar")
    with pytest.raises(EmbedstoreError, match="000000000 could be"):
        bring(folder, source="shards/*.tar")

    summary = bring(folder, source="shards/{0..1}.tar")
    assert (summary.imported, summary.checked, summary.columns) == (12, 12, ["url"])
    assert column(store, "uri") == [f"{tmp_path}/shards/{seed // 6}.tar#{seed:09}.jpg" for seed in range(12)]
    assert "encoded" not in encode("shards/{0..1}.tar")
    assert bring(npy(foreign[:1]), listing(["000000000.jpg"], ""), source="shards/0.tar").unchanged == 1


def test_a_store_with_layer_vectors_does_not_encode_imported_rows_for_theirs(bring, foreign, photos, store, encode):
    encode(photos / "cats")
    bring(npy(foreign), listing())
    put(photos / "new.jpg", 30)
    assert encode(photos) == {"unchanged": 12, "encoded": 1}
    assert sum(pq.read_metadata(file).num_rows for file in store.glob("layers/*.parquet")) == 7


def test_imported_rows_have_near_duplicates_and_get_extra_vectors(bring, foreign, photos, store, tiny_model, encode):
    large = picture(50, (400, 300))
    large.save(photos / "a-large.png")
    large.resize((200, 150)).save(photos / "a-small.png")
    shutil.copy(photos / NAMES[0], photos / "a-copy.jpg")
    extra = ["a-large.png", "a-small.png", "a-copy.jpg"]
    matrix = by_transformers(tiny_model, [Image.open(photos / name) for name in extra])
    bring(npy(np.concatenate([foreign, matrix])), listing([*NAMES, *extra]))
    copies = {row["path"]: (row["kind"], row["keep"]) for row in embedstore.duplicates(store).to_pylist()}
    assert (copies["a-large.png"], copies["a-small.png"]) == (("near", True), ("near", False))
    assert len(copies) == 4 and copies["a-copy.jpg"][0] == "exact"

    before = vectors(store)
    encode(photos, layers=True, regions=True)
    assert sum(pq.read_metadata(file).num_rows for file in store.glob("layers/*.parquet")) >= 14
    np.testing.assert_array_equal(vectors(store), before)
