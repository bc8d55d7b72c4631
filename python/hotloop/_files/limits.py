"""How large an input may be, so that a small file cannot demand all the machine's memory."""

MOST_BYTES = 1 << 30  # Once unpacked.
MOST_TEXT_BYTES = 1 << 28  # Parsed text takes many times its own size, and short lines the most.
MOST_LINES = 1 << 24
MOST_CELLS = 1 << 25  # In all of a MATLAB file's variables.
MOST_MEMBERS = 10_000  # Of an archive.
MOST_UNLISTED = 1 << 24  # The zeros that a sparse table leaves out are still stored and solved.
MOST_PIXELS = 80_000_000  # This is above a 64-megapixel photograph.


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        limit = f"the limit of {MOST_PIXELS // 10**6} million pixels"
        raise ValueError(f"{name} is {width} by {height}, more than {limit}")
