import json
import re
import signal
import subprocess

import pytest
import urllib3
from playwright.sync_api import expect
from support import COMMAND, HOSTILE, World, given_labels, labels_of, put, wait_for

from embedstore import label
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import lock_store
from embedstore.web.labels import Change
from embedstore.web.site import Site

CUT = "() => [...document.querySelectorAll('figcaption')].filter(x => x.scrollWidth > x.clientWidth).length"


def settled(page):
    """Waits until nothing is being loaded or saved."""
    expect(page.locator("body.busy, figure.pending")).to_have_count(0)
    expect(page.locator("figure").first).to_be_visible()
    page.wait_for_function("() => [...document.querySelectorAll('figure img')].every(each => each.complete)")
    return page


def looked_at(page):
    """Also waits out the moment after a confirmation in which the page takes no other."""
    settled(page).wait_for_timeout(700)
    return page


def paths(page):
    return [card.get_attribute("title") for card in page.locator("figure").all()]


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_screenful_is_corrected_confirmed_and_undone_with_keys_and_mouse(store, index, start, visit):
    page = settled(visit(start("review")))
    first = paths(page)
    page.keyboard.type("RN OW")
    press(page, "Enter", "0", "Delete", "3", "Control+z")
    settled(page).locator("figure").nth(6).click()
    page.keyboard.type("onerror")
    page.locator("#choices button").click()
    expect(page.locator("figcaption").nth(6)).to_have_text(HOSTILE)
    assert given_labels(store) == {first[0]: "c1", first[1]: "(none)", first[6]: "c0"}
    page.locator("figure").nth(7).click()
    press(settled(page), "Enter", "Enter")
    expect(page.locator("#status")).to_contain_text("22 labelled images")
    assert not {*paths(settled(page))} & {*first} and given_labels(store).keys() == {*first} - {first[2]}
    assert len(read_index(f"{index}-reviewed").refined_on) == 22
    press(page, "Control+z")
    expect(page.locator("#status")).to_contain_text("on 2 labelled images")
    assert paths(page) == first and len(given_labels(store)) == 3 and page.title() == "Review · embedstore"


def test_an_enter_that_means_something_else_confirms_nothing(store, start, visit):
    page = settled(visit(start("review")))
    page.keyboard.type("barn")
    press(page, "Enter", "Enter", "Enter")
    page.keyboard.type("zebra")
    press(page, "Enter", "Enter")
    expect(page.locator("#message")).to_contain_text("No class matches")
    press(page, "Escape", "ArrowRight", "Space", "Enter", "Enter", "ArrowRight")
    page.locator("#none").focus()
    press(page, "Enter")
    expect(page.locator("figure.saved")).to_have_count(2)
    assert sorted(given_labels(settled(page) and store).values()) == ["(none)", "c1"]


def test_neither_a_clicked_button_nor_a_held_key_labels_again(store, start, visit):
    page = settled(visit(start("review")))
    page.locator("#choices button").first.click()
    press(page, "ArrowRight", "Space")
    page.locator("#confirm").click()
    expect(page.locator("#large")).to_be_hidden()
    for _ in range(5):
        page.keyboard.down("0")
    assert len(given_labels(settled(page) and store)) == 2


def test_every_name_can_be_chosen(store, start, visit):
    page = settled(visit(start("review")))
    for name in ("4x4", "ñan", "crane (c5"):
        press(page, "4" if name == "4x4" else "/")
        page.keyboard.insert_text(name.removeprefix("4"))
        press(page, "Enter")
    expect(page.locator("figure.saved")).to_have_count(3)
    assert sorted(given_labels(store).values()) == ["c2", "c3", "c5"]


def test_a_second_tab_is_told_of_corrections_and_keeps_them(store, start, visit):
    one, other = settled(visit(address := start("review"))), settled(visit(address))
    press(one, "0", "0")
    expect(one.locator("figure.saved")).to_have_count(2)
    press(other, "Enter")
    expect(other.locator("#message")).to_contain_text("2 of these were labelled elsewhere")
    assert len(given_labels(store)) == 2
    press(looked_at(other), "Delete", "Enter")
    assert wait_for(lambda: len(given_labels(store)) == 24) and [*given_labels(store).values()].count("(none)") == 2


def test_a_picture_that_failed_is_not_labelled_and_a_save_that_failed_is_not_lost(store, start, visit, photos):
    page = settled(visit(start("review")))
    (photos / (gone := paths(page)[5])).unlink()
    page.route("**/pictures/**", lambda route: route.continue_())  # which turns the browser's cache off
    page.reload()
    first = paths(settled(page))[0]
    page.route("**/labels", lambda route: route.abort(), times=1)
    press(page, "0")
    expect(page.locator("figure.unsaved")).to_contain_text("not saved")
    press(page, "Enter")
    # Playwright holds routed requests while Python sleeps, so this has to wait through the page.
    expect(page.locator("#status")).to_contain_text("22 labelled images")
    labels = given_labels(store)
    assert labels[first] == "(none)" and gone not in labels and len(labels) == 23


def test_doubtful_labels_are_kept_unless_changed(store, start, visit, photos, tmp_path):
    names = [file.name for file in sorted(photos.iterdir())[:12]]
    rows = "".join(json.dumps({"path": name, "label": f"c{n}"}) + "\n" for n, name in enumerate(names))
    label(store, put(tmp_path / "labels.jsonl", rows))
    before, page = given_labels(store), settled(visit(start("review")))
    page.get_by_text("Labels that may be wrong").click()
    doubted = paths(settled(page))
    assert doubted and not page.evaluate(CUT)
    press(page, "=")
    page.get_by_text("Keep the other labels").click()
    expect(page.locator(f"figure[title='{doubted[-1]}']")).to_have_count(0)
    assert given_labels(store) == before
    again = urllib3.request("POST", f"{start('review', overwrite=True)}suspects", json={}).json()["cards"]
    assert not {card["path"] for card in again} & {*doubted}


@pytest.mark.parametrize("width", [390, 800])
def test_a_narrow_window_shows_pictures_and_confirms_none_that_it_has_not_shown(width, store, start, visit):
    page = settled(visit(start("review"), width, 700))
    assert page.locator("figure img").first.bounding_box()["width"] >= 100 and not page.evaluate(CUT)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    press(page, "Enter")
    expect(page.locator("#message")).to_contain_text("have not been shown")
    assert not given_labels(store)


def test_the_command_saves_labels_while_another_run_holds_the_store(store, index, encode, photos):
    command = [*COMMAND, "review", store, "--index", index]
    with lock_store(str(store)), subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        address = re.search(r"http\S+", process.stdout.readline())[0]
        card = urllib3.request("POST", f"{address}suggested", json={}).json()["cards"][0]
        change = {"uri": card["uri"], "label": "c1", "replaces": None}
        statuses = [urllib3.request("POST", f"{address}labels", json=[change]).status for _ in range(2)]
        statuses.append(urllib3.request("GET", f"{address}about", headers={"Host": "elsewhere.example"}).status)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0].startswith("1 labels were saved") and statuses == [200, 409, 400]
    assert given_labels(store) == {card["path"]: "c1"} and not any(labels_of(store).values())
    encode(photos)
    assert labels_of(store)[card["path"]] == "c1"


def test_flipped_labels_are_the_first_suspects_and_undo_restores_them(tmp_path):
    world, flipped = World(tmp_path, [100] * 4), [f"{n:06}.jpg" for n in range(100, 400, 30)]
    put(tmp_path / "flips.csv", "path,label\n" + "".join(f"{path},c0\n" for path in flipped))
    label(world.store, tmp_path / "flips.csv")
    before, site = labels_of(world.store), Site(Snapshot.open(world.store), world.index)
    cards = site.session().suspects()
    assert sorted(card.path for card in cards[:10]) == flipped
    assert all(card.choices[0] == f"c{int(card.path[:6]) // 100}" for card in cards[:10])
    site.labels.set([Change(card.uri, card.choices[0], card.label) for card in cards[:2]])
    site.labels.set([Change(cards[1].uri, None, cards[1].choices[0])])
    site.close()
    assert labels_of(world.store) == before | {cards[0].path: cards[0].choices[0]}
