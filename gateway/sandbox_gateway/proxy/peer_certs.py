"""aiofastnet decodes each peer's certificate through a temporary file, which a confined worker
cannot make. This gives it a memory file. If the library changes, every TLS test of `serve` fails.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace

import aiofastnet  # noqa: F401  It loads the engine.

from sandbox_certs.memfd import memfd_create


@functools.cache
def keep_in_memory() -> None:
    if engine := sys.modules.get("aiofastnet.ssl_engine_direct"):  # The other one needs no file.
        vars(engine)["tempfile"] = SimpleNamespace(NamedTemporaryFile=_memory_file)
        vars(engine)["os"] = SimpleNamespace(**{**vars(os), "unlink": _close})


@contextlib.contextmanager
def _memory_file(**_: object) -> Iterator[SimpleNamespace]:
    fd = memfd_create("peer")
    with open(fd, "w", encoding="ascii", closefd=False) as file:
        yield SimpleNamespace(name=f"/proc/self/fd/{fd}", write=file.write)


def _close(path: str) -> None:
    os.close(int(os.path.basename(path)))
