"""Reads pictures however they were saved, and writes them with the least loss a format allows.

libvips does the work. A function that has to give something up appends a line to its `notes`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyvips
from numpy.typing import NDArray

from hotloop._files import naming
from hotloop._files import rare_pictures as rare
from hotloop._files.limits import MOST_PIXELS, check_pixels
from hotloop._files.packed import read_bytes

pyvips.cache_set_max(0)  # No operation is repeated, so its cache would only hold on to memory.
_SRGB = pyvips.Image.profile_load("srgb")


@dataclass(frozen=True, eq=False)
class Picture:
    colour: NDArray[Any]  # uint8 or uint16 [C, H, W], upright: grey, or red, green and blue.
    alpha: NDArray[Any] | None = None  # [H, W], of that type. The colours are not multiplied by it.
    profile: bytes | None = None  # ICC, for that many channels. None stands for sRGB.

    @property
    def white(self) -> int:
        return int(np.iinfo(self.colour.dtype).max)

    @property
    def dimensions(self) -> str:
        return f"{self.colour.shape[2]} by {self.colour.shape[1]}"

    def visible(self) -> NDArray[np.bool_]:
        return np.ones(self.colour.shape[1:], bool) if self.alpha is None else self.alpha > 0

    def pixels(self) -> NDArray[Any]:
        """[H, W, C], with any alpha as the last channel."""
        return np.dstack([*self.colour] if self.alpha is None else [*self.colour, self.alpha])

    def with_pixels(self, pixels: NDArray[Any]) -> "Picture":
        planes = _planes(pixels)
        alpha = None if self.alpha is None else planes[-1]
        return replace(self, colour=planes[: len(self.colour)], alpha=alpha)


@dataclass(frozen=True)
class Format:
    name: str
    start: bytes  # A pattern for its first bytes. libvips's other loaders are never given a file.
    saving: dict[str, Any]
    longest_side: int = MOST_PIXELS


_PNG = Format("PNG", rb"\x89PNG", {})
_JPEG = Format("JPEG", rb"\xff\xd8\xff", {"Q": 95, "subsample_mode": "off"}, 65_500)
_TIFF = Format("TIFF", rb"II[*+]\0|MM\0[*+]", {"compression": "deflate"})
_WEBP = Format("WebP", rb"(?s)RIFF.{4}WEBP", {"lossless": True, "exact": True}, 16_383)
_ENDINGS = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"
FORMATS = dict(zip(_ENDINGS, (_PNG, _JPEG, _JPEG, _TIFF, _TIFF, _WEBP), strict=True))


def read_picture(path: Path, notes: list[str]) -> Picture:
    """A file's first frame. Its kind is told from its contents, not its name."""
    lost: list[str] = []
    with naming(path):
        content = read_bytes(path)
        try:
            picture = _decode(content, lost)
        except pyvips.Error as error:
            only_warned = not error.detail and rare.has_strict_decoder(rare.tags(content))
            if not (only_warned or rare.DECLINED.search(error.detail)):
                cause = (error.detail or error.message).strip().partition("\n")[0]
                raise ValueError(f"it is truncated or damaged ({cause})") from None
            picture = _decode(rare.as_plain_tiff(content, lost), lost)
    notes.extend(f"{path}: {line}" for line in lost)
    return picture


def read_mask(path: Path, picture: Picture) -> NDArray[np.bool_]:
    """Where a mask for `picture` is more than half as bright as its brightest pixel."""
    mask = read_picture(path, [])
    if mask.dimensions != picture.dimensions:
        raise ValueError(f"{path}: it is {mask.dimensions}, but must be {picture.dimensions}")
    level = mask.colour.max(axis=0)
    if mask.alpha is not None:
        level = level.astype(np.uint32) * mask.alpha
        if not level.any() and not mask.alpha.all():  # Painted in black on a clear layer.
            level = mask.alpha
    selected: NDArray[np.bool_] = level > level.max() // 2
    return selected


def check_fit(path: Path, picture: Picture | None = None) -> None:
    """Refuses a name that implies no format, or a format too small for the picture."""
    kind = FORMATS.get(path.suffix.lower())
    if kind is None:
        raise ValueError(f"{path}: a picture's name must end in one of {', '.join(FORMATS)}")
    if picture and max(picture.colour.shape[1:]) > kind.longest_side:
        most = f"{kind.name} holds up to {kind.longest_side} pixels a side"
        raise ValueError(f"{path}: {most}, not {picture.dimensions}")


def writer(path: Path, picture: Picture, notes: list[str]) -> Callable[[BinaryIO], object]:
    """What writes the picture to a file, in the format that the name `path` implies."""
    kind = FORMATS[path.suffix.lower()]
    if picture.white > 255 and kind in (_JPEG, _WEBP):
        notes.append(f"{path}: 16 bits were written as 8: {kind.name} has 8")
        picture = _with_depth(picture, np.dtype(np.uint8))
    if kind is _WEBP and len(picture.colour) == 1:
        picture = _in_space(picture, 3, None)
    image = _image(picture)
    if kind is _JPEG and picture.alpha is not None:
        if picture.alpha.min() < 255:
            notes.append(f"{path}: JPEG has no transparency, so the picture was laid on white")
        image = image.flatten(background=255)
    encoded = image.write_to_buffer(path.suffix.lower(), keep="icc", **kind.saving)
    return lambda file: file.write(encoded)


def comparable(first: Picture, second: Picture) -> tuple[Picture, Picture]:
    """Both with the first's depth and profile, and in colour if either is."""
    channels = max(len(first.colour), len(second.colour))
    profile = first.profile if len(first.colour) == channels else None
    second = _with_depth(_in_space(second, channels, profile), first.colour.dtype)
    return _in_space(first, channels, profile), second


def shrunk(picture: Picture, longest_side: int) -> Picture:
    """The picture scaled down to fit, if it does not. Hidden colours do not bleed into the rest."""
    sides = picture.colour.shape[1:]
    if max(sides) <= longest_side:
        return picture
    down, across = (max(round(side * longest_side / max(sides)), 1) / side for side in sides)
    image = _image(picture)
    image = image.cast("float") if picture.alpha is None else image.premultiply()
    image = image.resize(across, vscale=down, kernel="linear")
    image = image if picture.alpha is None else image.unpremultiply()
    return picture.with_pixels(image.rint().numpy().astype(picture.colour.dtype))


def _decode(content: bytes, lost: list[str]) -> Picture:
    kind = next((kind for kind in FORMATS.values() if re.match(kind.start, content)), None)
    if kind is None:
        raise ValueError("it is not a PNG, JPEG, TIFF or WebP")
    # Some decoders only warn as they pad a short file, and so does the reader of tiles. Other
    # warnings about a TIFF are harmless, as of tags that are out of order.
    layout = rare.tags(content) if kind is _TIFF else {}
    fail_on = (
        "error" if rare.has_strict_decoder(layout) and not rare.is_tiled(layout) else "warning"
    )
    options = {} if kind is _WEBP else {"unlimited": True}  # Its own limits refuse sound files.
    load = getattr(pyvips.Image, f"{kind.name.lower()}load_buffer")
    image = load(content, access="sequential", fail_on=fail_on, **options)
    check_pixels("it", image.width, image.height)
    if image.format not in ("uchar", "ushort"):
        raise ValueError("its samples are signed, floating or 32-bit; save it with 8 or 16 bits")
    image = image.copy_memory().copy()  # Decodes it, into an image whose metadata may be changed.
    tags = rare.tags(content)
    rare.refuse_grey_planes(tags)
    if kind is _TIFF and rare.is_plain_ycbcr(tags):
        return _decode(rare.as_plain_tiff(content, lost), lost)
    if turn := rare.orientation(tags):
        image.set_type(pyvips.GValue.gint_type, "orientation", turn)
    metadata = {name: image.get(name) for name in image.get_fields()}
    # libpng passes over an animation, or a bad profile, in silence.
    chunks = content[: content.find(b"IDAT")] if kind is _PNG else b""
    if metadata.get("n-pages", 1) > 1 or b"acTL" in chunks:
        lost.append("only its first frame was read")

    planes = _planes(image.autorot().numpy())
    channels = 4 if image.interpretation == "cmyk" else 3 if len(planes) >= 3 else 1
    has_alpha = len(planes) > channels and not rare.has_spare_channel(tags)
    alpha = planes[channels] if has_alpha else None
    picture = Picture(planes[:channels], alpha, metadata.get("icc-profile-data"))
    if (picture.profile or b"iCCP" in chunks) and not _suits_its_profile(picture):
        lost.append("its ICC profile is damaged or does not suit it, and was ignored")
        picture = replace(picture, profile=None)
    if channels < 4:
        return picture
    if picture.profile:
        lost.append("its CMYK was converted to sRGB")
        return _in_space(picture, 3, None)
    lost.append("its CMYK was converted to RGB roughly, for want of an ICC profile")
    light = ~planes[:3] * (~planes[3] / np.float32(picture.white))
    return Picture(np.rint(light).astype(planes.dtype), alpha)


def _suits_its_profile(picture: Picture) -> bool:
    """A profile must be for as many channels, and one pixel must convert to it and save with it."""
    channels, profile = len(picture.colour), picture.profile
    if not profile or profile[16:20] != {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}[channels]:
        return False
    try:
        trial = _tagged(pyvips.Image.black(1, 1, bands=3).copy(interpretation="lab"), profile)
        trial.icc_export().write_to_buffer(".tif" if channels == 4 else ".png")
    except pyvips.Error:
        return False
    return True


def _in_space(picture: Picture, channels: int, profile: bytes | None) -> Picture:
    """The same colours under another profile, and with that profile's number of channels."""
    if len(picture.colour) == 1 and not picture.profile and (profile or channels == 3):
        picture = replace(picture, colour=picture.colour.repeat(3, axis=0))
    if picture.profile == profile:
        return picture
    image = _image(Picture(picture.colour, None, picture.profile or _SRGB))
    image = _tagged(image.icc_import(embedded=True, intent="perceptual"), profile or _SRGB)
    image = image.icc_export(depth=8 * picture.colour.itemsize, intent="perceptual")
    return Picture(_planes(image.numpy())[:channels], picture.alpha, profile)


def _with_depth(picture: Picture, dtype: np.dtype[Any]) -> Picture:
    if picture.colour.dtype == dtype:
        return picture
    scale = np.float32(np.iinfo(dtype).max / picture.white)
    return picture.with_pixels(np.rint(picture.pixels() * scale).astype(dtype))


def _planes(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _image(picture: Picture) -> Any:
    deep = picture.white > 255
    space = {1: ("b-w", "grey16"), 3: ("srgb", "rgb16"), 4: ("cmyk", "cmyk")}[len(picture.colour)]
    image = pyvips.Image.new_from_array(picture.pixels(), interpretation=space[deep])
    image = image.copy(xres=72 / 25.4, yres=72 / 25.4)  # The usual 72 pixels an inch, in mm.
    return _tagged(image, picture.profile) if picture.profile else image


def _tagged(image: Any, profile: bytes) -> Any:
    image = image.copy()
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    return image
