"""The browsing page in Chromium: finding, counting, downloading and viewing."""

import re

from catalogue import SIZE, SUPPLIERS, name_of, names, records
from playwright.sync_api import expect
from support import HOSTILE

from embedstore import search

TOO_SMALL = """() => [...document.querySelectorAll('button, a, summary, label, input:not([type=checkbox])')]
    .filter(control => control.checkVisibility())
    .filter(control => Math.min(control.offsetWidth, control.offsetHeight) < 44)
    .map(control => control.outerHTML)"""


def shown(page, where="#grid"):
    return page.locator(f"{where} .card").evaluate_all("cards => cards.map(card => card.title)")


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button, exact=True).last.click()
    return [row["path"] for row in records(download.value.path().read_text())]


def test_the_matches_come_before_a_line_and_a_download_has_as_many_rows_as_it_says(start, visit, store, monkeypatch):
    page = visit(address := start())
    heading = page.locator("#message")
    expect(page.locator("#collection")).to_contain_text(f"store{SIZE} images")
    expect(page.locator(".card")).to_have_count(60)
    assert downloaded(page, f"Download {SIZE} rows") == names(range(SIZE))
    page.locator(".card").last.scroll_into_view_if_needed()
    expect(page.locator(".card")).to_have_count(SIZE)

    page.get_by_label("Find in supplier").fill("muller")
    expect(page.locator("[data-column=supplier] label")).to_have_text(["Müller & Söhne18"])
    page.get_by_label("Müller & Söhne").check()
    page.get_by_label("price to").fill("70")
    page.keyboard.press("Enter")
    page.fill("#q", "dog")
    page.keyboard.press("Enter")
    hits = search(store, "dog", all=True, where="supplier = 'Müller & Söhne' AND price <= 70")["path"].to_pylist()
    expect(heading).to_have_text(f"{len(hits)} matches for “dog”")
    expect(page.locator("[data-column=prediction] label").first).to_have_text(f"dog{len(hits)}")
    assert shown(page, "#matches") == downloaded(page, f"Download {len(hits)} rows") == hits
    assert len(shown(page)) == sum(SUPPLIERS[n % 10] == "Müller & Söhne" for n in range(71))
    expect(page.locator(".card").first).to_have_text(re.compile(r"^\d+% matchdog$"))  # and no other percentage

    first_other = shown(page, "#others")[0]
    page.get_by_label("Move the line down").click()
    page.reload()
    assert downloaded(page, f"Download {len(hits) + 1} rows") == [*hits, first_other]
    page.locator("#cut input").fill("99")
    expect(heading).to_have_text("No matches for “dog”")
    expect(page.locator("#download")).to_be_disabled()

    monkeypatch.setattr("embedstore.web.browse.ranking.NEAREST", 5)
    monkeypatch.setattr("embedstore.web.browse.ranking.MAX_SCANNED_ROWS", 10)
    page.goto(f"{address}?q=dog")
    expect(heading).to_have_text("At least 5 matches for “dog”")
    page.get_by_text(f"Check all {SIZE}").click()
    expect(heading).to_have_text(f"{len(search(store, 'dog', all=True))} matches for “dog”")


def test_an_uploaded_picture_outlasts_the_viewer_back_and_a_reload(start, visit, catalogue):
    page = visit(address := start())
    expect(page.locator(".card")).to_have_count(60)
    page.set_input_files("#file", catalogue / "photos" / name_of(7))
    expect(page.locator("#message")).to_contain_text("most similar")
    similar = shown(page, "#matches")

    def check():
        expect(page.locator("#message")).to_have_text(f"The {len(similar)} most similar images")
        expect(page.locator("#query-picture")).to_have_attribute("src", re.compile("^data:image"))
        assert shown(page, "#matches") == downloaded(page, f"Download {len(similar)} rows") == similar

    page.locator(".picture").first.click()
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("open="))
    check()
    page.get_by_label("End the search").click()
    expect(page.locator("#message")).to_have_text(f"{SIZE} images")
    page.go_back()
    check()
    page.reload()
    check()

    elsewhere = visit(f"{address}?{page.url.partition('?')[2]}")
    expect(elsewhere.locator("#notice")).to_contain_text("Drop it here again")
    expect(elsewhere.locator("#download")).to_be_disabled()


def test_the_viewer_steps_by_key_and_swipe_and_its_controls_stay_put(start, visit):
    def with_box(route):
        answer = route.fetch().json()
        answer["cards"][0]["box"] = [0.25, 0, 1, 0.5]
        route.fulfill(json=answer)

    page = visit(address := start())
    page.locator(".picture").nth(58).click()
    expect(page.locator("#fields")).to_contain_text(f"Mar 3, 2025salenosizesMcode{10**17 + 58}")
    controls = page.locator("#viewer button:visible")
    places = [control.bounding_box() for control in controls.all()]
    expect(page.locator(".card")).to_have_count(SIZE)
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.locator("#place")).to_have_text(f"61 of {SIZE}")
    for _ in range(2):
        page.drag_and_drop(".frame", ".frame", source_position={"x": 300, "y": 99}, target_position={"x": 99, "y": 99})
    expect(page.locator("#panel h2")).to_have_text(name_of(62))
    expect(page.locator("#fields")).to_contain_text(HOSTILE)
    assert [control.bounding_box() for control in controls.all()] == places

    page.reload()  # The image is beyond the first page.
    expect(page.locator("#panel h2")).to_have_text(name_of(62))
    page.get_by_text("More like this").click()
    expect(page.locator(".card").first).to_have_attribute("title", name_of(62))
    assert page.title() == "store · embedstore"

    page.route("**/search", with_box)
    page.goto(f"{address}?q=dog")
    page.locator(".picture").first.click()
    page.wait_for_function("() => document.querySelector('.frame img + img').naturalWidth")
    frame, box = page.locator(".frame").bounding_box(), page.locator(".box").bounding_box()
    assert (round(box["width"] / frame["width"], 2), round(box["height"] / frame["height"], 2)) == (0.75, 0.5)


def test_on_a_phone_everything_fits_and_can_be_hit_and_a_shared_link_is_read_only(start, visit):
    page = visit(f"{start()}?q=dog", 390)
    page.locator(".tick").first.click()
    assert page.evaluate(TOO_SMALL) == []
    page.get_by_label("Select none").click()
    page.click("#show-filters")
    page.get_by_label("ACME Ltd").check()
    expect(page.locator(".chip")).to_be_visible()
    assert page.evaluate(TOO_SMALL) == []
    page.click("#hide-filters")
    page.locator(".picture").first.click()
    assert page.evaluate(TOO_SMALL) == [] and page.evaluate("document.documentElement.scrollWidth") == 390
    page.click("#close-viewer")
    expect(page).not_to_have_url(re.compile("open="))
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    expect(page.locator("#read-only")).to_be_hidden()

    page.get_by_role("button", name="Share").click()
    expect(page.get_by_label("Link")).to_have_value(re.compile("/view-"))
    shared = visit(page.get_by_label("Link").input_value())
    expect(shared.locator("#message")).to_have_text(page.locator("#message").text_content())
    expect(shared.locator("#read-only")).to_be_visible()
    shared.locator(".picture").first.click()
    expect(shared.locator("#viewer button:visible")).to_have_count(4)  # close, more like this and the arrows


def test_errors_are_shown_and_a_late_answer_is_not(start, visit):
    page = visit(f"{(address := start())}nothing/here")
    expect(page.locator("h1")).to_have_text("There is nothing here")
    page.get_by_text("Go to the collection").click()
    expect(page.locator(".card")).to_have_count(60)

    late = []
    page.route("**/results", lambda route: late.append(route), times=1)
    with page.expect_request("**/results"):
        page.get_by_label("church").check()
    expect(page.locator("#download")).to_be_disabled()
    page.get_by_label("boat").check()
    expect(page.locator("#message")).to_have_text("60 images")
    with page.expect_request_finished():
        late[0].continue_()
    assert downloaded(page, "Download 60 rows") == names(n for n in range(SIZE) if n % 3)

    page.route("**/results", lambda route: route.abort(), times=1)
    page.locator(".chip").click()
    expect(page.locator("#notice")).to_contain_text("Check that it is still running")
    expect(page.locator(".card")).to_have_count(0)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".card")).to_have_count(60)

    page.goto(f'{address}?filters=[{{"column":"pri')
    page.route(re.compile(f"pictures/.*{name_of(0)}"), lambda route: route.fulfill(status=404))
    page.get_by_text("Show all images").click()
    expect(page.locator("#message")).to_have_text(f"{SIZE} images")
    expect(page.locator(".picture").first).to_have_text(f"Cannot show {name_of(0)}")
