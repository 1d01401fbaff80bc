"""The public surface only grows, and only on purpose."""

from pathlib import Path

from surface import surface


def test_it_is_as_pinned():
    pinned, present = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert not sorted(pinned - present), "Programs rely on these. Put them back."
    assert not sorted(present - pinned), "These are new. To promise them: python tests/surface.py > tests/surface.txt"
