"""The real application on a real socket, with Chromium in front of it."""

import json
import shutil
import threading
from contextlib import ExitStack, closing

import pytest
from support import HOSTILE, put

from embedstore import attach, build_prototypes, encode_images
from embedstore.formats.store.reader import Snapshot
from embedstore.web.access import Access
from embedstore.web.app import application
from embedstore.web.server import listening
from embedstore.web.site import Site


@pytest.fixture(scope="session")
def encoded(tiny_model, tmp_path_factory):
    """A folder with 70 photos, their store and an index, made once."""
    root = tmp_path_factory.mktemp("encoded")
    for n in range(70):
        put(root / f"photos/{HOSTILE}{n}.jpg", n)
    shutil.copytree(root / "photos", root / "originals")
    prices = "".join(json.dumps({"path": f"{HOSTILE}{n}.jpg", "price": n}) + "\n" for n in range(70))
    names = [HOSTILE, "barn owl", "4x4", "ñandú", "crane", "crane", *(f"a bird with a long name {n}" for n in range(6))]
    table = "".join(json.dumps({"id": f"c{n}", "name": name}) + "\n" for n, name in enumerate(names))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBEDSTORE_CACHE", str(root / "cache"))
        patch.setattr("embedstore.models.guard.NOISE", 60)
        encode_images([root / "photos"], out=root / "store", model=tiny_model)
        attach(root / "store", put(root / "prices.jsonl", prices))
        classes = put(root / "classes.jsonl", table)
        build_prototypes(store=root / "store", classes=classes, templates="bare", out=root / "index")
    return root


@pytest.fixture
def photos(encoded):
    """The folder of the stored photos, without whatever an earlier test did to it."""
    shutil.rmtree(encoded / "photos")
    return shutil.copytree(encoded / "originals", encoded / "photos")


@pytest.fixture
def index(encoded, photos, store, tmp_path, monkeypatch):
    """Gives each test its own copy of the store and the index. They share the cached prompts."""
    monkeypatch.setattr("embedstore.learning.suggestions.NEAR_COPY_COSINE", 2)  # a tiny model gives nearly one vector
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(encoded / "cache"))
    shutil.copytree(encoded / "store", store)
    return shutil.copytree(encoded / "index", tmp_path / "index")


@pytest.fixture
def start(store, index):
    """Gives the page's address. The token is `secret`."""
    with ExitStack() as stack:

        def start(home="browse", **options):
            site = stack.enter_context(closing(Site(Snapshot.open(store), **{"index": index} | options)))
            app, ready = (access := Access("secret")).guard(application(site, home)), threading.Event()
            address, run = stack.enter_context(listening(app, "127.0.0.1", 0))
            threading.Thread(target=run, args=[ready.set], daemon=True).start()
            ready.wait()
            return f"{address}/{access.key}/"

        yield start
