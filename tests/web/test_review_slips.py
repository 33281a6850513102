"""The review page saves only what was on the screen, whatever the speed of the user or of the server."""

import json

from playwright.sync_api import expect
from support import given_labels, put
from test_review import looked_at, paths, press, settled

from embedstore import label

# Whether the whole of the selected card is inside the grid's part of the window.
IS_CURRENT_IN_VIEW = """() => {
  const [card, grid] = [".card.current", "#grid"].map(name => document.querySelector(name).getBoundingClientRect());
  return card.top >= grid.top && card.bottom <= grid.bottom;
}"""
SMALL_TARGETS = """() => [...document.querySelectorAll("button, a, input")]
  .filter(control => control.offsetParent && Math.min(control.offsetWidth, control.offsetHeight) < 44).length"""


def hold_saves(page):
    """Returns a list that collects the requests to save, each waiting to be let through or aborted."""
    held = []
    page.route("**/labels", lambda route: held.append(route))
    return held


def next_save(page, held):
    for _ in range(1000):
        if held:
            return held.pop(0)
        page.wait_for_timeout(20)
    raise AssertionError("waited in vain")


def shown_choice(page, position):
    return page.locator("#choices button").nth(position).get_attribute("value")


def give_each_card_other_choices(route):
    """A tiny model ranks the classes alike for all images, which would hide a label that was never shown."""
    answer = route.fetch().json()
    for n, card in enumerate(answer["cards"]):
        card["choices"] = [f"c{(n + rank) % 12}" for rank in range(9)]
    route.fulfill(json=answer)


def test_a_double_click_or_a_repeated_key_labels_one_image_with_the_class_that_was_shown(store, start, visit):
    page = visit(start("review"))
    page.route("**/suggested", give_each_card_other_choices)
    page.reload()
    names = paths(settled(page))
    expected = {names[0]: shown_choice(page, 1)}
    page.locator("#choices button").nth(1).dblclick(delay=60)
    expect(page.locator("figure.saved")).to_have_count(1)
    page.locator("#none").dblclick(delay=60)
    expect(page.locator("figure.saved")).to_have_count(2)
    expected[names[1]] = "(none)"

    held = hold_saves(page)
    expected[names[2]] = shown_choice(page, 2)
    press(page, "3", "3")
    page.wait_for_timeout(400)
    press(page, "3")
    expect(page.locator("figure.pending")).to_have_count(1)
    expected[names[3]] = shown_choice(page, 0)  # The next image can be labelled while that save is on its way.
    press(page, "1")
    page.locator("figure").nth(9).click()
    for _ in range(2):
        next_save(page, held).continue_()
    expect(page.locator("figure.saved")).to_have_count(4)
    assert given_labels(store) == expected and not held
    expect(page.locator("figure.current")).to_have_attribute("title", names[9])


def test_nothing_out_of_view_is_confirmed_or_corrected(store, start, visit):
    page = visit(start("review"), 800, 600)
    names = paths(settled(page))
    assert not page.evaluate(SMALL_TARGETS)
    # In one task, so that a slow machine cannot put a pause between the keys.
    page.evaluate("""() => [false, false, true].forEach(ctrlKey => {
      document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", ctrlKey, bubbles: true}));
      document.querySelector("#grid").dispatchEvent(new Event("scroll"));
    })""")
    expect(page.locator("#message")).to_contain_text("have not been shown")
    assert page.evaluate(IS_CURRENT_IN_VIEW) and not given_labels(settled(page) and store)

    selected = page.locator("figure.current").get_attribute("title")
    page.evaluate("document.querySelector('#grid').scrollTo(0, 0)")
    press(page, "0")
    expect(page.locator("#message")).to_contain_text("out of view")
    assert page.evaluate(IS_CURRENT_IN_VIEW)
    press(page, "0")
    expect(page.locator("figure.saved")).to_have_count(1)
    assert given_labels(store) == {selected: "(none)"} and selected != names[0]


def test_a_tall_window_shows_a_whole_screen_and_a_double_enter_confirms_only_that(store, start, visit):
    page = visit(start("review"), 800, 1100)
    names = paths(settled(page))
    expect(page.locator("figure").last).to_be_in_viewport(ratio=0.7)
    held = hold_saves(page)
    press(page, "Enter", "Enter")
    next_save(page, held).continue_()
    expect(page.locator("#status")).to_contain_text("24 labelled images")
    assert given_labels(settled(page) and store).keys() == set(names) and not held


def test_a_failed_save_is_seen_and_is_all_that_undo_takes_back(store, start, visit):
    page = settled(visit(start("review")))
    press(page, "Enter")
    expect(page.locator("#status")).to_contain_text("24 labelled images")
    second_screen = paths(settled(page))
    held = hold_saves(page)

    press(page, "Space", "0")
    next_save(page, held).abort()
    expect(page.locator("#message")).to_contain_text("does not answer")
    expect(page.locator("#large")).to_be_visible()
    page.locator("#message").click(trial=True, timeout=5000)  # which fails if something covers it
    press(page, "ArrowRight", "Escape")
    page.get_by_text("Labels that may be wrong").click()
    expect(page.locator("#message")).to_contain_text("Some labels are not saved")
    press(page, "Control+z")
    expect(page.locator("figure.unsaved")).to_have_count(0)

    # A confirmation that waits behind a save does not go on once that has failed.
    press(looked_at(page), "0", "Control+Enter")
    next_save(page, held).abort()
    expect(settled(page).locator("#unsaved")).to_contain_text("1 not saved")
    press(looked_at(page), "Control+Enter")
    next_save(page, held).abort()
    press(settled(page), "Control+z", "Control+z")
    expect(page.locator("#unsaved")).to_be_hidden()
    assert paths(page) == second_screen and len(given_labels(store)) == 24 and not held


def test_a_label_from_the_page_is_doubted_until_it_is_kept(store, start, visit, tmp_path):
    page = settled(visit(start("review")))
    for name in ("barn", "ñan", "onerror", "crane (c5"):
        press(page, "/")
        page.keyboard.insert_text(name)
        press(page, "Enter")
    expect(page.locator("figure.saved")).to_have_count(4)
    given = given_labels(store)

    def doubted():
        page.get_by_text("Labels that may be wrong").click()
        expect(page.locator("body.busy")).to_have_count(0)
        return paths(page)

    first = doubted()[0]
    assert first in given
    press(page, "=", "Control+z")
    expect(page.locator("#message")).to_have_text("Undone.")
    assert first in doubted() and given_labels(store) == given
    press(page, "=")
    assert first not in doubted() and given_labels(store) == given

    label(store, put(tmp_path / "l.jsonl", json.dumps({"path": first, "label": "c9"})))
    assert given_labels(store)[first] == "c9"
