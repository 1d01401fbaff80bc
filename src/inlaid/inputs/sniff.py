"""Tells an image from a video by its bytes."""

import os

from inlaid.config import Access
from inlaid.errors import InvalidRequest, Naming, brief
from inlaid.inputs.clips import VideoFile
from inlaid.inputs.images import is_image
from inlaid.inputs.sources import open_source, read_source
from inlaid.parts import Image, Video


def as_part(location: str, detail: str) -> Image | Video:
    """For a path or a URL. An animated GIF counts as an image."""
    with Naming(brief(location)):
        source = (
            location if os.path.isfile(location) else read_source(location, Access())
        )  # a URL or a pipe is read once
        with open_source(source, Access()) as file:
            if is_image(file):
                return Image(source, detail=detail)
            try:
                VideoFile(file)
            except InvalidRequest as error:
                raise InvalidRequest(f"it is not an image in a supported format, and as a video {error}") from error
    return Video(source, detail=detail)
