"""The browsing page saves what the user meant and nothing else, also when a save is slow or fails."""

from catalogue import name_of, names, records
from playwright.sync_api import expect
from support import given_labels, put

from embedstore import history, label


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


class SlowSaves:
    """Holds each request that labels, until the test lets it through or breaks it."""

    def __init__(self, page):
        self.page, self.routes = page, []
        page.route("**/label", lambda route: self.routes.append(route))

    def next(self):
        for _ in range(3000):
            if self.routes:
                return self.routes.pop(0)
            self.page.wait_for_timeout(10)
        raise AssertionError("waited in vain")


def toast(page, text):
    found = page.locator(".toast", has_text=text)
    expect(found).to_be_visible()
    return found


def test_a_selection_is_labelled_cleared_downloaded_and_undone(start, visit, store, index, catalogue):
    page = visit(start(index=[index, catalogue / "colours"]))
    page.locator(".tick").nth(2).click()
    page.locator(".picture").nth(11).click(modifiers=["Shift"])
    page.locator(".picture").nth(4).click()
    chosen = names(n for n in range(2, 12) if n != 4)
    with page.expect_download() as download:
        page.get_by_text("Download 9 rows").click()
    assert [row["path"] for row in records(download.value.path().read_text())] == chosen
    press(page, "l", *"nand", "Enter", "Enter")
    toast(page, "Labelled 9 images “ñandú”")
    assert given_labels(store) == dict.fromkeys(chosen, "ñandú")
    expect(page.locator("[data-column=prediction] label", has_text="ñandú")).to_have_text("ñandú9")

    page.get_by_text("Select all 90").click()  # Only 60 have loaded.
    page.click("#label-selected")
    page.locator("#label-dialog").get_by_text("Clear label").dblclick()
    undo = toast(page, "Cleared the label of 90 images").get_by_text("Undo")
    assert not given_labels(store) and page.locator("dialog[open]").count() == 0
    undo.dblclick()
    toast(page, "Undone for 9 images")
    assert given_labels(store) == dict.fromkeys(chosen, "ñandú")

    page.locator(".tick").first.click()
    page.click("#label-selected")
    for text in ("colour", "blue"):
        page.locator("#label-dialog").get_by_text(text).click()
    expect(page.locator(".card .by-user").first).to_have_text("blue")
    page.reload()
    page.click("#show-history")
    page.locator("#history-dialog li", has_text="ñandú").get_by_text("Undo").click()
    expect(page.locator("#history-dialog button:disabled", has_text="Undone")).to_have_count(2)
    assert not given_labels(store)


def test_a_slow_save_leaves_the_viewer_where_it_is_and_a_double_click_saves_once(start, visit, store):
    page = visit(start())
    saves = SlowSaves(page)
    page.locator(".picture").first.click()
    press(page, "2", "ArrowRight")
    saves.next().continue_()
    toast(page, f"Labelled {name_of(0)} “church”")
    expect(page.locator("#panel h2")).to_have_text(name_of(1))

    press(page, "3", "1", "ArrowRight")  # The user changes their mind while the first is on its way.
    for _ in range(3):
        page.keyboard.down("7")  # a key that is held
        page.keyboard.press("ArrowRight")
    page.keyboard.up("7")
    for _ in range(3):
        saves.next().continue_()
    toast(page, f"Labelled {name_of(2)} “apple”")

    page.locator("#viewer input").fill("tig")
    page.locator("#viewer").get_by_role("button", name="tiger").dblclick()  # The first click puts "dog" there.
    expect(page.locator("#answers")).to_contain_text("tigersaving…")
    saves.next().continue_()
    toast(page, f"Labelled {name_of(5)} “tiger”")
    expect(page.locator("#answers")).to_contain_text("tigerlabelled")
    assert given_labels(store) == dict(zip(names([0, 1, 2, 5]), ["church", "dog", "apple", "tiger"], strict=True))
    assert history(store)["command"].to_pylist().count("page") == 5
    assert not saves.routes and page.locator(".toast.error").count() == 0


def test_a_save_that_fails_is_shown_until_it_is_dealt_with(start, visit, store, tmp_path):
    page = visit(start())
    saves = SlowSaves(page)
    page.locator(".picture").first.click()
    press(page, "2", "ArrowRight", "3", "Escape")
    saves.next().abort()
    saves.next().continue_()
    toast(page, f"Labelled {name_of(1)}")
    expect(page.locator(".card.unsaved")).to_have_text("Not saved: church")
    toast(page, f"Not saved: “church” for {name_of(0)}").get_by_role("button", name="Try again").click()
    route = saves.next()
    route.fetch()  # The label is stored, and the answer is lost.
    route.abort()
    toast(page, "Not saved").get_by_role("button", name="Try again").click()
    saves.next().continue_()
    toast(page, "already had “church”")
    saved = {name_of(0): "church", name_of(1): "boat"}

    page.locator(".picture").nth(2).click()
    press(page, "1")
    saves.next().fulfill(status=500, json={"error": "The disk is full."})
    toast(page, "The disk is full").hover()  # It lies above the viewer.
    press(page, "Control+z")
    toast(page, "nothing was taken back")
    assert given_labels(store) == saved

    press(page, "7", "ArrowRight", "1")
    label(store, put(tmp_path / "l.csv", f"path,label\n{name_of(3)},violin"))  # a colleague, while both wait
    for _ in range(2):
        saves.next().continue_()
    replace = toast(page, "Someone else").get_by_text("Replace it")
    expect(page.locator("#answers")).to_contain_text("violin")
    assert given_labels(store) == saved | {name_of(2): "apple", name_of(3): "violin"}
    replace.click()
    saves.next().continue_()
    toast(page, f"Labelled {name_of(3)} “dog”")


def test_without_classes_a_label_is_any_text(start, visit, store):
    page = visit(start(index=None))
    page.locator(".picture").first.click()
    press(page, "l", *"4x4 1", "Enter")
    toast(page, "“4x4 1”")
    press(page, "ArrowRight", "1", "Escape")
    expect(page.locator("[data-column=prediction] label")).to_have_text(["4x4 12", "no label88"])
    assert given_labels(store) == dict.fromkeys(names([0, 1]), "4x4 1")
