"""Where an authoring command puts its result."""

import argparse
import os
import sys
import tempfile
from itertools import count
from pathlib import Path

from sandbox_policy.errors import PolicyError, printable
from sandbox_runner.cli import saved
from sandbox_runner.host import store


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


def keep(text: str, project: str, *, force: bool) -> str:
    """Save a project's policy where `sandbox-run` finds it, and return its path."""
    store.directory(saved.FOLDER)
    path = saved.place(project)
    if os.path.lexists(path):
        if os.path.isfile(path) and Path(path).read_bytes() == text.encode():
            return path
        if not force:
            raise PolicyError(
                f"this project has a saved policy, which differs: {path}",
                "edit that file, or see the new one with `init -o -`, or replace it with --force",
            )
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
    if os.path.lexists(path):
        before = next(name for n in count(1) if not os.path.lexists(name := f"{path}.{n}"))
        os.link(path, before, follow_symlinks=False)
        tell(f"The policy that it replaces is now {before}")
    os.replace(file.name, path)
    return path


def tell(text: str) -> None:
    """Say one line to the person, apart from the result."""
    print(printable(text), file=sys.stderr)
