"""Renders a conversation with the model's chat template, and gathers its images in order."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inlaid.errors import InvalidRequest, brief, check_mapping
from inlaid.inputs.tokenizer import PromptTokenizer
from inlaid.models.checkpoint import Checkpoint

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGE_PARTS = ("image_url", "image_pil", "image")  # OpenAI's, vLLM's and Hugging Face's


class ImageInput(NamedTuple):
    source: Any
    name: str  # for messages
    low_detail: bool = False


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, tokenizer: PromptTokenizer, *, takes_parts: bool) -> None:
        """`takes_parts`: a multimodal template walks a list of parts, and a text model's expects a string."""
        self._renderer, self._template = checkpoint.tokenizer, checkpoint.chat_template
        self._tokenizer, self._takes_parts = tokenizer, takes_parts

    def render(self, messages: Any, tools: Any, template_kwargs: Any) -> tuple[list[int], list[ImageInput]]:
        """The token ids, with one placeholder for each image, and the images."""
        if not self._template:
            raise InvalidRequest("This model has no chat template. Use generate() with a plain prompt.")
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequest(f"A conversation must be a list of one or more messages, not {brief(messages)}.")
        if tools and "tools" not in str(self._template):
            raise InvalidRequest("This model's chat template has no place for tools.")
        images: list[ImageInput] = []
        plain = [self._message(message, f"messages[{index}]", images) for index, message in enumerate(messages)]
        options = dict(check_mapping("chat_template_kwargs", template_kwargs))
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        template = None if isinstance(self._template, dict) else self._template  # the tokenizer picks among its own
        try:
            text = self._renderer.apply_chat_template(
                self._escape(plain), tools=self._escape(tools or None), chat_template=template, tokenize=False,
                **self._escape(options),
            )  # fmt: skip
        except Exception as error:
            raise InvalidRequest(f"The chat template refused the conversation: {error}") from error
        return self._tokenizer.encode(text, add_special_tokens=False), images

    def _message(self, message: Any, name: str, images: list[ImageInput]) -> dict[str, Any]:
        plain = dict(check_mapping(name, message))
        if plain.get("role") not in ROLES:
            raise InvalidRequest(f"{name} has the role {brief(plain.get('role'))}. Supported: {', '.join(ROLES)}.")
        content = plain.get("content")
        if content is None and plain["role"] == "assistant":
            content = ""
        if not isinstance(content, str | list | tuple):
            raise InvalidRequest(f"{name}.content must be a string or a list of parts, not {type(content).__name__}.")
        given = [content] if isinstance(content, str) else content or [""]
        parts = [self._part(part, f"{name}.content[{index}]", images) for index, part in enumerate(given)]
        plain["content"] = parts if self._takes_parts else "\n".join(part["text"] for part in parts)
        if calls := plain.get("tool_calls"):
            if "tool_calls" not in str(self._template) or not isinstance(calls, list | tuple):
                raise InvalidRequest(f"{name}.tool_calls must be a list, for a chat template with a place for them.")
            plain["tool_calls"] = [_with_parsed_arguments(check_mapping(f"{name}.tool_calls", call)) for call in calls]
        return plain

    def _part(self, part: Any, name: str, images: list[ImageInput]) -> dict[str, str]:
        part = {"type": "text", "text": part} if isinstance(part, str) else check_mapping(name, part)
        kind = part.get("type")
        if kind == "text":
            if not isinstance(part.get("text"), str):
                raise InvalidRequest(f"{name}.text must be a string, not {type(part.get('text')).__name__}.")
            return {"type": "text", "text": part["text"]}
        if kind not in IMAGE_PARTS:
            raise InvalidRequest(f"{name} has the type {brief(kind)}. Supported: text, {', '.join(IMAGE_PARTS)}.")
        if not self._takes_parts:
            raise InvalidRequest(f"{name} is an image, but this model takes only text.")
        payload = part.get(kind, part.get("url", part.get("path")))
        payload = payload if isinstance(payload, Mapping) else {"url": payload}
        if (detail := payload.get("detail")) not in (None, "auto", "low", "high"):
            raise InvalidRequest(f"{name} has the detail {brief(detail)}. Supported: auto, low, high.")
        images.append(ImageInput(payload.get("url"), f"Image {len(images) + 1} ({name})", detail == "low"))
        return {"type": "image"}

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self._escape(item) for item in value]
        return value


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's format has a call's arguments as JSON text, and templates expect the object."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
