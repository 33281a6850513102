"""Keeps requests away from link-local addresses, and keeps a public link's redirects out of private networks.

A connection checks the addresses that a name resolves to, and then connects to one of those very addresses. So a name
cannot pass the check with one answer of its DNS server and be reached through another.
"""

import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, NameResolutionError
from urllib3.util.connection import allowed_gai_family

# IPv6 addresses whose last 32 bits are an IPv4 address: mapped, and translated by NAT64.
IPV4_IN_IPV6 = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))

# The top-level domains that only a private network can resolve.
PRIVATE_DOMAINS = ("localhost", "localdomain", "local", "internal", "intranet", "lan", "home", "corp", "arpa")


class RefusedAddress(Exception):
    """Stops a request before it is sent. It is no `OSError`, because urllib3 would retry that."""


class RedirectGuard:
    """Decides which addresses one link and its redirects may reach."""

    def __init__(self) -> None:
        self._allows_private = True  # until a public server redirects
        self._is_at_private_server = False

    def check(self, host: str, addresses: Sequence[str]) -> None:
        """Raises `RefusedAddress` unless the next request may go to each of a host's addresses."""
        if any(_parsed(address).is_link_local for address in addresses):
            raise RefusedAddress(f"{host} is a link-local address, which is never fetched")
        if self._allows_private:
            return
        is_private = any(map(_is_private, addresses)) if addresses else _is_private_name(host)
        if is_private:
            raise RefusedAddress(f"a public link redirects to {host}, which is in a private network")

    def note_server(self, host: str, addresses: Sequence[str]) -> None:
        """Records where a request has gone. A server that may be at a public address counts as public."""
        self._is_at_private_server = all(map(_is_private, addresses)) if addresses else _is_private_name(host)

    def note_redirect(self) -> None:
        """Records that the last server has answered with a redirect."""
        if not self._is_at_private_server:
            self._allows_private = False


# urllib3 passes nothing from a request to its connection, so the guard reaches it this way.
_current_guard: ContextVar[RedirectGuard] = ContextVar("redirect_guard")


@contextmanager
def guarded() -> Iterator[RedirectGuard]:
    """Yields a new guard, which the connections of `GUARDED_POOLS` obey inside the block."""
    guard = RedirectGuard()
    reset_token = _current_guard.set(guard)
    try:
        yield guard
    finally:
        _current_guard.reset(reset_token)


def addresses_behind_proxy(host: str) -> list[str]:
    """Returns the addresses that a proxy is expected to find for a host, or none if only the proxy can resolve it."""
    host = host.strip("[]")
    literal = host.rstrip(".").partition("%")[0]  # without the zone of an IPv6 address
    with suppress(ValueError):
        return [str(ip_address(literal))]
    try:
        return _resolve(host, None, socket.AF_UNSPEC)
    except socket.gaierror:
        return []


class GuardedConnection(HTTPConnection):
    """Connects, and sends requests, only to addresses that the current guard allows."""

    _server_address = ""

    def request(self, *arguments: Any, **options: Any) -> None:
        guard = _current_guard.get()
        if not self.is_closed:  # it may have been opened for another link
            guard.check(self.host, [self._server_address])
        super().request(*arguments, **options)
        guard.note_server(self.host, [self._server_address])

    def _new_conn(self) -> socket.socket:
        try:
            addresses = _resolve(self._dns_host.strip("[]"), self.port, allowed_gai_family())
        except socket.gaierror as error:
            raise NameResolutionError(self.host, self, error) from error
        _current_guard.get().check(self.host, addresses)
        for address in addresses[:-1]:
            with suppress(ConnectTimeoutError):  # which includes a refused connection
                return self._connect_to(address)
        return self._connect_to(addresses[-1])

    def _connect_to(self, address: str) -> socket.socket:
        """Opens a socket to one address. The host keeps its name, for the Host header and the certificate."""
        name = self._dns_host
        self._dns_host = address
        self._server_address = address
        try:
            return super()._new_conn()
        finally:
            self._dns_host = name


class GuardedTlsConnection(GuardedConnection, HTTPSConnection):
    """Guards a connection for https://."""


class GuardedPool(HTTPConnectionPool):
    ConnectionCls = GuardedConnection


class GuardedTlsPool(HTTPSConnectionPool):
    ConnectionCls = GuardedTlsConnection


GUARDED_POOLS = {"http": GuardedPool, "https": GuardedTlsPool}


def _resolve(host: str, port: int | None, family: socket.AddressFamily) -> list[str]:
    """Returns a host's addresses, in the order in which to try them."""
    answers = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)
    return [str(socket_address[0]) for *_, socket_address in answers]


def _parsed(text: str) -> IPv4Address | IPv6Address:
    """Parses an address. An IPv6 address that stands for an IPv4 address gives that one."""
    address = ip_address(text)
    if isinstance(address, IPv4Address):
        return address
    if any(address in network for network in IPV4_IN_IPV6):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address


def _is_private(text: str) -> bool:
    """Returns whether an address is anything but that of one host on the internet. Loopback is private too."""
    address = _parsed(text)
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    return not address.is_global or address.is_multicast or address.is_reserved or is_site_local


def _is_private_name(host: str) -> bool:
    """Returns whether a name can only be that of a host in a private network, such as `nas` or `wiki.internal`."""
    _, dot, domain = host.lower().rstrip(".").rpartition(".")
    return not dot or domain in PRIVATE_DOMAINS
