"""Some installers leave Python to write its bytecode at first use, which a confined worker cannot.

It would compile its late imports anew in every run. So they are imported once, from outside.
"""

import contextlib
import importlib
import importlib.util
import os
import sys

import sandbox_gateway

_LAYERS = "http", "proxy", "inspect", "sandbox", "serve"
_LIBRARIES = "aiohappyeyeballs", "valkey.asyncio"


def ensure() -> None:
    """It takes a second or two, the first time after an installation."""
    mark = importlib.util.cache_from_source(__file__, optimization="late")
    with contextlib.suppress(OSError):
        if not os.path.exists(mark) or os.path.getmtime(mark) < os.path.getmtime(__file__):
            import subprocess  # noqa: PLC0415

            open(mark, "wb").close()  # Where this fails, so would the rest.
            subprocess.run([sys.executable, "-I", "-m", __name__], capture_output=True, check=False)


def _import_all() -> None:
    import pkgutil  # noqa: PLC0415

    names = list(_LIBRARIES)
    for layer in _LAYERS:
        folder = f"{sandbox_gateway.__path__[0]}/{layer}"
        found = pkgutil.walk_packages([folder], f"sandbox_gateway.{layer}.", lambda name: None)
        names += [module.name for module in found]
    for name in names:
        with contextlib.suppress(Exception):  # An extra that is not installed.
            importlib.import_module(name)


if __name__ == "__main__":
    _import_all()
