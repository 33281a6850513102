"""Only a confirmed copy of the kept image is dropped."""

import datetime
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image, ImageDraw
from PIL.TiffImagePlugin import IFDRational
from support import picture, put, work_of

from embedstore import duplicates
from embedstore.exploration import hash_pairs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def dropped(table):
    return {row["path"] for row in table.to_pylist() if not row["keep"]}


@pytest.mark.parametrize("has_hashes", [True, False])
def test_the_best_copy_is_kept(has_hashes, folder, encode, store, monkeypatch):
    monkeypatch.setattr("embedstore.exploration.duplicates.CANDIDATE_COSINE", 2)  # so that only hashes propose
    original = picture(1, (400, 300))
    original.save(folder / "z-original.jpg", quality=95)
    original.save(folder / "rough.jpg", quality=40)
    original.resize((100, 75)).save(folder / "small.png")
    picture(2, (400, 300)).save(folder / "other.jpg")
    encode(folder)
    for file in [] if has_hashes else store.glob("metadata/*.parquet"):
        pq.write_table(pq.read_table(file).drop_columns("perceptual_hash"), file)
    found = duplicates(store)
    assert (dropped(found), set(found["kind"].to_pylist()), len(found)) == ({"rough.jpg", "small.png"}, {"near"}, 3)


def test_look_alikes_are_listed_only_when_asked_for_and_never_dropped(folder, encode, store):
    for n in range(3):
        form = Image.new("RGB", (600, 800), "white")
        ImageDraw.Draw(form).text((50, 50), f"INVOICE\nTotal 10{n}.00", "black", font_size=18)
        form.save(folder / f"invoice{n}.png")
        shirt = Image.new("RGB", (200, 200), "white")
        ImageDraw.Draw(shirt).rectangle((40, 40, 160, 180), [(20, 20, 20), (35, 35, 35), (20, 20, 50)][n])
        shirt.save(folder / f"shirt{n}.jpg")
        Image.fromarray(np.random.default_rng(n).integers(10, 16, (64, 64), np.uint8)).save(folder / f"dark{n}.png")
    encode(folder)
    assert len(duplicates(store)) == 0
    similar = duplicates(store, threshold=0.5)
    assert (set(similar["kind"].to_pylist()), dropped(similar)) == ({"similar"}, set())


def test_small_steps_do_not_add_up_to_a_dropped_image(folder, encode, store):
    pixels = np.asarray(picture(1, (200, 200))) // 2
    for n in range(4):  # each is a little smaller, and a little brighter, than the last
        Image.fromarray(pixels + 4 * n).resize((200 - n, 200 - n)).save(folder / f"{n}.png")
    encode(folder)
    assert dropped(duplicates(store)) == {"1.png", "3.png"}


def test_nothing_is_dropped_for_a_file_that_cannot_be_read(folder, encode, store, caplog):
    picture(1, (200, 200)).save(folder / "large.png")
    picture(1, (200, 200)).resize((100, 100)).save(folder / "small.png")
    for name in ("a.jpg", "b.jpg"):
        put(folder / name, 2)
    encode(folder)
    (folder / "large.png").unlink()
    (folder / "a.jpg").unlink()
    assert dropped(duplicates(store)) == {"a.jpg"}
    assert "cannot be read" in caplog.text


def test_sorting_finds_the_close_hashes_of_a_large_store(monkeypatch):
    monkeypatch.setattr(hash_pairs, "MAX_EXACT_ROWS", 10)
    random = np.random.default_rng(0)
    hashes = random.integers(0, 1 << 62, 50_000)
    flips = np.bitwise_or.reduce(1 << random.integers(0, 62, (200, 3)), axis=1)
    pairs = hash_pairs.close_hash_pairs(np.concatenate([hashes, hashes[:200] ^ flips]))
    assert {tuple(sorted(pair)) for pair in pairs.tolist()} == {(n, 50_000 + n) for n in range(200)}


def test_dates_and_places_come_from_takeout_or_else_from_what_exif_has(folder, encode, store):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeDigitized] = "2019:02:03 04:05:06"
    degrees = (IFDRational(10), IFDRational(30), IFDRational(0, 0))
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: degrees, 3: "W", 4: degrees})
    for n, name in enumerate(["exif.jpg", "corrected.jpg"]):
        picture(n).save(folder / name, exif=exif)
    note = {"photoTakenTime": {"timestamp": "1591012800"}, "geoData": {"latitude": 48.5, "longitude": -4.25}}
    put(folder / "corrected.jpg.supplemental-metadata.json", json.dumps(note))
    encode(folder)
    assert work_of(store, "taken", "latitude", "longitude") == {
        "corrected.jpg": (datetime.datetime(2020, 6, 1, 12), 48.5, -4.25),
        "exif.jpg": (datetime.datetime(2019, 2, 3, 4, 5, 6), 10.5, -10.5),
    }
