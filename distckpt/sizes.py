"""Numbers of bytes, as people write and read them."""

import re

from distckpt.errors import InvalidArgumentError


def parse_size(size: int | str, what: str = "size") -> int:
    """`what` names it in the error."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    nbytes = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")) if match else 0
    if not nbytes:
        raise InvalidArgumentError(f"{size!r} is not a {what}: give a number of bytes, or one like 500MB or 2GiB")
    return nbytes


def format_size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"
