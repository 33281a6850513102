"""What a scheduled job relies on: summaries as JSON, empty results, exit statuses and changes between runs."""

import dataclasses
import json
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import HOSTILE, make_index, make_store, put

import embedstore
from embedstore.cli import cli, run
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.writer import lock_store

AXES = np.eye(8, dtype=np.float32)


def make_index_for_tags(root, prototypes):
    write_index(dataclasses.replace(read_index(make_index(root, prototypes)), vocabulary=AXES[3:]), root)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in the test's folder, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        actual = run(shlex.split(line))
        output, errors = capsys.readouterr()
        assert actual == status, errors
        return output

    return command


def test_every_command_that_ends_takes_a_format():
    without = [name for name, command in cli.commands.items() if "style" not in [p.name for p in command.params]]
    assert without == ["serve"]


def test_a_summary_is_one_json_object_with_the_fields_of_the_python_result(command, photos, tiny_model, tmp_path):
    put(tmp_path / "table.csv", "path,label,price\nbirds/hen.jpg,foxes,3\n")
    for line, result, expected in [
        (f"encode-images photos --out store --labels folders --model {tiny_model}", "EncodeSummary", {"encoded": 3}),
        ("build-prototypes --store store --templates bare --out index", "PrototypeSummary", {"classes": 2}),
        ("classify store --index index --out p.parquet", "ClassifySummary", {"images": 3}),
        ("tag store --index index --out t.parquet", "TagSummary", {"images": 3}),
        ("export p.parquet --out p.csv", "ExportSummary", {"images": 3}),
        ("label store table.csv", "LabelSummary", {"changed": 1}),
        ("undo store", "UndoSummary", {"command": "label"}),
        ("attach store table.csv", "AttachSummary", {"images": 1}),
        ("refine store --index index --out refined", "RefineSummary", {"rows": 3}),
        ("calibrate store --index index --min-probability 0.5 --out sure", "Calibration", {"min_probability": 0.5}),
        ("remove store --where 'price = 3'", "RemoveSummary", {"removed": 1}),
        ("info store", "StoreInfo", {"labels": {"birds": 1, "foxes": 1}}),
        ("info index", "IndexInfo", {"classes": ["birds", "foxes"]}),
        ("verify store", "Verification", {"faults": {}}),
    ]:
        summary = json.loads(command(f"{line} --format json"))
        assert list(summary) == [field.name for field in dataclasses.fields(getattr(embedstore, result))]
        assert summary | expected == summary, line
    assert command("remove store --where false --format csv") == "removed\n0\n"
    line = "search store bird --all --where false --out all.csv --format json"
    assert json.loads(command(line)) == {"matches": 0, "out": "all.csv"}


def test_a_held_lock_has_a_status_of_its_own(command, store):
    make_store(store, AXES)
    with lock_store(str(store)):
        command("remove store --where true", status=75)
    command("remove store --where nonsense", status=1)
    command("remove store --nonsense", status=2)


@pytest.mark.parametrize(
    "line",
    [
        "classify store --index index",
        "classify store --index index --index colours",
        "classify store --index index --group-by label",
        "tag store --index index",
    ],
)
def test_a_quiet_night_replaces_yesterdays_file_with_an_empty_one(line, command, store, tmp_path):
    make_store(store, AXES[[0, 0, 1]], ["c0", "c0", "c1"])
    make_index_for_tags(tmp_path / "index", AXES[:2])
    make_index(tmp_path / "colours", AXES[:2], question="colour")
    for out in ("a.parquet", "a.csv", "yesterday.parquet"):
        command(f"{line} --out {out}")
    header = (tmp_path / "a.csv").read_text().splitlines(keepends=True)[0]

    for out in ("a.parquet", "a.csv"):
        assert json.loads(command(f"{line} --where 'width > 5' --out {out} --format json"))["images"] == 0
    command("export a.parquet --out exported.csv")
    assert pq.read_table("a.parquet") == pq.read_table("yesterday.parquet")[:0]
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "exported.csv").read_text() == header
    if "colours" not in line:
        assert command("evaluate a.parquet") == "The file has no images.\n"
        assert "0 of 0 answers changed" in command("evaluate yesterday.parquet a.parquet")
        command("report yesterday.parquet a.parquet --out report.html")


def test_a_condition_that_no_image_meets_finds_no_duplicates(store):
    make_store(store, AXES)
    assert embedstore.duplicates(store, where="width > 5") == embedstore.duplicates(store, threshold=1)


def test_two_runs_are_compared_without_labels(command, store, tmp_path):
    doubtful = (AXES[0] + AXES[2]) / np.sqrt(np.float32(2))
    make_store(store, np.stack([*AXES[[0, 1, 1, 2]], doubtful, *AXES[[0, 0]]]))
    make_index(tmp_path / "old", np.stack([AXES[0], AXES[1], AXES[2] - AXES[0]]), ["cat", "dog", "owl"])
    make_index(tmp_path / "new", AXES[:3], ["cat", HOSTILE, "owl"])
    command("classify store --index old --out old.parquet --where \"path <> '000005.jpg'\"")
    command("classify store --index new --out new.parquet --where \"path <> '000006.jpg'\" --min-probability 0.9")

    comparison = json.loads(command("evaluate old.parquet new.parquet --format json"))["comparison"]
    totals = {"images": 5, "changed": 3, "share": 0.6, "replaced": 0, "added": 1, "removed": 1}
    assert comparison["runs"] == [{"run": "new", "against": "old"} | totals]
    assert [tuple(row.values())[1:] for row in comparison["transitions"]] == [("dog", HOSTILE, 2), ("cat", None, 1)]
    assert [row["path"] for row in comparison["images"]] == ["000001.jpg", "000002.jpg", "000004.jpg"]
    assert "3 of 5 answers changed (60.0%)" in command("evaluate old.parquet new.parquet")
    assert len(command("evaluate old.parquet new.parquet --format csv").splitlines()) == 4
    command("evaluate new.parquet", status=1)
    command("evaluate old.parquet new.parquet --truth folders", status=1)

    command("report old.parquet new.parquet --out report.html")
    page = (tmp_path / "report.html").read_text()
    by_transition = page.split('class="transition"')[1:]
    assert "000002.jpg" in by_transition[0] and "000004.jpg" not in by_transition[0]
    assert "not accepted" in by_transition[1] and HOSTILE not in page


def test_tags_are_compared_by_what_was_lost_and_gained(store, tmp_path):
    make_store(store, AXES[:3])
    make_index_for_tags(tmp_path / "index", AXES[:3])
    tags = embedstore.Store(store).tag(tmp_path / "index")

    def with_tags(*lists):
        changed = tags.set_column(tags.column_names.index("tags"), "tags", pa.array(lists))
        return changed.replace_schema_metadata(tags.schema.metadata)

    runs = [with_tags(["c0", "c1"], ["c0", "c1"], []), with_tags(["c1", "c0"], ["c2", "c1"], ["c2"])]
    changed = embedstore.evaluate(runs).comparison.images.sort_by("path")
    assert changed.select(["lost", "gained"]).to_pydict() == {"lost": [["c0"], []], "gained": [["c2"], ["c2"]]}
    embedstore.report(runs, out=tmp_path / "report.html")
    assert "Lost c0, gained c2" in (tmp_path / "report.html").read_text()


def test_a_group_is_compared_by_its_value_though_another_image_stands_for_it(store, tmp_path):
    whole = embedstore.Store(make_store(store, AXES[[0, 1]], ["shoe", "shoe"]))
    index = make_index(tmp_path / "index", AXES[:2])
    runs = [whole.where(f"path = '00000{n}.jpg'").classify(index, group_by="label") for n in (0, 1)]
    (totals,) = embedstore.evaluate(runs).comparison.runs.to_pylist()
    assert (totals["images"], totals["changed"], totals["replaced"]) == (1, 1, 0)
