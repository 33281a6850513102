"""The manual's recipes for a nightly job and for moving, run as they are printed."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from examples import code_blocks
from support import ROOT, column, put, vectors

import embedstore
from embedstore.cli import run
from embedstore.formats.store.writer import lock_store


def recipes(page, language):
    return code_blocks((ROOT / "docs" / page).read_text(), language)


def test_the_nightly_script_answers_once_for_each_new_or_replaced_photo(photos, encode, store, tmp_path):
    encode(photos)
    embedstore.build_prototypes(store=store, classes=["bird", "fox"], templates="bare", out=tmp_path / "index")
    script = put(tmp_path / "nightly.sh", recipes("nightly.md", "sh")[0])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "TZ": "Pacific/Auckland"}

    def night(status=0):
        """Runs the script, and takes away its answers."""
        result = subprocess.run(["sh", script], cwd="/", env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        paths = []
        for file in tmp_path.glob("runs/*.parquet"):
            paths += pq.read_table(file)["path"].to_pylist()
            file.unlink()
        return sorted(paths)

    assert night() == ["birds/hen.jpg", "birds/owl.jpg", "foxes/fox.jpg"]
    put(photos / "birds/hen.jpg", 10)
    put(photos / "new.jpg", 11)
    encode(photos)  # as on a night that ended before its answers
    with lock_store(str(store)):
        assert night(status=75) == []
    assert night() == ["birds/hen.jpg", "new.jpg"]
    assert night() == []
    assert json.loads((tmp_path / "runs/classified.json").read_text())["images"] == 0
    assert json.loads((tmp_path / "runs/encoded.json").read_text())["unchanged"] == 4


def test_a_refined_classifier_moves_to_another_model(encode, store, build_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [put(Path(f"photos/{seed}.jpg"), seed).name for seed in range(12)]
    encode("photos")
    embedstore.build_prototypes(store=store, classes=["cat", "dog"], question="pet", templates="bare", out="index")
    labels = {"path": paths[:8], "label": ["cat", "dog"] * 4}
    embedstore.refine(store, index="index", labels=pa.table(labels), out="refined")
    embedstore.classify(store, index="refined", out="old.parquet")

    recipe = recipes("moving.md", "sh")[1].replace("google/siglip2-large-patch16-256", str(build_model("clip")))
    for line in recipe.splitlines():
        assert run(shlex.split(line)[1:]) == 0, line
    answers = pq.read_table("new.parquet").to_pylist()
    taught = {row["path"]: row["user_label"] for row in answers if row["used_for_fit"]}
    assert taught == dict(zip(*labels.values(), strict=True))
    assert embedstore.info("new-refined").dimension == 24


@pytest.mark.parametrize(("number", "library"), [(0, "lancedb"), (1, "pgvector")])
def test_another_database_finds_the_same_images(number, library, encode, store, tmp_path, monkeypatch):
    pytest.importorskip(library)
    if library == "pgvector":
        if "EMBEDSTORE_TEST_POSTGRES" not in os.environ:
            pytest.skip("needs EMBEDSTORE_TEST_POSTGRES, the name of an empty database on the server at PGHOST")
        monkeypatch.setenv("PGDATABASE", os.environ["EMBEDSTORE_TEST_POSTGRES"])
    monkeypatch.chdir(tmp_path)
    for seed in range(12):
        put(Path(f"photos/it's {seed}.jpg"), seed)
    encode("photos")

    exec(recipes("moving.md", "python")[number], names := {})
    best_first = np.argsort(-vectors(store) @ names["query"])
    assert names["nearest"] == [column(store, "path")[row] for row in best_first[:5]]
