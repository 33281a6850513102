"""Who may do and see what: the owner's cookie, the Share link and the token."""

import io
import json
from urllib.parse import urlencode, urljoin

import pytest
import urllib3
from PIL import ExifTags, Image
from playwright.sync_api import expect
from support import column, given_labels, image_bytes, put

from embedstore import attach
from embedstore.web.access import Access
from embedstore.web.visitor import is_position


def call(address, route="", method="GET", **options):
    return urllib3.request(method, address + route, retries=False, redirect=False, **options)


def root_of(address):
    return urljoin(address, "/")


def share_link(address):
    return urljoin(address, call(address, "share").json()["url"])


def test_the_secret_is_exchanged_for_a_cookie_that_no_other_site_can_use(start, store):
    address = start()
    root = root_of(address)
    for page, landing in [("", ""), ("/", ""), ("/review", "review")]:
        first = address.rstrip("/") + page + "?q=a%20b"
        answer = call(first, headers={"X-Forwarded-Proto": "https"})
        # As a proxy with TLS and a prefix of its own shows the address.
        outside = first.replace(root, "https://proxy.example/photos/")
        assert urljoin(outside, answer.headers["Location"]) == f"https://proxy.example/photos/{landing}?q=a%20b"
        assert {"Secure", "HttpOnly", "SameSite=Lax"} <= set(answer.headers["Set-Cookie"].split("; "))
    proxied = {"X-Forwarded-Proto": "https", "Authorization": "Bearer secret"}
    assert call(root, "api//search", headers=proxied).headers["Location"].startswith("https:")

    cookie, *attributes = call(address).headers["Set-Cookie"].split("; ")
    assert "Secure" not in attributes and Access("secret").key not in cookie
    change = [{"uri": column(store, "uri")[0], "label": "c1", "replaces": None}]

    def post(headers):
        return call(root, "labels", "POST", json=change, headers={"Cookie": cookie} | headers).status

    assert post({"Cookie": cookie + "0"}) == 401
    assert post({"Sec-Fetch-Site": "same-site"}) == post({"Origin": "http://127.0.0.1:1"}) == 403
    assert post({"Origin": "null"}) == 403 and not given_labels(store)
    assert post({"Origin": root.rstrip("/")}) == 200

    headers = [
        "Bearer secret",
        "bearer secret",
        "BEARER  secret",
        "Bearer SECRET",
        "Basic secret",
        "secret",
        "Bearer é",
    ]
    statuses = [call(root, "about", headers={"Authorization": header}).status for header in headers]
    assert statuses == [200] * 3 + [401] * 4


def test_a_browser_keeps_no_secret_in_its_address_and_an_owner_can_try_the_share_link(start, visit):
    address = start()
    page = visit(f"{address}browse?q=owl")
    assert page.url == f"{root_of(address)}browse?q=owl"
    read_only = "async () => (await (await fetch('about')).json()).read_only"
    link = page.evaluate("async () => new URL((await (await fetch('share')).json()).url, location).href")
    assert link == share_link(address) == share_link(link.removesuffix("browse"))
    assert Access("secret").key not in link
    page.goto(link)
    assert page.evaluate(read_only)
    page.goto(root_of(address))
    assert not page.evaluate(read_only)
    expect(visit(page.url).locator("body")).to_contain_text("ask for a new link")


@pytest.fixture
def located(index, store, encode, photos, tmp_path):
    """The uri of a photo with a position in its EXIF, and with another in the user's columns."""
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48, 7, 30), 3: "E", 4: (11, 37, 30)}  # 48.125, 11.625
    Image.open(io.BytesIO(image_bytes(99))).save(photos / "home.jpg", exif=exif, comment="48.125")
    encode(photos)
    attach(store, put(tmp_path / "sites.csv", "path,latitude,GPSLongitude,price\nhome.jpg,48.125,11.625,777\n"))
    return str(photos / "home.jpg")


def everything_shown(address, uri):
    """Returns the text of each answer that can hold a row or a column's name."""
    form = {"filters": json.dumps([{"column": "price", "op": "=", "value": 777}])}
    listed = call(address, "results", "POST", fields=form)
    answers = [
        call(address, "api/search", fields=form | {"q": "a house"}),
        call(address, "api/search", "POST", fields=form | {"like": uri}),
        call(address, "facets"),
        listed,
        call(address, "search", "POST", fields=form | {"q": "a house"}),
        call(address, f"results/{listed.json()['id']}/csv", "POST", json={"ranges": [[0, 1]]}),
    ]
    assert {answer.status for answer in answers} == {200}
    return [answer.data.decode().lower() for answer in answers]


def test_a_share_link_shows_no_position_and_changes_nothing(start, store, located):
    owner = start()
    viewer = share_link(owner).removesuffix("browse")
    assert all("longitude" in text for text in everything_shown(owner, located))
    for text in everything_shown(viewer, located):
        assert "price" in text
        assert not any(secret in text for secret in ("latitude", "longitude", "48.125", "11.625"))

    for name in ("latitude", "longitude", "latitude_user", "GPSLongitude"):
        query = {"q": "a", "filters": json.dumps([{"column": name, "op": ">", "value": 10}])}
        assert len(call(owner, "api/search", fields=query).json()) == 1
        assert call(viewer, "api/search", fields=query).status == 400
    for side in (240, 900):
        jpeg = call(viewer, f"pictures/{side}", fields={"uri": located}).data
        assert not Image.open(io.BytesIO(jpeg)).getexif() and b"48.125" not in jpeg

    change = [{"uri": located, "label": "c1", "replaces": None}]
    listed = call(viewer, "results", "POST").json()["id"]
    for name, status in {"price": 200, "latitude": 400}.items():
        facets = [{"column": name, "find": "", "limit": 5}]
        assert call(viewer, f"results/{listed}/counts", "POST", json={"facets": facets}).status == status
    assert call(viewer, f"results/{call(owner, 'results', 'POST').json()['id']}/cards", "POST").status == 410
    for route in ("labels", "suggested", "suspects", "status", "undo", f"results/{listed}/label"):
        assert call(viewer, route, "POST", json=change).status == 403
    assert not given_labels(store) and not (store / "suggested").exists()


def test_columns_that_hold_a_position_are_known_by_their_names():
    positions = ["lat", "LON", "site_long", "decimalLatitude", "GPS Position", "geo.lng", "lat2", "coordinates", "WKT"]
    others = ["plate", "salon", "long_description", "latest", "geology", "translation", "price", "coordinator"]
    assert [name for name in positions + others if is_position(name)] == positions


def test_a_filter_on_a_position_is_left_out_of_a_share_link(start, located, visit):
    filters = [{"column": "latitude", "op": ">=", "value": "48.1"}, {"column": "price", "op": ">=", "value": "69"}]
    page = visit(f"{start()}?{urlencode({'filters': json.dumps(filters)})}")
    expect(page.locator("#message")).to_have_text("1 image")
    page.click("#share")
    expect(page.locator("#share-note")).to_contain_text("filters on a position are not part")
    link = page.get_by_label("Link").input_value()
    assert "latitude" not in link
    expect(visit(link).locator("#message")).to_have_text("2 images")
