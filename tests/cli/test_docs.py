import importlib
import re
import subprocess
import sys

import duckdb
import pytest
from examples import code_blocks, run_python_examples, run_tutorial
from support import ROOT, put

from embedstore import build_prototypes, classify, sql


def page_of(name):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("example", [run_tutorial, run_python_examples])
def test_the_examples_run(example, new_user, capsys):
    example(page_of, capsys)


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
