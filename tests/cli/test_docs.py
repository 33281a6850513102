import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from support import ROOT, picture, put

from embedstore import build_prototypes, classify, sql
from embedstore.cli import run


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def new_user(tiny_model, tmp_path, monkeypatch):
    """In an empty folder, with a tiny default model, which gives all images nearly one vector."""
    monkeypatch.chdir(tmp_path)
    for module in ("jobs.encode", "models.checkpoint"):
        monkeypatch.setattr(f"embedstore.{module}.DEFAULT_MODEL", str(tiny_model))
    monkeypatch.setattr("embedstore.methods.suggestions.NEAR_COPY", 2)


def test_the_tutorial_runs_from_a_folder_to_delivered_answers(new_user, capsys):
    for k, name in enumerate(["cardboard", "glass", "metal", "paper", "plastic", "trash"]):
        for n in range(1, 11):
            put(Path(f"waste/{name}/{name}{n}.jpg"), 10 * k + n)
    for line in "".join(examples("docs/tutorial.md", "sh")).replace("\\\n", "").splitlines():
        command, _, file = line.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        if program == "embedstore" and arguments[0] != "review":  # which has its own tests, in a browser
            assert run(arguments) == 0, line
            Path(file or "output").write_text(capsys.readouterr().out)
    assert Path("answers.csv").read_text().count(",user,") == 24
    assert len(list(Path("sorted").glob("*/*.jpg"))) == 60


def test_the_python_examples_run(new_user, capsys):
    for n, name in enumerate(["cat", "dog"]):
        picture(n).save(put(Path(f"photos/{name}/1.jpg"), b""))
    exec("".join(examples("docs/python.md", "python")), names := {})
    assert names["cosines"].shape == (1, 2)
    assert "not an image" in capsys.readouterr().out


def test_each_sql_recipe_gives_the_same_in_plain_duckdb(photos, encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(photos / "empty.jpg", b"")
    put(photos / "elks/elk.jpg", 10)
    encode(photos, labels="folders")
    build_prototypes(store=store, class_names=["birds", "foxes", "owls"], templates="bare", out="index")
    classify(store, index="index", out="predictions.parquet")
    views, *queries = examples("docs/sql.md", "sql")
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
