import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Any

import typer

from inlaid.cli.engine_flags import with_engine_flags
from inlaid.config import DEFAULT_MODEL, DEFAULT_VIDEO_MODEL
from inlaid.outputs import RequestOutput
from inlaid.parts import Video
from inlaid.sampling_params import SamplingParams

URL = re.compile(r"(https?|file|data):", re.IGNORECASE)
FILE_NAME = re.compile(r"\S+\.(jpe?g|png|webp|avif|gif|tiff?|bmp|mp4|mov|mkv|webm|avi)", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Detail(StrEnum):
    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


@with_engine_flags
def ask(
    arguments: Annotated[
        list[str], typer.Argument(metavar="[FILE]... QUESTION", help="Images or videos, then the question.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder. Default: SmolVLM, or SmolVLM2 for video.")
    ] = None,
    detail: Annotated[Detail, typer.Option(help="auto: low on a CPU, high on a GPU.")] = Detail.AUTO,
    max_tokens: Annotated[
        int | None, typer.Option(help="The answer's greatest length. Default: as many as fit.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    *,
    options: dict[str, Any],
) -> None:
    """Ask a question about images or videos, and stream the answer."""
    *files, question = arguments
    if os.path.isfile(question) or FILE_NAME.fullmatch(question):
        raise typer.BadParameter(f'{question!r} looks like a file. End with a question, such as "What is this?".')
    for file in files:
        if not URL.match(file) and not os.path.exists(file):
            raise typer.BadParameter(f"There is no file {file!r}. A question of several words needs quotes.")
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature)

    from inlaid import AsyncLLM
    from inlaid.inputs.sniff import as_part
    from inlaid.models.registry import choose_device

    left_to_us = detail is Detail.AUTO and not options["mm_processor_kwargs"]
    if files and left_to_us and choose_device(options["device"]).type == "cpu":
        detail = Detail.LOW
        typer.echo(
            "Using low detail, for speed on a CPU. Pass --detail high for small print, or more frames.", err=True
        )
    parts = [as_part(file, detail.value) for file in files]
    default = DEFAULT_VIDEO_MODEL if any(isinstance(part, Video) for part in parts) else DEFAULT_MODEL
    messages = [{"role": "user", "content": [*parts, question]}]
    with AsyncLLM(model or default, **options) as llm:
        asyncio.run(_print(llm.chat(messages, params, deltas=True)))


async def _print(stream: AsyncIterator[RequestOutput]) -> None:
    started = False
    async for output in stream:
        [answer] = output.outputs
        text = answer.text if started else answer.text.lstrip()
        started = started or bool(text)
        if sys.stdout.isatty():  # text in an image mustn't be able to drive the terminal
            text = CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
        print(text, end="\n" if output.finished else "", flush=True)
        if answer.finish_reason == "length":
            typer.echo("The answer was cut at its greatest length.", err=True)
