"""Gets the bytes behind a path or a URL."""

import base64
import http.client
import os
import re
import time
import urllib.parse
import urllib.request
from pathlib import Path

from inlaid.errors import InvalidRequest, brief

MAX_BYTES = 512 * 2**20
MAX_FETCH_SECONDS = 60


def read_source(source: str | os.PathLike[str]) -> bytes:
    """From a path, or a file:, data:, http: or https: URL."""
    scheme = source[:6].partition(":")[0].lower() if isinstance(source, str) and ":" in source[:6] else ""
    location = os.fspath(source)
    if scheme == "data":
        return _decode_data_url(location)
    try:
        if scheme in ("http", "https"):
            return _fetch(location)
        path = urllib.request.url2pathname(urllib.parse.urlsplit(location).path) if scheme == "file" else location
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _check_size(len(content))
        return content
    except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"can't read {brief(location)}: {reason}") from error


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")


def _fetch(url: str) -> bytes:
    deadline = time.monotonic() + MAX_FETCH_SECONDS
    escaped = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
    request = urllib.request.Request(escaped, headers={"User-Agent": "inlaid"})
    content = bytearray()
    with urllib.request.urlopen(request, timeout=MAX_FETCH_SECONDS) as response:
        while block := response.read1(2**20):
            content += block
            _check_size(len(content))
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {MAX_FETCH_SECONDS} seconds")
    return bytes(content)


def _decode_data_url(url: str) -> bytes:
    """The stated media type is ignored: a format is known from its bytes."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InvalidRequest("the data URL has no comma before its content")
    try:
        content = urllib.parse.unquote_to_bytes(payload)
        if not re.search(r";\s*base64\s*(;|$)", header, re.IGNORECASE):
            return content
        digits = content.translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise InvalidRequest(f"the data URL isn't valid base64: {error}") from error
