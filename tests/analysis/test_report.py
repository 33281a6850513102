"""The page as Chromium shows it."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support import image_bytes, make_index, make_store, put, unit, write_tar

from embedstore import build_prototypes, classify, discover, report

HOSTILE = '<img src=x onerror="document.title=1">{{7*7}}'

PROBE = """async () => {
  const all = selector => [...document.querySelectorAll(selector)], names = () => all("#classes tbody tr:not([hidden]) a").map(a => a.textContent);
  const seen = {title: document.title, text: document.body.innerText, names: names(), sections: all("section").length,
                suspects: all("#suspects figure").map(figure => figure.title), tags: all("img").length};
  all("img").forEach(image => image.loading = "eager");
  seen.pictures = (await Promise.all(all("figure img").slice(0, 50).map(image => image.decode().then(() => image.naturalWidth))));
  all(".sortable th")[1].click();
  seen.sorted = all("#classes tbody tr").map(row => +row.cells[1].dataset.sort);
  const filter = document.querySelector("input");
  filter.value = "FOX"; filter.dispatchEvent(new Event("input"));
  seen.filtered = names();
  return seen;
}"""


@pytest.mark.parametrize("labels", ["folders", None])
def test_pictures_load_names_stay_text_and_the_table_sorts_and_filters(labels, photos, encode, store, visit, tmp_path):
    put(photos / HOSTILE / f"{HOSTILE}.jpg", 10)
    encode(photos, write_tar(tmp_path / "a#1.tar", {"foxes/in#side.jpg": image_bytes(11)}))
    (photos / "birds/owl.jpg").unlink()
    for templates in ("bare", "single"):
        build_prototypes(store=store, classes=["birds", "foxes", HOSTILE], templates=templates, out=tmp_path / "index")
        classify(store, index=tmp_path / "index", out=tmp_path / f"{templates}.parquet")
    report([tmp_path / "bare.parquet", tmp_path / "single.parquet"], out=tmp_path / "report.html", labels=labels)

    seen = visit((tmp_path / "report.html").as_uri()).evaluate(PROBE)
    assert seen["title"] == "bare and single · embedstore"
    assert set(seen["pictures"]) == {96}
    assert seen["tags"] == len(seen["pictures"]) >= 4
    assert seen["sorted"] == sorted(seen["sorted"])
    assert sum(seen["sorted"]) == 5
    assert ("Paired test" in seen["text"]) == bool(labels)
    if labels:
        assert (sorted(seen["names"]), seen["filtered"]) == ([HOSTILE, "birds", "foxes"], ["foxes"])


def test_a_thousand_classes_and_the_label_that_is_wrong(store, visit, tmp_path):
    matrix = unit(np.random.default_rng(0).normal(size=(1000, 64)))
    make_store(store, np.repeat(matrix, 3, 0), ["c7", *(f"c{n // 3}" for n in range(1, 3000))])
    classify(store, index=make_index(tmp_path / "index", matrix), out=tmp_path / "p.parquet")
    report(tmp_path / "p.parquet", out=tmp_path / "report.html")
    seen = visit((tmp_path / "report.html").as_uri()).evaluate(PROBE)
    assert (seen["sections"], seen["names"][0], seen["suspects"]) == (1000, "c7", ["/images/000000.jpg"])
    assert (tmp_path / "report.html").stat().st_size < 2e6


def test_a_phone_shows_the_accuracy_the_number_of_misses_and_what_each_was_taken_for(store, visit, tmp_path):
    matrix, names = np.eye(64, dtype=np.float32)[:2], ["a cardboard box", "a bottle made of clear green plastic"]
    make_store(store, matrix[[0] * 9 + [1] * 31], names[:1] * 40)
    classify(store, index=make_index(tmp_path / "index", matrix, names), out=tmp_path / "p.parquet")
    report(tmp_path / "p.parquet", out=tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri(), width=390)
    box = (accuracy := page.locator("#classes .value").first).bounding_box()
    assert accuracy.inner_text() == "22.5%" and box["x"] + box["width"] <= 390
    (missed := page.locator(".strip", has_text="Missed")).scroll_into_view_if_needed()
    expect(missed.locator("h4")).to_have_text("Missed: 8 of 31", use_inner_text=True)  # once its section is laid out
    assert names[1] in (caption := missed.locator("figcaption").first).inner_text()
    assert caption.evaluate("x => x.scrollWidth <= x.clientWidth && x.scrollHeight <= x.clientHeight")


def test_wrong_answers_are_marked_among_the_surest_and_no_bar_touches_its_figure(store, visit, tmp_path):
    matrix, names = np.eye(64, dtype=np.float32)[:2], ["hen", "owl"]
    make_store(store, matrix[[0, 0, 0, 0, 1]], ["hen", "hen", "owl", None, "owl"])
    index = make_index(tmp_path / "index", matrix, names)
    classify(store, index=index, out=tmp_path / "p.parquet")
    report(tmp_path / "p.parquet", out=tmp_path / "report.html")
    page = visit((tmp_path / "report.html").as_uri())
    marked = page.locator(".strip", has_text="Surest").locator("figure.wrong")
    assert marked.get_attribute("title") == "/images/000002.jpg" and "labelled owl" in marked.text_content()
    assert "100.0%" in page.locator(".value").all_inner_texts()
    gaps = page.locator(".range").evaluate_all("""bars => bars.map(bar => {
      const text = new Range();
      text.selectNodeContents(bar.nextSibling);
      return text.getBoundingClientRect().left - bar.getBoundingClientRect().right;
    })""")
    assert min(gaps) >= 8


def test_the_page_of_groups_has_contents_counts_and_pictures_that_enlarge(photos, encode, store, visit, tmp_path):
    put(photos / f"{HOSTILE}.jpg", 10)
    encode(photos)
    words = put(tmp_path / "words.txt", f"{HOSTILE}\nfox")
    groups = discover(store, out=tmp_path / "groups", count=2, vocabulary=words, html=tmp_path / "groups.html")
    page = visit((tmp_path / "groups.html").as_uri(), width=390)
    assert page.title() == "Groups in store · embedstore" and "The names are guesses" in page.inner_text("header")
    contents = [link.strip() for link in page.locator("nav a").all_text_contents()]
    assert contents[:2] == [f"{row['name']} {row['images']}" for row in groups.to_pylist()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    pictures = page.locator(".gallery img")
    pictures.first.click()
    page.keyboard.press("ArrowRight")
    assert page.inner_text("dialog p").endswith(pictures.nth(1).get_attribute("alt"))
    assert page.locator("dialog img").bounding_box()["width"] > 2 * pictures.first.bounding_box()["width"]
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible()
