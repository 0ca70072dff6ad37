"""Parses, formats and rounds sizes."""

import re

KiB = 2**10
MiB = 2**20
GiB = 2**30
DISK_CACHE_BUFFER = 64 * MiB  # host memory for blocks on their way to and from the disk cache, which a plan counts
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Reads "6GiB" (powers of 1,024), "6GB" (powers of 1,000) or a bare count of bytes."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError('write a size as bytes or like "6GiB" or "512MB"')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} B"


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
