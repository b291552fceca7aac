"""Where an authoring command puts its result."""

import argparse
import sys
from pathlib import Path

from sandbox_policy.errors import PolicyError, printable


def add_arguments(parser: argparse.ArgumentParser, default: str = "-") -> None:
    parser.add_argument(
        "-o", "--output", metavar="F", default=default, help="- is stdout (default: %(default)s)"
    )
    parser.add_argument("--force", action="store_true", help="replace F if it exists")


def save(text: str, path: str, *, force: bool) -> None:
    """Write a new file, or standard output for "-"."""
    if path == "-":
        sys.stdout.buffer.write(text.encode())  # UTF-8 in any locale, as a file would be.
        return
    if force:  # Not opened for writing: an earlier run may have left a link here.
        Path(path).unlink(missing_ok=True)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise PolicyError(
            f"{path} exists", "name another file with -o, or replace it with --force"
        ) from None


def tell(text: str) -> None:
    """Say one line to the person, apart from the result."""
    print(printable(text), file=sys.stderr)
