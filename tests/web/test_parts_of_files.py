"""The browsing page shows a video's moments and a document's pages."""

import csv
import io

import numpy as np
from films import document, put_film
from PIL import Image
from playwright.sync_api import expect
from support import picture, put

from embedstore import classify, export


def difference(jpeg, seed):
    shown = Image.open(io.BytesIO(jpeg)).resize((8, 8))
    return np.abs(np.asarray(shown, float) - np.asarray(picture(seed).resize((8, 8)), float)).mean()


def test_a_frame_shows_its_moment_and_leads_to_the_rest_of_its_video(start, visit, store, index, encode, tmp_path):
    put_film(tmp_path / "files/clip.mp4", (1, 4), (2, 3))
    put(tmp_path / "files/scan.pdf", document("PDF", 3, 4))
    put(tmp_path / "files/photo.jpg#t=1", 99)  # which is only named like a frame
    encode(tmp_path / "files", video=True, pages=True)
    classify(store, index=index, out=tmp_path / "p.parquet", where="path LIKE 'clip%'")
    export(tmp_path / "p.parquet", out=tmp_path / "p.csv")
    exported = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    last = exported[-1]

    page = visit(start())
    page.locator(".card").nth(59).scroll_into_view_if_needed()
    expect(page.locator(".card[title='scan.pdf#page=2'] .part")).to_have_text("page 2")
    expect(page.locator(".card[title='photo.jpg#t=1'] .part")).to_have_count(0)
    page.locator(f".card[title='{last['path']}'] .picture").click()
    expect(page.locator(".frame .part")).to_have_text(f"0:0{round(float(last['time']), 1):g}")
    jpeg = page.request.get(page.locator(".frame img").last.evaluate("image => image.src")).body()
    assert difference(jpeg, 2) < difference(jpeg, 1) / 3

    page.get_by_text("All moments of this video").click()
    expect(page.locator(".chip")).to_have_text("file clip.mp4")
    with page.expect_download() as download:
        page.get_by_text(f"Download {len(exported)} rows").click()
    downloaded = list(csv.DictReader(download.value.path().read_text().splitlines()))
    names = ["path", "prediction", "file_uri", "time"]
    assert [[row[name] for name in names] for row in downloaded] == [[row[name] for name in names] for row in exported]
    assert list(downloaded[0]) == list(last)
