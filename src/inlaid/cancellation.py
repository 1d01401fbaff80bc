"""Lets slow intake notice that nobody wants its request any more."""

from collections.abc import Callable
from contextvars import ContextVar

from inlaid.errors import EngineError

# Set on a worker for the length of one request. It gives the reason to stop, or None.
why_cancelled: ContextVar[Callable[[], str | None]] = ContextVar("why_cancelled", default=lambda: None)


def check_wanted() -> None:
    if reason := why_cancelled.get()():
        raise EngineError(reason)
