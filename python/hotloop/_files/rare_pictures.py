"""What libvips declines or overlooks in a sound picture, and Pillow supplies."""

import contextlib
import io
import re
import warnings
from typing import Any

from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from hotloop._files.limits import check_pixels

# What libvips says of rare kinds of TIFF, such as Lab or those packed by zstd, and of JPEGs with a
# harmless flaw in their markers. Damage to the pixels is not among them, since Pillow would pad it.
DECLINED = re.compile(
    "not configured|planes not supported|whole number of bytes|labq|tile size|Orientation|Colormap"
    "|extraneous bytes|JFIF revision|Invalid SOS|Adobe color|Inconsistent progression"
)
_YCBCR, _JPEG_COMPRESSION, _PLANES, _UNSPECIFIED = 6, 7, 2, 0  # Values of TIFF's tags.
_STRICT_COMPRESSIONS = 1, 5, 8, 32773, 32946  # None, LZW, deflate, PackBits and the older deflate.


def tags(content: bytes) -> dict[int, Any]:
    """A TIFF's tags, or another format's EXIF, with any orientation that only its XMP gives."""
    # Pillow decodes a whole PNG to look for them, so that is done only if there is a sign of one.
    if content.startswith(b"\x89PNG") and not re.search(rb"eXIf|type exif|:Orientation", content):
        return {}
    found: dict[int, Any] = {}
    with warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(Exception):  # This serves even for a TIFF that Pillow cannot open.
            (exif := Image.Exif()).load(content)
            found |= exif
        with contextlib.suppress(Exception):
            found |= Image.open(io.BytesIO(content)).getexif()
    return found


def orientation(tags: dict[int, Any]) -> int | None:
    """libvips misses one that is in XMP, or in a PNG's EXIF as ImageMagick writes it."""
    turn = tags.get(Tag.Orientation, 0)
    return int(turn) if turn in range(1, 9) else None


def has_spare_channel(tags: dict[int, Any]) -> bool:
    """Whether a TIFF has a channel, such as infrared, that libvips would take for alpha."""
    extra = tags.get(Tag.ExtraSamples)
    return (extra[0] if isinstance(extra, tuple) else extra) == _UNSPECIFIED


def is_plain_ycbcr(tags: dict[int, Any]) -> bool:
    """Whether a TIFF has luma and chroma that libvips would take for red, green and blue."""
    kind = tags.get(Tag.PhotometricInterpretation)
    return kind == _YCBCR and tags.get(Tag.Compression) != _JPEG_COMPRESSION


def has_strict_decoder(tags: dict[int, Any]) -> bool:
    """Whether a TIFF's compression is one for which missing data is an error."""
    return tags.get(Tag.Compression) in _STRICT_COMPRESSIONS


def is_tiled(tags: dict[int, Any]) -> bool:
    return Tag.TileWidth in tags


def refuse_grey_planes(tags: dict[int, Any]) -> None:
    """Both libraries would scramble them."""
    if tags.get(Tag.SamplesPerPixel) == 2 and tags.get(Tag.PlanarConfiguration) == _PLANES:
        raise ValueError("its grey and alpha are separate planes; save it with them interleaved")


def as_plain_tiff(content: bytes, lost: list[str]) -> bytes:
    try:
        with warnings.catch_warnings(action="ignore"):
            image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG", "TIFF"])
            layout = getattr(image, "tag_v2", {})
            refuse_grey_planes(layout)
            bits = layout.get(Tag.BitsPerSample, (8,))[0]
            in_planes = layout.get(Tag.PlanarConfiguration) == _PLANES
            check_pixels("it", *image.size)
            if in_planes and bits > 8 and image.info["compression"] == "raw":
                raise ValueError("uncompressed 16-bit planes in tiles")
            image = ImageOps.exif_transpose(image)
    except Exception as error:  # Pillow raises SyntaxError, struct.error, KeyError and more.
        cause = str(error).partition(" <")[0]
        raise ValueError(f"it is damaged, or of a kind that is not read ({cause})") from None
    if image.mode in ("LAB", "YCbCr"):
        image = image.convert("RGB")
    elif bits == 12:
        image = image.point(lambda level: level * (65535 / 4095))
    elif bits == 16 and not image.mode.startswith("I;16"):
        lost.append("its 16 bits were read as 8; save it in strips, with LZW or deflate")
    elif bits == 16 and layout.get(Tag.PhotometricInterpretation) == 0:  # White is zero.
        image = image.point(lambda level: 65535 - level)
    plain = io.BytesIO()
    image.save(plain, "TIFF", compression="raw")
    return plain.getvalue()
