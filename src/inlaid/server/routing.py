"""Reads just enough of a request's body to choose its workers."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

from inlaid.server.replies import Json

PREFIX_LENGTH = 512  # of a completion's prompt, in characters or ids


def needs_tower(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(kind, str) and kind != "text" and not kind.endswith("_embeds")


def _contents(body: Json) -> Iterator[list[Any]]:
    for message in body["messages"] if isinstance(body.get("messages"), list) else ():
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            yield message["content"]


def first_item(body: Json) -> Json | None:
    """That the encoder must see. That includes named embeddings, which may come again beside an image."""
    parts = (part for content in _contents(body) for part in content if isinstance(part, dict))
    return next((part for part in parts if needs_tower(part) or part.get("uuid")), None)


def affinity_key(body: Json) -> str:
    """Equal for requests that would find each other's work in a cache: the same first item, or the same opening."""
    if item := first_item(body):
        known_by = item.get("uuid") or item
    elif isinstance(messages := body.get("messages"), list):
        # As far as the first question, since a system message alone would send everyone to one replica.
        is_user = [isinstance(each, dict) and each.get("role") == "user" for each in messages]
        known_by = messages[: [*is_user, True].index(True) + 1]
    else:
        prompt = body.get("prompt") or body.get("prompt_embeds")
        known_by = prompt[:PREFIX_LENGTH] if isinstance(prompt, str | list) else None
    return hashlib.sha256(msgspec.json.encode([body.get("cache_salt"), known_by])).hexdigest()


def without_media(body: Json) -> Json:
    """A part's type keeps its place, for its handle to fill."""

    def emptied(message: Any) -> Any:
        if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
            return message
        return message | {
            "content": [{"type": each["type"]} if needs_tower(each) else each for each in message["content"]]
        }

    return body | {"messages": [emptied(message) for message in body["messages"]]}


def is_one_step(body: Json) -> bool:
    """Whether a decode worker would have nothing to do, or there are more prompts than a hand-off can carry."""
    prompts = body.get("prompt") or body.get("prompt_embeds")
    is_list = isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)
    return is_list or (body.get("max_completion_tokens") or body.get("max_tokens")) in (0, 1)
