"""Items with a `uuid`, whose content a later request may leave out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inlaid.config import Access
from inlaid.errors import InvalidRequest, brief
from inlaid.inputs.items import Item
from inlaid.inputs.memo import Memo
from inlaid.inputs.snapshot import snapshot
from inlaid.inputs.sources import is_file, read_source
from inlaid.parts import Audio, Image, Video
from inlaid.prompt import digest

MAX_BYTES = 2**30


class NamedItems:
    """A name only finds content. Every cache still goes by the content, so a name reused can't make one stale."""

    def __init__(self, access: Access) -> None:
        self._access, self._contents = access, Memo(MAX_BYTES)

    def resolve(self, item: Item, root_key: bytes) -> Item:
        if item.uuid is None:
            return item
        kind = f"{item.reader and item.reader.name} {item.is_encoded}"
        key = digest(root_key, kind.encode(), item.uuid.encode(errors="surrogatepass"))
        is_part = isinstance(item.value, Image | Video | Audio)
        if (content := item.value.source if is_part else item.value) is not None:
            content = read_source(content, self._access) if is_part and is_file(content) else snapshot(content)
            self._contents.put(key, content, _size(content))
        elif (content := self._contents.get(key)) is None:
            raise InvalidRequest(f"nothing is known by the uuid {brief(item.uuid)} now, so send its content again")
        return item._replace(value=replace(item.value, source=content) if is_part else content)


def _size(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    if hasattr(value, "getbands"):
        return 4 * value.width * value.height
    return 64 + (len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0))
