import os
import shutil
import signal

import pytest
from support import QUIET_CHROMIUM, put
from web_server import Site

os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",  # until a test starts a server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray binds to loopback, and looks for no other address
}

# A shell starts a background job with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def any_speed(monkeypatch):
    """No test may depend on how long a tiny model takes."""
    monkeypatch.setattr("embedstore.models.guard.NOISE", 60)


@pytest.fixture(scope="session")
def build_model(tmp_path_factory):
    import tiny_models

    built = {}

    def build(family, **options):
        if (key := f"{family}{options}") not in built:
            built[key] = getattr(tiny_models, family)(tmp_path_factory.mktemp(family), **options)
        return built[key]

    return build


@pytest.fixture(scope="session")
def tiny_model(build_model):
    return build_model("siglip")


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["birds/hen.jpg", "birds/owl.jpg", "foxes/fox.jpg"]):
        put(tmp_path / "photos" / name, seed)
    return tmp_path / "photos"


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def encode(store, tiny_model):
    """`encode_images` into `store` with the tiny model. Returns the counts that are not zero."""
    from support import counts

    from embedstore import encode_images

    return lambda *sources, **options: counts(encode_images(sources, **{"out": store, "model": tiny_model} | options))


@pytest.fixture
def site():
    with Site() as site:
        yield site
        site.shutdown()


@pytest.fixture
def small_parts(monkeypatch, tmp_path):
    """Parts of four rows. The test fails unless one of its stores really has several."""
    monkeypatch.setattr("embedstore.formats.store.writer.PART_ROWS", 4)
    yield
    assert list(tmp_path.rglob("embeddings/part-000001.parquet"))


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    """Has each Python process that starts from now on, decoders too, run some code first."""

    def install(code):
        folder = put(tmp_path / "site" / "sitecustomize.py", code).parent
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    return install


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright  # here, so that the CUDA tests can run without it

    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=20_000)  # so that a busy machine fails no test
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens an address with no cookies. The test fails if a script throws, or a page asks another host for anything."""
    requests, errors = [], []

    def visit(address, width=1280, height=900):
        page = browser.new_page(viewport={"width": width, "height": height})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    own = ("http://127.0.0.1:", "file:", "data:")
    assert not errors and all(url.removeprefix("blob:").startswith(own) for url in requests)


@pytest.fixture
def new_user(tiny_model, tmp_path, monkeypatch):
    """In an empty folder, with a tiny default model, which gives all images nearly one vector."""
    monkeypatch.chdir(tmp_path)
    for module in ("jobs.encode", "models.checkpoint"):
        monkeypatch.setattr(f"embedstore.{module}.DEFAULT_MODEL", str(tiny_model))
    monkeypatch.setattr("embedstore.learning.suggestions.NEAR_COPY_COSINE", 2)
