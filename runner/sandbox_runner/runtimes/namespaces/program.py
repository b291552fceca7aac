"""The one program that makes user namespaces, and how to start it.

Where AppArmor restricts those, root installs this text as a file, and a profile gives the right to
that file alone. So nothing that its caller passes may choose the code that it runs.
"""

import importlib.util
import os
import sys
from functools import cache

from sandbox_runner import linux

INSTALLED = "/usr/local/libexec/sandbox-gateway"
_NEEDED = ("sandbox_runner", "sandbox_gateway", "sandbox_policy", "prctl", "_prctl")
_FLAGS = ("-I", "-S", "-X", "utf8")


def command() -> list[str]:
    """To which the caller adds the arguments of `keeper.main`."""
    return [path] if (path := installed()) else [sys.executable, *_FLAGS, "-c", _source()]


def installed() -> str | None:
    if os.path.isdir(INSTALLED) and linux.read(path := script_path()) == script().strip():
        return path
    return None


def script() -> str:
    # Even with -I, some variables tell Python where to find its library.
    python = os.path.realpath(sys.executable)
    return f"#!/usr/bin/env -S -i '{python}' {' '.join(_FLAGS)}\n{_source()}\n"


def script_path() -> str:
    """Each installation has its own."""
    import zlib  # noqa: PLC0415

    return f"{INSTALLED}/sandbox-keeper-{zlib.crc32(os.fsencode(script())):08x}"


@cache
def module_directories() -> list[str]:
    directories = []
    for name in _NEEDED:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            module = spec.origin.removesuffix("/__init__.py")
            directories.append(os.path.dirname(module))
    return list(dict.fromkeys(directories))


def _source() -> str:
    # The places of our modules go after the standard library's, and the caller's own path stays
    # out: it may hold a directory that an earlier sandbox could write.
    return (
        f"import sys; sys.path += {module_directories()!a}; "
        "from sandbox_runner.runtimes.namespaces.keeper import main; main(*sys.argv[1:])"
    )
