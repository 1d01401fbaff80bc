"""The two files of a batch: OpenAI's JSONL in, and its JSONL out, which is also the record of what is done."""

import codecs
import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

# A result's id is made from its input line, so it is found again whatever else in the input moves. 1 is the format.
ID_PREFIX = "batch_req_1_"


class Line(NamedTuple):
    number: int
    id: str
    text: bytes


def read_lines(path: Path) -> Iterator[Line]:
    seen: Counter[str] = Counter()
    with path.open("rb") as file:
        is_wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell writes it
        lines = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8", "replace" if is_wide else "surrogateescape")
        for number, line in enumerate(lines, 1):
            if text := line.lstrip("\ufeff").strip().encode(errors="surrogateescape"):
                content = hashlib.sha256(text).hexdigest()[:32]
                seen[content] += 1
                yield Line(number, f"{ID_PREFIX}{content}_{seen[content]}", text)


class Results:
    def __init__(self, path: Path, input_ids: Collection[str]) -> None:
        """Takes up an earlier run's file: it drops a torn last line, and the errors, whose lines are tried again."""
        self.done: set[str] = set()
        self.earlier_custom_ids: set[str | int] = set()
        self.num_failed = 0
        with ExitStack() as unless_kept:
            self._file: BinaryIO = unless_kept.enter_context(path.open("a+b"))
            try:
                _lock(self._file)
            except BlockingIOError:
                raise ValueError(f"Another run is writing {path}.") from None
            self._file.seek(0)
            lines = enumerate(self._file, 1)
            if dropped := {number for number, line in lines if not self._keep(path, number, line, input_ids)}:
                self._file = _rewritten(path, self._file, dropped)
            else:
                unless_kept.pop_all()

    def add(self, line_id: str, custom_id: Any, status: int, body: Any) -> None:
        failure = body.get("error")
        response = {"status_code": status, "request_id": body.get("id", line_id), "body": body}
        error = failure and {"code": failure["code"] or failure["type"], "message": failure["message"]}
        self._file.write(
            msgspec.json.encode({"id": line_id, "custom_id": custom_id, "response": response, "error": error}) + b"\n"
        )
        self._file.flush()
        self.done.add(line_id)
        self.num_failed += bool(error)

    def close(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def _keep(self, path: Path, number: int, line: bytes, input_ids: Collection[str]) -> bool:
        opening = f'{{"id":"{ID_PREFIX}'.encode()
        if not line.strip() or (not line.endswith(b"\n") and opening.startswith(line[: len(opening)])):
            return False
        try:
            result = msgspec.json.decode(line)
            has_failed = bool(result["error"])
            is_ours = re.match(ID_PREFIX, result["id"]) and (has_failed or isinstance(result["custom_id"], str | int))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
            is_ours = None
        if not is_ours or not (has_failed or result["id"] in input_ids):
            raise ValueError(f"Line {number} of {path} isn't a result for this input. Choose another output file.")
        if not has_failed:
            self.done.add(result["id"])
            self.earlier_custom_ids.add(result["custom_id"])
        return not has_failed


def _lock(file: BinaryIO) -> None:
    import fcntl  # Windows has none, and the other commands don't need it

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _rewritten(path: Path, file: BinaryIO, dropped: Collection[int]) -> BinaryIO:
    """A copy without those lines takes its place, whole or not at all."""
    file.seek(0)
    spare = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    _lock(copy := spare.open("wb"))
    copy.writelines(line for number, line in enumerate(file, 1) if number not in dropped)
    copy.flush()
    os.fsync(copy.fileno())
    spare.replace(path.resolve())
    return copy
