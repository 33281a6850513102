"""The page as Chromium shows it."""

import numpy as np
import pytest
from support import image_bytes, make_index, make_store, put, unit, write_tar

from embedstore import build_prototypes, classify, report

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
    assert missed.locator("h4").inner_text() == "Missed: 8 of 31"
    assert names[1] in (caption := missed.locator("figcaption").first).inner_text()
    assert caption.evaluate("x => x.scrollWidth <= x.clientWidth && x.scrollHeight <= x.clientHeight")
