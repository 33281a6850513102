"""serve and review: start the web application, at the browse page or at the review page."""

import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Snapshot
from embedstore.storage.locations import Location, absolute
from embedstore.web.access import Access
from embedstore.web.app import application
from embedstore.web.server import listening
from embedstore.web.site import Site

TOKEN_BYTES = 24  # The random bytes in a token that is made up.


@dataclass(frozen=True)
class ReviewSummary:
    """What a review has left behind."""

    labelled: int
    """The number of images that were labelled. Exact copies count once."""
    index: str
    """Where the refined index is, if any image was labelled."""


def serve(
    store: Location,
    *,
    index: Location | Sequence[Location] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    read_only: bool = False,
    model: Location | None = None,
    device: str = "auto",
    ready: Callable[[str, str], None],
) -> None:
    """Serves the pages and the API until Ctrl-C. `ready` is given the page's address and the token.

    The token is that of EMBEDSTORE_TOKEN, or else made up. Port 0 is any free one. With several indexes, the page shows
    the question of each, and the API answers the first.
    """
    token = os.environ.get("EMBEDSTORE_TOKEN") or secrets.token_urlsafe(TOKEN_BYTES)
    access = Access(token)
    site = Site(Snapshot.open(store), index, read_only=read_only, model=model, device=device)
    app = application(site, "browse")
    with closing(site), listening(access.guard(app), host, port) as (address, run):
        site.warm_up()
        run(lambda: ready(f"{address}/{access.key}/", token))


def review(
    store: Location,
    *,
    index: Location,
    out: Location | None = None,
    port: int = 0,
    overwrite: bool = False,
    ready: Callable[[str], None],
) -> ReviewSummary:
    """Serves the review page on loopback until Ctrl-C. `ready` is given its address, which holds a secret.

    Labels go into `store`. The refined index goes to `out`, by default INDEX-reviewed. Port 0 is any free one.
    """
    if out and absolute(out) == absolute(index):
        raise EmbedstoreError(f"--out is {index} itself. Give the refined index a new name.")
    site = Site(Snapshot.open(store), index, out=out, overwrite=overwrite)
    access = Access(secrets.token_urlsafe(TOKEN_BYTES))
    app = application(site, "review")
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    with closing(site), listening(access.guard(app), "127.0.0.1", port) as (address, run):
        site.session()  # Started now, so that an `out` that is in the way stops the command.
        run(lambda: ready(f"{address}/{access.key}/"))
    return ReviewSummary(len(site.labels.saved), site.out)
