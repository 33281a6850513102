"""The real command, with Chromium in front of it."""

import re
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pyarrow.parquet as pq
import pytest
import urllib3
from playwright.sync_api import expect, sync_playwright
from support import COMMAND, QUIET_CHROMIUM, World, labels_of, put, wait_for

from embedstore import build_prototypes, classify, info, label, sql
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import lock_store
from embedstore.labelling.session import Session

HOSTILE = '<img src=x onerror="document.title=1">'
NAMES = [HOSTILE, "barn owl", *(f"bird {n}" for n in range(10))]


@pytest.fixture
def index(encode, store, tmp_path):
    for n in range(60):
        put(tmp_path / f"photos/{HOSTILE}{n}.jpg", n)
    encode(tmp_path / "photos")
    build_prototypes(store=store, class_names=NAMES, templates="bare", out=tmp_path / "index")
    return tmp_path / "index"


@contextmanager
def reviewing(store, index):
    # A tiny model gives all images nearly one vector.
    start = "import embedstore.cli as c, embedstore.methods.suggestions as s; s.NEAR_COPY = 2; c.main()"
    with subprocess.Popen(
        [COMMAND[0], "-c", start, "review", store, "--index", index], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, re.search(r"http\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def given(store):
    return {path: each for path, each in labels_of(store).items() if each}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_screenful_is_corrected_confirmed_and_undone_with_keys_and_mouse(store, index):
    with reviewing(store, index) as (process, address), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        cards, captions = page.locator("figure"), page.locator("figcaption span")
        expect(cards).to_have_count(24)
        paths, guesses = [card.get_attribute("title") for card in cards.all()], captions.all_text_contents()
        second = page.locator("#choices button").nth(1).text_content()[1:]
        page.keyboard.press("2")
        page.keyboard.type("RN OW")
        for key in ("Enter", "0", "Delete", "3", "Control+z"):
            page.keyboard.press(key)
        cards.nth(6).click()
        page.keyboard.type("onerror")
        page.locator("#choices button").click()
        expect(captions.nth(6)).to_have_text(HOSTILE)
        page.keyboard.press("Space")
        page.wait_for_function("() => document.querySelector('#large').naturalWidth > 900")
        page.keyboard.press("Escape")
        for key, first in (("Enter", False), ("Control+z", True), ("Enter", False)):
            page.keyboard.press(key)
            (expect(cards.first).to_have_attribute if first else expect(cards.first).not_to_have_attribute)(
                "title", paths[0]
            )
        expect(page.locator("#status")).to_contain_text("22 labelled images")
        assert not {card.get_attribute("title") for card in cards.all()} & set(paths)
        assert page.title() == "Review · embedstore"
        assert all(url.startswith(address) or url.endswith("/favicon.ico") for url in requests)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0].startswith("23 labels were saved")

    expected = dict(zip(paths, [second, "barn owl", "(none)", None, *guesses[4:6], HOSTILE, *guesses[7:]], strict=True))
    assert given(store) == {path: each for path, each in expected.items() if each}
    assert len(read_index(f"{index}-reviewed").refined_on) == 22
    assert info(index).classes == NAMES


def test_a_label_outlives_a_crash_while_another_run_holds_the_store(store, index, encode, tmp_path):
    with lock_store(str(store)), reviewing(store, index) as (_, address):
        card = urllib3.request("POST", f"{address}suggested", json={}).json()["cards"][0]
        assert urllib3.request("POST", f"{address}labels", json={card["id"]: "barn owl"}).status == 200
    classify(store, index=index, out=tmp_path / "p.parquet")
    assert pq.read_table(tmp_path / "p.parquet")["user_label"].drop_null().to_pylist() == ["barn owl"]
    assert sql("SELECT path FROM embeddings WHERE label = 'barn owl'", store=store)[0].to_pylist() == [card["path"]]
    encode(tmp_path / "photos")
    assert given(store) == {card["path"]: "barn owl"}


def test_only_the_page_itself_is_answered_and_only_with_the_stores_images(store, index):
    with reviewing(store, index) as (_, address):
        card = urllib3.request("POST", f"{address}suggested", json={}).json()["cards"][0]
        root, image = address.rsplit("/", 2)[0], f"images/{card['id']}/240"

        def status(url, method="GET", **options):
            return urllib3.request(method, url, **options).status

        assert status(address + image) == 200
        assert {status(f"{root}/{path}") for path in ("", image, f"wrong/{image}", "wrong/classes")} == {404}
        assert {status(address + path) for path in (f"images/{'0' * 64}/240", "..%2Fserver.py")} == {404}
        assert status(address + image, headers={"Host": "elsewhere.example"}) == 400
        assert status(f"{address}labels", "POST", body="{}", headers={"Content-Type": "text/plain"}) == 415
        for body in ({card["id"]: "no class"}, {card["id"]: ["a"]}, {"nobody": "barn owl"}, []):
            assert status(f"{address}labels", "POST", json=body) == 400
        assert status(f"{address}labels", "POST", json={card["id"]: "bird 1"}) == 200
        assert wait_for(lambda: not list(store.glob("inbox/*.json")))
        assert given(store) == {card["path"]: "bird 1"}


def test_flipped_labels_are_the_first_suspects_and_undo_restores_them(tmp_path):
    world, flipped = World(tmp_path, [100] * 4), [f"{n:06}.jpg" for n in range(100, 400, 30)]
    label(world.store, put(tmp_path / "flips.csv", "path,label\n" + "".join(f"{path},c0\n" for path in flipped)))
    before, session = (
        labels_of(world.store),
        Session(Store.open(world.store), read_index(world.index), tmp_path / "new"),
    )
    cards = session.suspects()
    assert sorted(card.path for card in cards[:10]) == flipped
    assert all(card.choices[0] == f"c{int(card.path[:6]) // 100}" for card in cards[:10])
    session.set_labels({card.id: card.choices[0] for card in cards[:2]})
    session.set_labels({cards[1].id: None})
    session.close()
    assert labels_of(world.store) == before | {cards[0].path: cards[0].choices[0]}
