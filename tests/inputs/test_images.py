"""An image is read as a person would see it, from wherever it comes."""

import base64
import io
import multiprocessing
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from inlaid import InvalidRequest
from inlaid.config import Access
from inlaid.core.report import Report
from inlaid.inputs.media import sources
from inlaid.inputs.media.image import decode_image, decode_plain_image, is_image, open_image
from inlaid.inputs.media.image_size import size_of_file, size_of_header, size_of_pixels
from inlaid.inputs.media.sources import is_file, read_source
from inlaid.models import resize
from tests.support.harness import PHOTOS, ROOT, Rig
from tests.support.tiny import picture

CASES = ROOT / "tests/support/cases"
PICTURE = picture(0)
RGB = np.asarray(PICTURE)
GREY = np.asarray(PICTURE.convert("L"))


def read(source):
    return np.asarray(decode_image(open_image(read_source(source, Access()) if is_file(source) else source)))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def error(image, expected):
    """Return the mean absolute difference, out of 255."""
    return np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000"])
def test_formats(kind):
    assert (
        np.abs(read(saved(PICTURE, kind, quality=95) if kind != "TIFF" else saved(PICTURE, kind)) - RGB * 1.0).mean()
        < 8
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(PICTURE, kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert expected.shape == ((84, 56, 3) if orientation > 4 else (56, 84, 3))
    np.testing.assert_array_equal(read(content), expected)
    np.testing.assert_array_equal(read(Image.open(io.BytesIO(content))), expected)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert read(saved(image.convert(mode))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(
    "source",
    [
        saved(Image.fromarray(GREY)),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
        saved(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF"),
        saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
        GREY,
        GREY[:, :, None],
        GREY.astype(np.int64),
    ],
    ids=["8-bit", "16-bit", "16-bit TIFF", "float TIFF", "array", "one channel", "int64"],
)
def test_grey_keeps_its_levels(source):
    np.testing.assert_array_equal(read(source), GREY[:, :, None].repeat(3, 2))


def test_colour_arrays_and_cmyk():
    for source in (RGB, RGB / 255, torch.tensor(RGB).permute(2, 0, 1), saved(PICTURE.convert("CMYK"), "TIFF")):
        np.testing.assert_array_equal(read(source), RGB)


def test_floats_that_resampling_pushed_past_white_are_still_a_picture():
    assert read(np.array([[-0.1, 0.4, 1.0000002, 1.07]]))[0, :, 0].tolist() == [0, 102, 255, 255]


def test_a_16_bit_file_takes_its_scale_from_its_format():
    dark = Image.fromarray(np.array([[200, 100]], np.uint16))
    assert read(saved(dark, "PPM")).tolist() == read(saved(dark)).tolist() == [[[1] * 3, [0] * 3]]
    assert read(saved(dark, "TIFF", tiffinfo={262: 0})).tolist() == [[[254] * 3, [255] * 3]]


@pytest.mark.parametrize(
    "array", [RGB - 1000.0, RGB / 60 - 2, RGB * np.nan, np.zeros((5, 6, 7)), np.zeros(5), np.zeros((0, 4, 3))]
)
def test_an_array_that_is_no_picture_is_refused(array):
    with pytest.raises(InvalidRequest):
        read(array)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "AVIF"])
def test_an_animation_gives_its_first_frame_and_a_warning(kind):
    content = saved(PICTURE, kind, save_all=True, append_images=[picture(1)])
    for source in (content, Image.open(io.BytesIO(content))):
        with Report() as report:
            np.testing.assert_array_equal(read(source), Image.open(io.BytesIO(content)).convert("RGB"))
        assert ["only one frame" in warning for warning in report.warnings] == [True]
    with Report() as report:
        read(saved(PICTURE, kind))
    assert not report.warnings


def test_an_animation_that_begins_blank_or_is_cut_later():
    content = (CASES / "animation.gif").read_bytes()
    first_frame = Image.open(io.BytesIO(content)).convert("RGB")
    second_frame_start = content.index(b"\0!\xf9\x04", 100)
    for length in (len(content), second_frame_start + 12):
        with Report() as report:
            np.testing.assert_array_equal(read(content[:length]), first_frame)
        assert ["animation" in warning for warning in report.warnings] == [True]


def test_a_heif_collection_gets_a_warning_and_a_jpegs_preview_does_not():
    collection = pillow_heif.from_pillow(PICTURE)
    collection.add_from_pillow(picture(1))
    collection.save(file := io.BytesIO())
    with Report() as report:
        read(file.getvalue())
        read(saved(PICTURE, "MPO", save_all=True, append_images=[picture(1)]))
    assert ["several images" in warning for warning in report.warnings] == [True]


def test_a_fax_has_its_true_height(qwen_vl):
    path = CASES / "fax.tif"
    assert size_of_file(path.read_bytes()).size == size_of_pixels(Image.open(path)).size == (1728, 2244)
    assert read(path).shape == read(Image.open(path)).shape == (2244, 1728, 3)
    assert error(Image.fromarray(read(path)).resize((1728, 1078)), Image.open(path).convert("RGB")) < 1
    with pytest.raises(InvalidRequest, match="at 1728x2244 it has more pixels"):
        Rig(qwen_vl, max_image_pixels=2_000_000).input_processor.from_prompt(qwen_vl.prompt(saved_as_png(path)))


def saved_as_png(path):
    image = Image.open(path)
    return saved(image, dpi=image.info["dpi"])


@pytest.mark.parametrize("kind", ["TIFF", "PNG"])
@pytest.mark.parametrize(
    ("dpi", "size"),
    [
        ((200, 100), (84, 112)),
        ((100, 200), (168, 56)),
        ((300, 299), (84, 56)),
        ((300, 1), (84, 56)),
        ((72, 0), (84, 56)),
    ],
)
@pytest.mark.parametrize("orientation", [1, 6])
def test_unequal_resolutions(kind, dpi, size, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(PICTURE, kind, dpi=dpi, exif=exif)
    expected = np.rot90(PICTURE.resize(size), -1 if orientation == 6 else 0)
    for source in (content, Image.open(io.BytesIO(content))):
        np.testing.assert_array_equal(read(source), expected)


def test_a_fax_that_the_caller_has_resized_is_not_stretched_again():
    assert read(Image.open(CASES / "fax.tif").resize((170, 220))).shape == (220, 170, 3)


def test_each_page_of_a_tiff_has_its_own_shape():
    second = picture(1).convert("1")
    second.encoderinfo = {"dpi": (200, 100)}
    content = saved(PICTURE, "TIFF", save_all=True, append_images=[second, picture(2, 28, 28)])
    tiff = open_image(content)
    with Report() as report:
        for page, size in enumerate([(84, 56), (84, 112), (28, 28)]):
            tiff.seek(page)
            assert size_of_header(tiff, content).size == decode_image(tiff).size == size
    assert not report.warnings
    with Report() as report:
        assert read(tiff).shape == (28, 28, 3)
    assert ["several pages" in warning for warning in report.warnings] == [True]


def test_a_12_bit_tiff_reaches_white():
    path = CASES / "twelve-bits.tif"
    for source in (path, Image.open(path)):
        assert error(read(source), Image.open(CASES / "twelve-bits.tif.right.png").convert("RGB")) < 0.5


def writing(*inks, ground=(0, 0, 0, 0)):
    """Return an image with a line of text in each of the inks."""
    image = Image.new("RGBA", (200, 30 * len(inks)), ground)
    for line, ink in enumerate(inks):
        ImageDraw.Draw(image).text((5, 30 * line), "Invoice 20471", ink, font_size=24)
    return image


def test_white_on_clear_is_legible():
    path = CASES / "white-on-clear.png"
    alpha = np.asarray(Image.open(path))[:, :, 3]
    assert read(path)[alpha == 255].min() == 255 and read(path)[alpha == 0].max() == 0
    assert decode_image(open_image(path.read_bytes()), False).getextrema() == ((255, 255),) * 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("inks", "ground"),
    [
        (["white"], 0),
        (["#f4f4f4"], 0),
        (["white", "orange"], 0),
        (["white", "black"], 128),
        (["black"], 255),
        (["orange", "navy"], 255),
    ],
)
def test_the_ground_shows_every_ink(mode, inks, ground):
    assert read(saved(writing(*inks).convert(mode)))[0, 0].tolist() == [ground] * 3


def test_thin_white_lines_in_a_large_image_get_a_dark_ground():
    image = Image.new("LA", (3000, 2000))
    ImageDraw.Draw(image).ellipse((100, 100, 2900, 1900), outline=(255, 255))
    assert read(image)[0, 0].tolist() == [0] * 3


def test_a_white_window_with_clear_corners_stays_on_white():
    window = writing("black", "black", ground="white")
    mask = Image.new("L", window.size)
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, *window.size), 10, fill=255)
    window.putalpha(mask)
    assert read(window)[0, 0].tolist() == [255] * 3


def test_a_jpeg_without_its_end_marker():
    with Report() as report:
        assert error(read(CASES / "no-end-marker.jpg"), Image.open(CASES / "no-end-marker.jpg.right.png")) == 0
    assert not report.warnings


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(mode, options):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = saved(PICTURE.convert(mode), "JPEG", exif=exif, **options)
    np.testing.assert_array_equal(read(content[:-2]), read(content))
    for length in (len(content) - 10, len(content) * 3 // 4):
        with pytest.raises(InvalidRequest, match="corrupt or truncated"):
            read(content[:length])


def test_a_png_with_large_metadata():
    assert error(read(CASES / "large-metadata.png"), Image.open(CASES / "display-p3.jpg.right.png")) == 0


def png_chunk(kind, body, crc=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))


LARGE_TEXT = b"name\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))


@pytest.mark.parametrize(
    ("chunk", "before", "num_warnings"),
    [
        (png_chunk(b"zTXt", LARGE_TEXT), b"IDAT", 0),
        (png_chunk(b"zTXt", LARGE_TEXT), b"IEND", 0),
        (png_chunk(b"zTXt", b"name\0\7text"), b"IEND", 0),
        (png_chunk(b"tEXt", b"name\0text", crc=1), b"IDAT", 0),
        (png_chunk(b"iCCP", LARGE_TEXT), b"IDAT", 1),
        (png_chunk(b"gAMA", b"\1"), b"IDAT", 1),
    ],
    ids=[
        "large text",
        "large text at the end",
        "unknown compression",
        "wrong checksum",
        "large profile",
        "short gamma",
    ],
)
def test_a_png_with_faulty_metadata_keeps_its_pixels_and_its_orientation(chunk, before, num_warnings):
    exif = Image.Exif()
    exif[0x0112] = 3
    content = saved(PICTURE, exif=exif)
    start = content.index(before) - 4
    content = content[:start] + chunk + content[start:]
    assert is_image(io.BytesIO(content))
    with Report() as report:
        np.testing.assert_array_equal(read(content), RGB[::-1, ::-1])
    assert len(report.warnings) == num_warnings
    with pytest.raises(InvalidRequest, match="corrupt or truncated"):
        read(content[: content.index(b"IDAT") + 100])


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("options", [{}, {"no_jp2": True, "tile_size": (32, 32)}])
def test_jpeg_2000_gives_openjpegs_pixels_and_is_refused_if_cut(mode, options):
    if mode == "CMYK" and options:
        options = {"tile_size": (32, 32)}  # A bare codestream can't say that it is CMYK.
    image = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else PICTURE.convert(mode)
    content = saved(image, "JPEG2000", **options)
    assert size_of_file(content).size == PICTURE.size
    np.testing.assert_array_equal(read(content), read(Image.open(io.BytesIO(content))))
    for length in (100, len(content) // 2, len(content) - 20):
        with pytest.raises(InvalidRequest):
            size_of_file(content[:length])
            read(content[:length])


def test_jpeg_2000_may_not_be_larger_than_its_header_says():
    content = bytearray(saved(picture(0, 200, 200), "JPEG2000"))
    struct.pack_into(">II", content, content.index(b"ihdr") + 4, 8, 8)
    with pytest.raises(InvalidRequest, match="corrupt"):
        read(bytes(content))


def test_paths_and_data_urls(tmp_path):
    path, content = tmp_path / "my phöto #1.jpg", saved(PICTURE)
    path.write_bytes(content)
    for source in (
        *(path, str(path), path.as_uri()),
        "data:image/jpeg;base64," + base64.b64encode(content).decode(),
        "DATA:;charset=utf-8;BASE64," + base64.encodebytes(content).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(content).decode().rstrip("="),
    ):
        np.testing.assert_array_equal(read(source), RGB)
    with pytest.raises(InvalidRequest, match="isn't valid base64"):
        read("data:image/png;base64,ab*d")


def test_http_urls(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=PHOTOS)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        base = f"http://127.0.0.1:{server.server_port}"
        try:
            np.testing.assert_array_equal(read(f"{base}/coffee.jpg"), read(PHOTOS / "coffee.jpg"))
            with pytest.raises(InvalidRequest, match="404"):
                read(f"{base}/tea.jpg")
            monkeypatch.setattr(sources, "MAX_BYTES", 1000)
            with pytest.raises(InvalidRequest, match="larger than"):
                read(f"{base}/coffee.jpg")
        finally:
            server.shutdown()


@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_resizing_in_bands_is_pillows_to_the_bit(monkeypatch, resample):
    monkeypatch.setattr(resize.bicubic, "library", lambda: None)
    monkeypatch.setattr(resize, "NUM_BANDS", 5)
    monkeypatch.setattr(resize, "MIN_BANDED_SIDE", 5)
    rng = np.random.default_rng(0)
    for height, width, *size in [*rng.integers(5, 300, (400, 4)).tolist(), (50, 60, 60, 70), (50, 60, 70, 50)]:
        image = Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))
        assert resize.resize(image, tuple(size), resample) == image.resize(size, resample)


@pytest.mark.parametrize("max_band_pixels", [2**21, 1000])
def test_the_bicubic_kernel_is_pillows_to_the_bit(monkeypatch, max_band_pixels):
    """Pixels of only 0 and 255 make the filter overshoot at both ends."""
    if resize.bicubic.library() is None:
        pytest.skip("There is no C compiler.")
    monkeypatch.setattr(resize.bicubic, "MAX_BAND_PIXELS", max_band_pixels)
    rng = np.random.default_rng(0)
    small, larger = rng.integers(1, 20, (200, 4)).tolist(), rng.integers(1, 300, (200, 4)).tolist()
    for index, (height, width, *size) in enumerate([*small, *larger, (50, 60, 60, 70), (50, 60, 70, 50)]):
        levels = np.arange(0, 256, 1 if index % 2 else 255, dtype=np.uint8)
        image = Image.fromarray(rng.choice(levels, (height, width, 3)))
        rows_first = image.resize((size[0], height), Image.Resampling.BICUBIC).resize(size, Image.Resampling.BICUBIC)
        assert resize.bicubic.resize(image, tuple(size), resize._workers) == rows_first


def test_a_weight_near_a_tie_is_rounded_as_pillow_rounds_it():
    image = Image.fromarray(np.random.default_rng(2).integers(0, 256, (1024, 1459, 3), np.uint8))
    assert resize.resize(image, (544, 1024), Image.Resampling.BICUBIC) == image.resize((544, 1024))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_resizes_on_threads_of_its_own():
    arguments = PICTURE.resize((2500, 1200)), (1024, 560), Image.Resampling.BICUBIC
    expected = resize.resize(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(resize.resize, arguments).get(30) == expected


def test_an_image_that_borrows_its_pixels_is_resized():
    borrower = Image.fromarrow(PICTURE, "RGB", PICTURE.size)
    assert resize.resize(borrower, (20, 20), Image.Resampling.BICUBIC).tobytes() == PICTURE.resize((20, 20)).tobytes()


@pytest.mark.parametrize("allocator", [{}, {"alignment": 128}, {"block_size": 2**16}], ids=str)
@pytest.mark.parametrize("old_size", [(1921, 1080), (3001, 2000)], ids=str)
def test_a_large_image_is_resized_as_pillow_does_however_its_pixels_are_stored(old_size, allocator):
    defaults = {name: getattr(Image.core, f"get_{name}")() for name in allocator}
    try:
        for name, value in allocator.items():
            getattr(Image.core, f"set_{name}")(value)
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*old_size[::-1], 3), np.uint8))
        expected = image.resize((560, 308), Image.Resampling.BICUBIC)
        assert resize.resize(image, (560, 308), Image.Resampling.BICUBIC) == expected
    finally:
        for name, value in defaults.items():
            getattr(Image.core, f"set_{name}")(value)


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}]
)
def test_the_quick_jpeg_decoder_gives_pillows_pixels(options):
    for size in [(1, 1), (3, 2), (33, 17), (257, 130)]:
        noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", **options)
        content = file.getvalue()
        np.testing.assert_array_equal(decode_plain_image(open_image(content), content), Image.open(file))
    assert decode_plain_image(open_image(content), content[:-200]) is None
