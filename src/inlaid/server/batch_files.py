"""The two files of a batch: OpenAI's JSONL in, and its JSONL out, which is also the record of what is done."""

import codecs
import hashlib
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
        import fcntl

        self.done: set[str] = set()
        self.earlier_custom_ids: set[str | int] = set()
        self.num_failed = 0
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing {path}.") from None
        self._file.seek(0)
        dropped = {number for number, line in enumerate(self._file, 1) if not self._keep(path, number, line, input_ids)}
        if dropped:
            self._file.seek(0)
            spare = path.with_name(f"{path.name}.{os.getpid()}.tmp")
            rewritten = spare.open("wb")
            fcntl.flock(rewritten, fcntl.LOCK_EX)
            rewritten.writelines(line for number, line in enumerate(self._file, 1) if number not in dropped)
            rewritten.flush()
            os.fsync(rewritten.fileno())
            spare.replace(path.resolve())
            self._file.close()
            self._file = rewritten  # type: ignore[assignment]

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
            is_ours, has_failed = re.match(ID_PREFIX, result["id"]), bool(result["error"])
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError, TypeError):
            is_ours = None
        if not is_ours or not (has_failed or result["id"] in input_ids):
            raise ValueError(f"Line {number} of {path} isn't a result for this input. Choose another output file.")
        if not has_failed:
            self.done.add(result["id"])
            self.earlier_custom_ids.add(result["custom_id"])
        return not has_failed
