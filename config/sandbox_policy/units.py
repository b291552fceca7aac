"""Sizes and durations as people write them."""

import re

from sandbox_policy.errors import PolicyError

_NUMBER = r"([0-9]{1,15}(?:\.[0-9]+)?)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])(ib|i|b)?|b)?")
_TIME = re.compile(_NUMBER + r"\s*([a-z]*)\s*")
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
}


def parse_size(value: object) -> int:
    """Bytes. `512M`, `512Mi` and `512MiB` are the same, and `512MB` is 512,000,000."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None:
        raise PolicyError(f"{value!r} is not a size", "write it like 512MiB or 2GiB")
    number, prefix, rest = match.groups()
    power = " kmgt".index(prefix or " ")
    return round(float(number) * 1000**power) if rest == "b" else int(float(number) * 1024**power)


def is_decimal_size(value: object) -> bool:
    match = _SIZE.fullmatch(str(value).strip().lower())
    return match is not None and match[3] == "b"


def parse_duration(value: object) -> float:
    """Seconds, from `90`, `45s` or `1h30m`."""
    text = str(value).strip().lower()
    parts = _TIME.findall(text)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not parts or _TIME.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise PolicyError(f"{value!r} is not a length of time", "write it like 45s, 10m or 1h30m")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def format_size(size: int) -> str:
    """In the largest unit that `parse_size` reads back exactly."""
    for power, prefix in ((4, "T"), (3, "G"), (2, "M"), (1, "K")):
        for length, unit in ((1024**power, "iB"), (1000**power, "B")):
            if size and size % length == 0:
                return f"{size // length}{prefix}{unit}"
    return f"{size}B"


def format_duration(seconds: float) -> str:
    for length, unit in ((3600, "h"), (60, "m")):
        if seconds and seconds % length == 0:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:g}s"
