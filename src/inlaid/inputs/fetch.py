"""Downloads media. For a server, only from public addresses or named hosts, whatever a name or a redirect says."""

import contextlib
import http.client
import ipaddress
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

MAX_SECONDS = 60
MAX_REDIRECTS = 5
NAT64 = ipaddress.ip_network("64:ff9b::/96")

resolve = socket.getaddrinfo


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):  # it may only wrap an IPv4 address
        if inner := address.ipv4_mapped or address.sixtofour or (address in NAT64 and address.packed[-4:]):
            return is_public(str(ipaddress.ip_address(inner)))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def fetch(url: str, allowed_hosts: Collection[str] | None) -> Iterator[bytes]:
    """With `allowed_hosts` empty, any public address; with some, only those hosts; with None, anything."""
    links: list[socket.socket] = []
    timed_out = threading.Event()

    def connect(place: tuple[str, int], *_: Any) -> socket.socket:
        link = _connect(*place, allowed_hosts)
        links.append(link.dup())  # TLS takes the first one over
        return link

    def give_up() -> None:
        """A socket's own timeout starts again with every byte."""
        timed_out.set()
        for link in links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    opener = urllib.request.OpenerDirector()
    opener.addheaders = [("User-Agent", "inlaid")]
    # A proxy would hide the address that is connected to.
    proxies = [urllib.request.ProxyHandler()] if allowed_hosts is None else []
    errors = (
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.UnknownHandler(),
    )
    for handler in (*proxies, _Handler(connect), _Redirects(), *errors):
        opener.add_handler(handler)
    timer = threading.Timer(MAX_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    try:
        with opener.open(urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;="), timeout=MAX_SECONDS) as response:
            yield from iter(partial(response.read1, 2**20), b"")
            if response.length:
                raise ConnectionError("the download ended early")
    finally:
        timer.cancel()
        for link in links:
            link.close()
        if timed_out.is_set():
            raise TimeoutError(f"it took more than {MAX_SECONDS} seconds")


def _connect(host: str, port: int, allowed_hosts: Collection[str] | None) -> socket.socket:
    """The name is resolved once, so the address that was checked is the one connected to."""
    if allowed_hosts and host.lower().rstrip(".") not in allowed_hosts:
        raise PermissionError("its host is not among the server's --allowed-media-domains")
    places = [(family, address) for family, _, _, _, address in resolve(host, port, type=socket.SOCK_STREAM)]
    if allowed_hosts is not None and not allowed_hosts and not all(is_public(str(place[0])) for _, place in places):
        raise PermissionError("its host is not a public address, and not among the server's --allowed-media-domains")
    failure = OSError("its host has no address")
    for family, address in places[:4]:
        link = socket.socket(family)
        try:
            link.settimeout(MAX_SECONDS / 4)
            link.connect(address)
            link.settimeout(2 * MAX_SECONDS)
            return link
        except OSError as error:
            link.close()
            failure = error
    raise failure


class _Handler(urllib.request.AbstractHTTPHandler):
    def __init__(self, connect: Callable[..., socket.socket]) -> None:
        super().__init__()
        self._connect = connect

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connection(host: str, **options: Any) -> http.client.HTTPConnection:
            made = (http.client.HTTPSConnection if request.type == "https" else http.client.HTTPConnection)(
                host, **options
            )
            made._create_connection = self._connect  # type: ignore[attr-defined]
            return made

        return self.do_open(connection, request)

    https_open = http_open
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_


class _Redirects(urllib.request.HTTPRedirectHandler):
    max_redirections = MAX_REDIRECTS

    def redirect_request(self, request: Any, response: Any, *rest: Any) -> urllib.request.Request | None:
        response.close()  # or its body, of any size, would be read
        return super().redirect_request(request, response, *rest)
