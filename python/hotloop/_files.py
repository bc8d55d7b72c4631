"""Reading files however they were saved, and writing them whole or not at all."""

import codecs
import contextlib
import gzip
import io
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

MOST_BYTES = 1 << 30
# Parsed text takes many times its own size, and short lines the most.
MOST_TEXT_BYTES = 1 << 28
MOST_LINES = 1 << 24

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A word processor's minus sign, and the mark with which DOS ends a file.
_LOOKALIKES = str.maketrans({"\u2212": "-", "\x1a": None})


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns whatever is wrong with a file into a one-line ValueError that names it."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except (ValueError, OverflowError, MemoryError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split()) or 'it is too large'}") from None


def read_bytes(path: Path) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 30} GiB")
    with path.open("rb") as file:
        try:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            stream, content = gzip.GzipFile(fileobj=file) if packed else file, io.BytesIO()
            # In pieces, since one read would reserve all that it asks for.
            while content.tell() <= MOST_BYTES and (piece := stream.read(1 << 20)):
                content.write(piece)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"its gzip data is truncated or damaged ({error})") from None
    if content.tell() > MOST_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
    if not content.getvalue().strip():
        raise ValueError("it is empty")
    return content.getvalue()


def decode(content: bytes) -> str:
    """Text with plain line feeds. Only comments can hold what is not ASCII, so that may be lost."""
    if len(content) > MOST_TEXT_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_TEXT_BYTES >> 20} MiB for text")
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    text = content.decode(encoding, errors="replace")
    if "\0" in text:
        raise ValueError("it is not text, or is UTF-16 with no byte-order mark")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MOST_LINES:
        raise ValueError(f"it has more than the limit of {MOST_LINES} lines")
    return text if text.isascii() and "\x1a" not in text else text.translate(_LOOKALIKES)


def _descriptor_named(path: Path) -> int | None:
    numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path))
    return int(numbered[1]) if numbered else {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it has been written."""
    if (descriptor := _descriptor_named(path)) is not None:
        # The shell may have opened it to append, and opening it again would lose that.
        with os.fdopen(os.dup(descriptor), "wb") as stream:
            yield stream
        return
    if path.exists() and not path.is_file():  # A pipe or a terminal has nothing to lose.
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".hotloop-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
