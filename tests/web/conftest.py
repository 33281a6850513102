"""The real application on a real socket, with Chromium in front of it."""

import json
import threading
from contextlib import ExitStack, closing

import pytest
from support import HOSTILE, put

from embedstore import attach, build_prototypes
from embedstore.formats.store.reader import Store
from embedstore.web.access import Access
from embedstore.web.app import application
from embedstore.web.server import listening
from embedstore.web.site import Site


@pytest.fixture
def index(encode, store, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.learning.suggestions.NEAR_COPY_COSINE", 2)  # a tiny model gives nearly one vector
    for n in range(70):
        put(tmp_path / f"photos/{HOSTILE}{n}.jpg", n)
    encode(tmp_path / "photos")
    rows = "".join(json.dumps({"path": f"{HOSTILE}{n}.jpg", "price": n}) + "\n" for n in range(70))
    attach(store, put(tmp_path / "prices.jsonl", rows))
    names = [HOSTILE, "barn owl", "4x4", "ñandú", "crane", "crane", *(f"a bird with a long name {n}" for n in range(6))]
    table = "".join(json.dumps({"id": f"c{n}", "name": name}) + "\n" for n, name in enumerate(names))
    build_prototypes(
        store=store, classes=put(tmp_path / "classes.jsonl", table), templates="bare", out=tmp_path / "index"
    )
    return tmp_path / "index"


@pytest.fixture
def start(store, index):
    """Gives the page's address. The token is `secret`."""
    with ExitStack() as stack:

        def start(home="browse", **options):
            site = stack.enter_context(closing(Site(Store.open(store), **{"index": index} | options)))
            app, ready = (access := Access("secret")).guard(application(site, home)), threading.Event()
            address, run = stack.enter_context(listening(app, "127.0.0.1", 0))
            threading.Thread(target=run, args=[ready.set], daemon=True).start()
            ready.wait()
            return f"{address}/{access.key}/"

        yield start
