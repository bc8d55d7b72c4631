"""`hotloop match` and `hotloop recolor`, on pictures as people save them and on broken ones."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

from hotloop import match
from hotloop.cli import main, progress
from hotloop.cli import match as match_command

RGB, OTHER = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 3), np.uint8)
GREY = RGB[..., 0]
DEEP = np.random.default_rng(1).integers(0, 65536, (12, 16), np.uint16)
ALPHA = np.tile(np.repeat(np.uint8([0, 90, 255, 255]), 4), (12, 1))
RGBA = np.dstack([RGB, ALPHA])
DEEP_RGBA = np.random.default_rng(2).integers(1, 65536, (12, 16, 4), np.uint16)
PLANES = {"planarconfig": "separate"}
GREY_AND_ALPHA = {"photometric": "minisblack", "extrasamples": ["unassalpha"]}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
COMMANDS = pytest.mark.parametrize("command", ["match", "recolor"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("a.png", RGB)
    save("b.png", OTHER)


def run(words, device="cpu"):
    return main([*words.split(), "--device", device])


def save(name, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(name, **options)


def load(name, mode=None):
    with Image.open(name) as image:
        return np.asarray(image.convert(mode) if mode else image)


def encoded(kind, pixels=RGB, mode=None, **options):
    file = io.BytesIO()
    save(file, pixels, mode, format=kind, **options)
    return file.getvalue()


def png(width, height, bits, colour_type, rows=(), **chunks):
    """What Pillow cannot write."""
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + bytes(row) for row in rows))
    content = b"\x89PNG\r\n\x1a\n"
    for name, body in {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}.items():
        chunk = name.encode() + body
        content += struct.pack(">I", len(body)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def declaring(jpeg, side):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :]


def overwritten(content, at):
    return content[:at] + b"\xff" * 8 + content[at + 8 :]


def test_match_finds_a_crop_and_rebuilds_it(device):
    save("crop.png", RGB[2:10, 3:12])
    assert run("match crop.png a.png --out out.png --field f.npy --patch 3", device) == 0
    field = np.load("f.npy")
    assert (field.dtype, field.shape) == (np.int32, (8, 9, 2))
    assert_array_equal(field[1:-1, 1:-1], np.dstack(np.meshgrid(range(4, 11), range(3, 9))))
    assert_array_equal(load("out.png")[2:-2, 2:-2], RGB[4:8, 5:10])


@pytest.mark.parametrize(("metric", "patch"), [("l2", 1), ("l2", 5), ("cosine", 3)])
def test_bands_find_what_one_search_does(monkeypatch, metric, patch):
    monkeypatch.setattr(match_command, "_CPU_BAND", 1)
    tall = RGB.reshape(48, 4, 3)
    save("a.png", tall)
    options = f"--metric {metric} --patch {patch}"
    assert run(f"match a.png b.png --out out.png --field f.npy {options}") == 0
    query, key = (pixels.transpose(2, 0, 1) / np.float32(255) for pixels in (tall, OTHER))
    assert_array_equal(
        np.load("f.npy"), match.nearest(query, key, patch=patch, metric=metric).field
    )


def test_the_field_as_a_picture_has_x_in_red_and_y_in_green():
    assert run("match a.png a.png --out out.png --field f.png") == 0
    assert load("f.png")[[0, -1], [-1, 0]].tolist() == [[255, 0, 128], [0, 255, 128]]


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_match_keeps_alpha_and_uses_no_transparent_pixel(device, metric):
    save("a.png", RGBA)
    words = f"match a.png a.png --out out.png --field f.npy --patch 3 --metric {metric}"
    assert run(words, device) == 0
    field = np.load("f.npy")
    assert (field[:, :4] == -1).all()
    assert (field[:, 4:, 0] >= 5).all()
    assert_array_equal(load("out.png")[..., 3], ALPHA)


def test_a_cut_out_leaves_no_dark_frame():
    save("a.png", np.full((6, 6), 200, np.uint8))
    halves = np.tile(np.repeat(np.uint8([90, 200]), 5), (10, 1))
    save("b.png", np.pad(np.dstack([halves, 0 * halves + 255]), ((1, 1), (1, 1), (0, 0))))
    assert run("match a.png b.png --out out.png") == 0
    assert (load("out.png") == 200).all()


def test_shrinking_is_announced_and_hidden_colours_stay_hidden(capsys):
    save("a.png", np.dstack([np.where(ALPHA > 0, 100, 255).astype(np.uint8), ALPHA]))
    assert run("match a.png a.png --out out.png --size 7 --patch 1") == 0
    assert "a.png: shrunk from 16 by 12 to 7 by 5" in capsys.readouterr().err
    out = load("out.png")
    assert set(out[out[..., 1] > 0, 0]) == {100}


def test_a_picture_may_shrink_by_thousands():
    save("a.png", np.full((3, 9000), 77, np.uint8))
    assert run("match a.png a.png --out out.png --size 2 --patch 1") == 0
    assert load("out.png").tolist() == [[77, 77]]


def test_recolor_gives_each_channel_the_reference_histogram(device):
    ranks = np.argsort(RGB.reshape(-1, 3), axis=0).astype(np.uint8)
    save("a.png", ranks.reshape(RGB.shape))
    shifted = ranks + np.uint8([10, 30, 60])
    save("b.png", shifted[::-1].reshape(8, 24, 3))
    assert run("recolor a.png b.png --out out.png", device) == 0
    assert_array_equal(load("out.png").reshape(-1, 3), shifted)


@pytest.mark.parametrize(
    "mask",
    [ALPHA > 0, np.uint8(ALPHA > 0), np.dstack([0 * GREY, np.uint8(ALPHA > 0) * 255]), None],
    ids=["white", "ones", "clear layer", "transparency"],
)
def test_masks_and_transparency_leave_pixels_out(device, mask):
    save("part_a.png", RGB[:, 4:])
    save("part_b.png", OTHER[:, 4:])
    assert run("recolor part_a.png part_b.png --out part.png") == 0
    if mask is None:
        save("a.png", RGBA)
        save("b.png", np.dstack([OTHER, ALPHA]))
    else:
        save("m.png", mask)
    masks = "" if mask is None else "--source-mask m.png --reference-mask m.png"
    assert run(f"recolor a.png b.png --out out.png {masks}", device) == 0
    assert_array_equal(load("out.png", "RGB"), np.hstack([RGB[:, :4], load("part.png")]))


@COMMANDS
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("in.png", mode) for mode in ("1", "L", "P", "RGB")),
        *(("in.jpg", mode) for mode in ("L", "RGB", "CMYK")),
        *(("in.tif", mode) for mode in ("1", "P", "RGB", "CMYK", "YCbCr")),
        ("in.webp", "RGB"),
    ],
)
def test_a_picture_made_from_itself_is_unchanged(command, name, mode):
    save(name, RGB, mode, **({"compression": "tiff_lzw"} if name == "in.tif" else {}))
    assert run(f"{command} {name} {name} --out out.png") == 0
    assert_array_equal(load("out.png", "RGB"), load(name, "RGB"))


@pytest.mark.parametrize("out", ["out.png", "out.TIFF", "out.webp"])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_alpha_is_kept(capsys, mode, out):
    save("a.png", RGBA, mode)
    assert run(f"recolor a.png a.png --out {out}") == 0
    assert_array_equal(load(out, "RGBA"), load("a.png", "RGBA"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        png(2, 1, 2, 0, [[0b01100000]], tRNS=b"\0\1"),
        png(2, 1, 8, 0, [[1, 2]], tRNS=b"\0\1"),
        png(2, 1, 16, 0, [[1, 2, 3, 4]], tRNS=b"\1\2"),
        png(2, 1, 16, 2, [range(12)], tRNS=bytes(range(6))),
        png(2, 1, 16, 4, [[1, 2, 0, 0, 3, 4, 255, 255]]),
    ],
    ids=["grey 2", "grey 8", "grey 16", "colour 16", "grey and alpha 16"],
)
def test_transparency_is_read_at_any_depth(content):
    Path("a.png").write_bytes(content)
    assert run("recolor a.png a.png --out out.png") == 0
    assert load("out.png")[..., -1].tolist() == [[0, 255]]


@COMMANDS
@pytest.mark.parametrize(("suffix", "order"), [("png", "<"), ("tif", "<"), ("tif", ">")])
def test_16_bit_grey_is_kept(command, suffix, order):
    save(f"in.{suffix}", DEEP.astype(f"{order}u2"))
    assert run(f"{command} in.{suffix} in.{suffix} --out out.{suffix}") == 0
    assert_array_equal(load(f"out.{suffix}"), DEEP)


@pytest.mark.parametrize("between", ["deep.png", "deep.tif"])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_16_bit_colour_and_alpha_are_kept(capsys, channels, between):
    pixels = DEEP_RGBA[..., :channels]
    rows = (row.astype(">u2").tobytes() for row in pixels)
    Path("in.png").write_bytes(png(16, 12, 16, {2: 4, 3: 2, 4: 6}[channels], rows))
    assert run(f"recolor in.png in.png --out {between}") == 0
    assert run(f"recolor {between} {between} --out out.tif") == 0
    assert_array_equal(tifffile.imread("out.tif"), pixels, strict=True)
    assert not capsys.readouterr().err


LARGE_XMP = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 12_000_000)
TURNED_XMP = b'XML:com.adobe.xmp\0\0\0\0\0<rdf:Description tiff:Orientation="3"/>'
RGB_PLANES = {"photometric": "rgb", **PLANES}
JPEG = encoded("JPEG")
# Each is a file, its pixels, and how many levels its encoding may have lost.
UNUSUAL = {
    "large xmp": (png(16, 12, 8, 2, RGB, iTXt=LARGE_XMP), RGB, 0),
    "turned by xmp": (png(16, 12, 8, 2, RGB, iTXt=TURNED_XMP), RGB[::-1, ::-1], 0),
    "16-bit planes": (
        tiff(DEEP_RGBA[..., :3].T, **RGB_PLANES),
        DEEP_RGBA[..., :3].swapaxes(0, 1),
        0,
    ),
    "16-bit grey and alpha": (tiff(DEEP_RGBA[..., :2], **GREY_AND_ALPHA), DEEP_RGBA[..., :2], 0),
    "white is zero": (tiff(~DEEP, photometric="miniswhite", byteorder=">"), DEEP, 0),
    "spare channel": (tiff(RGBA, photometric="rgb", extrasamples=["unspecified"]), RGB, 0),
    "tiled planes": (tiff(RGB.transpose(2, 0, 1), tile=(16, 16), **RGB_PLANES), RGB, 0),
    "large tiles": (tiff(RGB, tile=(1024, 1024), compression="zlib"), RGB, 0),
    "lzma": (tiff(DEEP, compression="lzma"), DEEP, 0),
    "lzma, white is zero": (tiff(~DEEP, compression="lzma", photometric="miniswhite"), DEEP, 0),
    "no orientation": (encoded("TIFF", tiffinfo={274: 0}), RGB, 0),
    "ycbcr": (encoded("TIFF", mode="YCbCr", compression="tiff_lzw"), RGB, 3),
    "plain ycbcr": (encoded("TIFF", mode="YCbCr"), RGB, 3),
    "two descriptions": (tiff(RGB, description="A scan"), RGB, 0),
    "two descriptions, packed": (tiff(DEEP, description="A scan", compression="zlib"), DEEP, 0),
    "two descriptions, tiled": (tiff(RGB, description="A scan", tile=(16, 16)), RGB, 0),
    "lab": (encoded("TIFF", np.dstack([GREY] * 3), mode="LAB"), np.dstack([GREY] * 3), 3),
    "padded jpeg": (JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1), load(io.BytesIO(JPEG)), 0),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_an_unusual_but_sound_file_is_read(capfd, case):
    content, pixels, lost = UNUSUAL[case]
    Path("in").write_bytes(content)
    assert run("recolor in in --out out.tif") == 0
    assert_allclose(tifffile.imread("out.tif").astype(int), pixels, rtol=0, atol=lost)
    assert not capfd.readouterr().err


def test_the_reference_is_scaled_to_the_depth_of_the_source():
    save("shallow.png", GREY)
    save("deep.png", GREY * np.uint16(257))
    for source, reference in (("shallow.png", "deep.png"), ("deep.png", "shallow.png")):
        assert run(f"recolor {source} {reference} --out out.png") == 0
        assert_array_equal(load("out.png"), load(source), strict=True)


@pytest.mark.parametrize("name", ["in.jpg", "in.png", "in.tif", "in.webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_is_applied_once(name, orientation):
    save(name, GREY)
    plain = load(name, "L")
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(name, GREY, exif=exif)
    assert run(f"recolor {name} {name} --out out.png") == 0
    plain = plain.T if orientation > 4 else plain
    down, across = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    assert_array_equal(load("out.png", "L"), plain[::down, ::across])


@COMMANDS
def test_colours_are_converted_to_the_first_profile_which_is_kept(command):
    save("swapped.png", RGB[..., ::-1], icc_profile=SWAPPED)
    assert run(f"{command} a.png swapped.png --out out.png") == 0
    assert_allclose(load("out.png").astype(int), RGB, atol=1)
    assert run(f"{command} swapped.png a.png --out out.png") == 0
    assert_allclose(load("out.png").astype(int), RGB[..., ::-1], atol=1)
    with Image.open("out.png") as image:
        assert image.info["icc_profile"] == SWAPPED


@pytest.mark.parametrize(
    ("content", "out", "words"),
    [
        (encoded("PNG", RGBA), "out.jpg", "out.jpg: JPEG has no transparency"),
        (encoded("PNG", DEEP), "out.webp", "out.webp: 16 bits were written as 8"),
        (encoded("PNG", icc_profile=b"junk"), "out.png", "in: its ICC profile is damaged"),
        (
            encoded("TIFF", save_all=True, append_images=[Image.fromarray(OTHER)]),
            "out.png",
            "in: only its first frame",
        ),
        (
            encoded("PNG", save_all=True, append_images=[Image.fromarray(OTHER)]),
            "out.png",
            "in: only its first frame",
        ),
    ],
    ids=["alpha", "depth", "profile", "pages", "frames"],
)
def test_a_loss_is_announced(capsys, content, out, words):
    Path("in").write_bytes(content)
    assert run(f"recolor in in --out {out}") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


BROKEN = {
    "empty": (b"", "empty"),
    "text": (b"<html>", "not a PNG"),
    "short png": (encoded("PNG")[:300], "truncated"),
    "short jpeg": (encoded("JPEG")[:-50], "truncated"),
    "short tiff": (encoded("TIFF")[:300], "truncated"),
    "short tiles": (tiff(np.tile(RGB, (3, 3, 1)), tile=(16, 16))[:-900], "truncated"),
    "short tiles, described": (
        tiff(np.tile(RGB, (3, 3, 1)), tile=(16, 16), description="A scan")[:-900],
        "damaged",
    ),
    "short strips, described": (
        tiff(RGB, description="A scan", compression="zlib")[:-9],
        "damaged",
    ),
    "short webp": (encoded("WEBP")[:100], "damaged"),
    "changed png": (overwritten(encoded("PNG"), 200), "damaged"),
    "changed tiff": (overwritten(encoded("TIFF", compression="tiff_adobe_deflate"), 8), "damaged"),
    "float": (encoded("TIFF", GREY.astype(np.float32)), "floating"),
    "signed": (tiff(GREY.view(np.int8)), "signed"),
    "grey planes": (tiff(np.stack([GREY, ALPHA]), **GREY_AND_ALPHA, **PLANES), "separate planes"),
    "png of two rows": (png(8900, 8900, 8, 2, [bytes(3 * 8900)] * 2), "truncated"),
    "jpeg of one block": (declaring(encoded("JPEG"), 8900), "truncated"),
    "gif": (encoded("GIF"), "not a PNG"),
    "clear": (encoded("PNG", 0 * RGBA), "wholly transparent"),
    "large": (png(10_000, 10_000, 8, 2), "limit of 80 million pixels"),
    "huge": (png(100_000, 100_000, 8, 2), "limit of 80 million pixels"),
}


@COMMANDS
@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_gets_one_line_and_the_output_stays(capfd, command, case):
    content, words = BROKEN[case]
    Path("bad.png").write_bytes(content)
    Path("out.png").write_text("earlier")
    save("cmyk.jpg", RGB, "CMYK")  # Its note must not be printed.
    assert run(f"{command} cmyk.jpg bad.png --out out.png") == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("hotloop: bad.png: ")
    assert words in line
    assert Path("out.png").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("match a.png missing.png --out out.png", "missing.png: No such file"),
        ("match a.png b.png --out out.gif", "out.gif: a picture's name must end"),
        ("match a.png b.png --out no/out.png", "no/out.png: its folder does not exist"),
        ("match a.png b.png --out b.png", "b.png: it is also an input"),
        ("match a.png b.png --out out.png --field f.txt", "f.txt: a field's name must end"),
        ("match a.png b.png --out out.png --field out.png", "both --out and --field"),
        ("match a.png b.png --out out.png --patch 4", "--patch must be odd"),
        ("match a.png b.png --out out.png --size 0", "--size must be at least 1"),
        ("match a.png cut.png --out out.png --patch 31", "cut.png: it has no 31 by 31 patch"),
        ("recolor a.png b.png --out folder.png", "folder.png: it is a folder"),
        ("recolor wide.png b.png --out out.webp", "out.webp: WebP holds up to 16383"),
        ("recolor a.png b.png --out out.png --source-mask wide.png", "wide.png: it is 16384 by 1"),
        ("recolor a.png b.png --out out.png --reference-mask black.png", "black.png: it selects"),
    ],
)
def test_mistakes_are_caught_before_the_work(monkeypatch, capsys, arguments, words):
    monkeypatch.delattr(match, "nearest")
    monkeypatch.delattr(match, "match_histograms")
    Path("folder.png").mkdir()
    save("wide.png", np.zeros((1, 16_384), np.uint8))
    save("black.png", 0 * GREY)
    save("cut.png", RGBA)
    assert run(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_progress(monkeypatch, capsys, terminal):
    monkeypatch.setattr(match_command, "_CPU_BAND", 1)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert run("match a.png b.png --out out.png --patch 1") == 0
    assert "50%" in capsys.readouterr().err
