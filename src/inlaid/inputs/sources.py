"""Gets the bytes behind a path or a URL."""

import base64
import http.client
import io
import os
import re
import stat
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from inlaid.errors import InvalidRequest, brief

MAX_BYTES = 512 * 2**20
MAX_FETCH_SECONDS = 60


def is_file(source: Any) -> bool:
    """Whether it is a file's location or content, as opposed to decoded pixels."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | io.BytesIO)


def open_source(source: Any) -> BinaryIO:
    """From bytes, a path, or a file:, data:, http: or https: URL. A file on disk isn't read into memory."""
    if getattr(source, "closed", False):
        raise InvalidRequest("its file has been closed")
    if not isinstance(source, str | os.PathLike):
        return io.BytesIO(source.getvalue() if isinstance(source, io.BytesIO) else source)
    scheme = source[:6].partition(":")[0].lower() if isinstance(source, str) and ":" in source[:6] else ""
    location = os.fspath(source)
    if scheme == "data":
        return io.BytesIO(_decode_data_url(location))
    try:
        if scheme in ("http", "https"):
            return _spool(_fetch(location))
        path = urllib.request.url2pathname(urllib.parse.urlsplit(location).path) if scheme == "file" else location
        file = Path(path).expanduser().open("rb")
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file
        with file:  # a pipe
            return _spool(iter(file.read1, b""))
    except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"can't read {brief(location)}: {reason}") from error


def read_source(source: Any) -> bytes:
    with open_source(source) as file:
        _check_size(file.seek(0, os.SEEK_END))
        file.seek(0)
        return file.read()


def _spool(blocks: Iterator[bytes]) -> BinaryIO:
    with ExitStack() as on_failure:
        file: Any = on_failure.enter_context(tempfile.TemporaryFile())
        for block in blocks:
            file.write(block)
            _check_size(file.tell())
        on_failure.pop_all()
    file.seek(0)
    return file


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise InvalidRequest(f"it is larger than {MAX_BYTES >> 20} MiB")


def _fetch(url: str) -> Iterator[bytes]:
    deadline = time.monotonic() + MAX_FETCH_SECONDS
    escaped = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
    request = urllib.request.Request(escaped, headers={"User-Agent": "inlaid"})
    with urllib.request.urlopen(request, timeout=MAX_FETCH_SECONDS) as response:
        while block := response.read1(2**20):
            yield block
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {MAX_FETCH_SECONDS} seconds")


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
