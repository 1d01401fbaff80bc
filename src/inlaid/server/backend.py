"""What the routes need of whatever answers them: one engine, or the workers of a split."""

from collections.abc import AsyncGenerator
from typing import Protocol

from inlaid.server.replies import Json

CHAT, COMPLETIONS, TOKENIZE = "/v1/chat/completions", "/v1/completions", "/tokenize"

Chunks = AsyncGenerator[list[Json], None]


class Backend(Protocol):
    @property
    def stop_reason(self) -> str | None: ...

    async def card(self) -> Json:
        """The model's `id`, and what else `/v1/models` says of it."""

    async def reply(self, route: str, body: bytes, content_type: bytes, arrival: float) -> Json | str | Chunks: ...

    def render_metrics(self) -> bytes: ...

    def close(self) -> None: ...
