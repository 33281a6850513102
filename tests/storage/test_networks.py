"""Which addresses a link may reach. The resolver is a stub, and no socket can reach anything but the test's server."""

import socket
from ipaddress import ip_address

import pytest

from embedstore.storage.http import Web

PUBLIC = "93.184.216.34"
PRIVATE = ["10.0.0.5", "127.0.0.1", "100.64.0.1", "0.0.0.0", "[::1]", "[fd00::5]", "[::ffff:10.0.0.5]"]
PRIVATE += ["[64:ff9b::a00:5]", "nas.example", "mixed.example"]
LINK_LOCAL = ["169.254.7.7", "[fe80::7]", "[::ffff:169.254.7.7]", "link.example"]


class Network:
    """Answers for DNS, and records each address that a socket asks for."""

    def __init__(self):
        self.dialled = []
        self.names = {
            "public.example": [PUBLIC],
            "cdn.example": [PUBLIC],
            "nas.example": ["192.168.1.5"],
            "mixed.example": [PUBLIC, "fd00::5"],
            "link.example": ["169.254.7.7"],
        }

    def getaddrinfo(self, host, port, *_):
        try:
            addresses = self.names.get(host) or [str(ip_address(host))]
        except ValueError:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name") from None
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port)) for address in addresses]


@pytest.fixture
def network(site, monkeypatch):
    """Every connection ends at `site`, which redirects `/go?to=HOST` to that host's `/a`."""
    network = Network()
    real_connect = socket.socket.connect

    def connect(sock, address):
        network.dialled.append(address[0])
        real_connect(sock, site.server_address)

    monkeypatch.setattr(socket, "getaddrinfo", network.getaddrinfo)
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr("urllib.request.getproxies_environment", dict)
    site.files = {"a": b"image"}
    site.meddle = lambda answer: answer.name == "go" and answer.reply(302, Location=f"http://{answer.query['to']}/a")
    return network


@pytest.fixture(params=["direct", "proxy"])
def web(request, network, site, monkeypatch):
    if request.param == "proxy":
        monkeypatch.setattr("urllib.request.getproxies_environment", lambda: {"http": site.url})
    return Web("http")


def test_a_public_link_cannot_redirect_into_a_private_network(web, site):
    for host in PRIVATE:
        with pytest.raises(OSError, match=r"a public link redirects to .*, which is in a private network"):
            web.read(f"http://public.example/go?to={host}")
    assert site.asked == {"go": len(PRIVATE)}


def test_link_local_addresses_are_always_refused(web, network, site):
    for host in LINK_LOCAL:
        for link in (f"http://{host}/a", f"https://{host}/a", f"http://nas.example/go?to={host}"):
            with pytest.raises(OSError, match="link-local"):
                web.read(link)
    assert site.asked == {"go": len(LINK_LOCAL)}
    assert set(network.dialled) <= {"192.168.1.5", "127.0.0.1"}


def test_listed_private_addresses_and_public_redirects_work(web):
    for link in ("nas.example/a", "10.0.0.5/a", "nas.example/go?to=10.0.0.5", "public.example/go?to=cdn.example"):
        assert web.read(f"http://{link}") == b"image"


def test_an_open_connection_to_a_private_host_serves_no_redirect(web, site):
    assert web.read("http://nas.example/a") == b"image"
    with pytest.raises(OSError, match="private network"):
        web.read("http://public.example/go?to=nas.example")
    assert site.asked == {"a": 1, "go": 1}


def test_the_address_that_was_checked_is_the_one_connected_to(network, monkeypatch):
    def answer_then_change(host, *arguments):
        answers = network.getaddrinfo(host, *arguments)
        if host == "cdn.example":
            network.names[host] = ["10.0.0.5"]
        return answers

    monkeypatch.setattr(socket, "getaddrinfo", answer_then_change)
    assert Web("http").read("http://public.example/go?to=cdn.example") == b"image"
    assert network.dialled == [PUBLIC, PUBLIC]


def test_a_name_that_only_the_proxy_resolves_is_judged_by_its_domain(network, site, monkeypatch):
    monkeypatch.setattr("urllib.request.getproxies_environment", lambda: {"http": site.url})
    assert Web("http").read("http://far.example/go?to=other.example") == b"image"
    for host in ("wiki", "wiki.internal"):
        with pytest.raises(OSError, match="private network"):
            Web("http").read(f"http://far.example/go?to={host}")
