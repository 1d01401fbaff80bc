"""This module downloads media with aiohttp, on one event loop that all requests share.

A server downloads only from public addresses or named hosts, whatever a host name resolves to or a redirect says.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from inlaid.host.waiting import wait_unless_cancelled

MAX_SECONDS = 60
MAX_REDIRECTS = 5
MAX_ADDRESSES = 4
MAX_HEADER_BYTES = 2**16
NUM_LOOKUP_THREADS = 4096  # They start as needed. There are many, so that slow name servers hold up nobody else.
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": "inlaid", "Accept-Encoding": "identity"}
NAT64 = ipaddress.ip_network("64:ff9b::/96")

resolve = socket.getaddrinfo


def is_public(text: str) -> bool:
    """Return whether an IP address is on the public internet. An IPv6 address may only wrap an IPv4 one."""
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        wrapped = address.ipv4_mapped or address.sixtofour
        if not wrapped and address in NAT64:
            wrapped = ipaddress.IPv4Address(address.packed[-4:])
        if wrapped:
            return is_public(str(wrapped))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def fetch(url: str, allowed_hosts: Collection[str] | None, write: Callable[[bytes], None]) -> None:
    """Download a URL, and pass its body to `write` as it arrives. This blocks, and `write` runs on another thread.

    If `allowed_hosts` names hosts, only those are allowed. If it is empty, any public address is allowed.
    If it is None, anything is allowed.
    """
    import aiohttp  # noqa: F401  # The first import is slow, and would stall the loop.

    failures: list[Exception] = []
    download = asyncio.run_coroutine_threadsafe(_download(url, allowed_hosts, write, failures), _event_loop())
    try:
        wait_unless_cancelled(download)
    finally:
        download.cancel()
    if failures:
        # An error that the future or a local still held would tie this thread's frames into a reference cycle.
        raise failures.pop()


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # The key is the process id, since a fork doesn't copy threads.
_loops_lock = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    with _loops_lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            loop.set_default_executor(ThreadPoolExecutor(NUM_LOOKUP_THREADS, thread_name_prefix="inlaid-lookup"))
            threading.Thread(target=loop.run_forever, name="inlaid-fetch", daemon=True).start()
            _loops[os.getpid()] = loop
        return _loops[os.getpid()]


async def _download(
    url: str, allowed_hosts: Collection[str] | None, write: Callable[[bytes], None], failures: list[Exception]
) -> None:
    """Follow a URL's redirects and read its body, or add the reason for failing to `failures`."""
    import aiohttp

    try:
        async with asyncio.timeout(MAX_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                redirect = await _get(url, allowed_hosts, write)
                if redirect is None:
                    return
                url = urllib.parse.urljoin(url, redirect)
        failures.append(OSError(f"it redirects more than {MAX_REDIRECTS} times, which may be an infinite loop"))
    except aiohttp.ClientPayloadError:
        failures.append(ConnectionError("the download ended early"))
    except aiohttp.ClientConnectorError as error:
        failures.append(ConnectionError(_connection_failure(error.os_error)))
    except aiohttp.ClientResponseError:
        failures.append(ConnectionError("its host's reply isn't valid HTTP"))
    except aiohttp.ClientError as error:
        failures.append(ConnectionError(str(error) or type(error).__name__))
    except TimeoutError:
        failures.append(TimeoutError(f"it took more than {MAX_SECONDS} seconds"))
    except Exception as error:
        failures.append(error.with_traceback(None))


def _connection_failure(error: OSError) -> str:
    """Return why a connection failed, without the address that asyncio puts in its message."""
    return os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)


async def _get(location: str, allowed_hosts: Collection[str] | None, write: Callable[[bytes], None]) -> str | None:
    """Make one request. Return where it redirects to, without reading that reply's body, or None once it is read."""
    import aiohttp
    from yarl import URL

    parts = urllib.parse.urlsplit(location)
    if parts.scheme not in ("http", "https"):
        raise PermissionError(f"a redirect to the unknown url type {parts.scheme[:20]!r} is not allowed")
    # What is already escaped stays exactly as it is, or a signed URL would break.
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    target = urllib.parse.quote(target, safe="%/:?[]@!$&'()*+,;=", errors="surrogateescape")
    url = URL(str(URL(f"{parts.scheme}://{parts.netloc}")).rstrip("/") + target, encoded=True)
    if not url.raw_host:
        raise ValueError("it has no host")

    resolver: Any = _CheckingResolver(allowed_hosts)
    proxy = None
    if allowed_hosts is not None:  # No proxy is used, since it would hide the address that is connected to.
        await resolver.resolve(url.raw_host, url.port)  # aiohttp itself doesn't ask a resolver about an IP literal.
    elif not urllib.request.proxy_bypass(url.raw_host):
        proxy = urllib.request.getproxies().get(url.scheme)
        if proxy and "://" not in proxy:
            proxy = f"http://{proxy}"
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=resolver, use_dns_cache=False),
        headers=HEADERS,
        auto_decompress=False,
        timeout=aiohttp.ClientTimeout(),
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    async with session, session.get(url, allow_redirects=False, proxy=proxy) as response:
        if response.status in REDIRECT_STATUSES and "Location" in response.headers:
            return response.headers["Location"]
        if not 200 <= response.status < 300:
            raise OSError(f"HTTP Error {response.status}: {(response.reason or '')[:100]}")
        async for buffer in response.content.iter_any():
            write(buffer)
    return None


class _CheckingResolver:
    """This aiohttp resolver refuses a host that isn't allowed.

    It resolves a name once, so the addresses that were checked are the ones connected to.
    """

    def __init__(self, allowed_hosts: Collection[str] | None) -> None:
        self._allowed_hosts = allowed_hosts
        self._addresses: dict[str, list[dict[str, Any]]] = {}

    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_UNSPEC) -> list[dict[str, Any]]:
        name = host.lower().rstrip(".")
        if name not in self._addresses:
            if self._allowed_hosts and name not in [_as_ascii(allowed) for allowed in self._allowed_hosts]:
                raise PermissionError("its host is not among the server's --allowed-media-domains")
            look_up = partial(resolve, host, port, type=socket.SOCK_STREAM)
            found = await asyncio.get_running_loop().run_in_executor(None, look_up)
            if not found:
                raise OSError("its host has no address")
            self._check_public([str(address[0]) for *_, address in found])
            self._addresses[name] = [
                {
                    "hostname": host,
                    "host": address[0],
                    "port": address[1],
                    "family": address_family,
                    "proto": 0,
                    "flags": socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
                }
                for address_family, *_, address in found[:MAX_ADDRESSES]
            ]
        return self._addresses[name]

    async def close(self) -> None:
        """The resolver holds nothing that needs closing."""

    def _check_public(self, addresses: list[str]) -> None:
        must_be_public = self._allowed_hosts is not None and not self._allowed_hosts
        if must_be_public and not all(map(is_public, addresses)):
            raise PermissionError(
                "its host is not a public address, and not among the server's --allowed-media-domains"
            )


def _as_ascii(host: str) -> str:
    with contextlib.suppress(UnicodeError):
        return host.encode("idna").decode()
    return host
