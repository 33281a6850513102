import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from examples import code_blocks, run_python_examples, run_tutorial
from films import put_film
from support import ROOT, image_bytes, put

from embedstore import build_prototypes, classify, sql
from embedstore.cli import run


def page_of(name):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("example", [run_tutorial, run_python_examples])
def test_the_examples_run(example, new_user, capsys):
    example(page_of, capsys)


def test_the_camera_trap_ends_in_a_table_of_species(new_user, capsys):
    put(Path("traps/ridge/1.png"), image_bytes(1, (200, 100), "PNG"))
    put(Path("traps/ridge/empty.png"), image_bytes(2, (200, 100), "PNG"))
    put_film(Path("traps/valley/2.mp4"), (3, 3), (4, 3))
    kinds = [("1", 0.9), ("1", 0.1), ("2", 0.9)]
    boxes = [{"category": kind, "conf": conf, "bbox": [n / 4, 0, 0.2, 0.5]} for n, (kind, conf) in enumerate(kinds)]
    images = [{"file": "ridge/1.png", "detections": boxes}]
    put(Path("detections.json"), json.dumps({"images": images, "detection_categories": {"1": "animal", "2": "person"}}))
    put(Path("species.txt"), "fox\nowl\n")
    for line in re.split(r"\n(?=embedstore)", "".join(code_blocks(page_of("docs/camera-traps.md"), "sh"))):
        _, *arguments = shlex.split(line.replace("\\\n", ""))
        assert arguments[0] == "review" or run(arguments) == 0, line
    assert "species" in capsys.readouterr().out
    assert sorted(file.name for file in Path("sorted").glob("*/*")) == ["1_0_0_40_50.png", "2.mp4"]
    assert len(Path("files.csv").read_text().splitlines()) == 3


def test_each_sql_recipe_gives_the_same_in_plain_duckdb(photos, encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(photos / "empty.jpg", b"")
    put(photos / "elks/elk.jpg", 10)
    encode(photos, labels="folders")
    build_prototypes(store=store, classes=["birds", "foxes", "owls"], templates="bare", out="index")
    classify(store, index="index", out="predictions.parquet")
    views, *queries = code_blocks(page_of("docs/sql.md"), "sql")
    with duckdb.connect() as shell:
        shell.execute(views)
        for query in queries:
            ours = sql(query, store="store", predictions="predictions.parquet").to_pylist()
            assert ours == shell.sql(query).to_arrow_table().to_pylist() != []


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '[- ]')}$", target.read_text(), re.I | re.M)


def test_every_pipeline_can_be_imported():
    for file in ROOT.glob("pipelines/**/*.py"):
        assert importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))


def test_the_benchmarks_stand_in_for_a_worker_still_fits(tmp_path):
    command = [sys.executable, "-m", "pipelines.bench.trivial", tmp_path, tmp_path / "store", "8", "100"]
    assert "encoded=100," in subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
