import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from enum import StrEnum
from typing import Annotated, Any

import typer

from inlaid.cli.engine_flags import with_engine_flags
from inlaid.config import DEFAULT_MODEL
from inlaid.outputs import RequestOutput
from inlaid.sampling_params import SamplingParams

URL = re.compile(r"(https?|file|data):", re.IGNORECASE)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Detail(StrEnum):
    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


@with_engine_flags
def ask(
    arguments: Annotated[list[str], typer.Argument(metavar="[FILE]... QUESTION", help="Images, then the question.")],
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = DEFAULT_MODEL,
    detail: Annotated[Detail, typer.Option(help="auto: low on a CPU, high on a GPU.")] = Detail.AUTO,
    max_tokens: Annotated[
        int | None, typer.Option(help="The answer's greatest length. Default: as many as fit.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.0,
    *,
    options: dict[str, Any],
) -> None:
    """Ask a question about images, and stream the answer."""
    *files, question = arguments
    if os.path.isfile(question):
        raise typer.BadParameter(f'{question!r} is a file. End with a question, such as "What is this?".')
    for file in files:
        if not URL.match(file) and not os.path.exists(file):
            raise typer.BadParameter(f"There is no file {file!r}. A question of several words needs quotes.")
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature)

    from inlaid import AsyncLLM
    from inlaid.models.registry import choose_device

    left_to_us = detail is Detail.AUTO and not options["mm_processor_kwargs"]
    if files and left_to_us and choose_device(options["device"]).type == "cpu":
        detail = Detail.LOW
        typer.echo("Using low detail, for speed on a CPU. Pass --detail high to read small print.", err=True)
    content: list[Any] = [{"type": "image_url", "image_url": {"url": file, "detail": detail.value}} for file in files]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]
    with AsyncLLM(model, **options) as llm:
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
