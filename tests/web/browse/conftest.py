"""A small catalogue in three parts, whose vectors are made up so that a tiny model finds some matches in it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from catalogue import CLASSES, SIZE, columns_of, name_of
from support import make_store, put, unit

from embedstore import Embedder, attach, build_prototypes
from embedstore.formats.index import read_index, write_index


@pytest.fixture(scope="session")
def catalogue(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("catalogue")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBEDSTORE_CACHE", str(root / "cache"))
        patch.setattr("embedstore.formats.store.writer.PART_ROWS", 32)
        options = {"model": tiny_model, "templates": "openai-7"}
        build_prototypes(classes=CLASSES, out=root / "index", **options)
        build_prototypes(classes=["red", "blue"], question="colour", out=root / "colours", **options)

        # A tiny model gives all texts nearly one vector. So "dog" is taken as far as it differs from other words,
        # and the other classes get directions of their own.
        index = read_index(root / "index")
        dog = unit(index.prototypes[0] - index.vocabulary.mean(0)) + Embedder(tiny_model).texts(["dog"])[0]
        random = np.random.default_rng(0)
        axes, _ = np.linalg.qr(np.c_[dog, random.normal(size=(len(dog), len(CLASSES) - 1))])
        directions = unit([dog, *axes.T[1:]])
        write_index(replace(index, prototypes=directions), root / "index")
        vectors = unit(directions[np.arange(SIZE) % 3] + 0.3 * unit(random.normal(size=(SIZE, len(dog)))))
        for n in range(SIZE):
            put(root / "photos" / name_of(n), n)
        sources = [str(root / "photos")] * SIZE
        make_store(root / "store", vectors, space=index.space, sources=sources)
        rows = "".join(json.dumps({"path": name_of(n)} | columns_of(n)) + "\n" for n in range(SIZE))
        attach(root / "store", put(root / "columns.jsonl", rows))
    return root


@pytest.fixture
def index(catalogue, store, monkeypatch):
    """Gives each test a store of its own. They share the cached prompts."""
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(catalogue / "cache"))
    shutil.copytree(catalogue / "store", store)
    return catalogue / "index"
