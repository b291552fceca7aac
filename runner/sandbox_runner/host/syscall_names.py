"""System call names and numbers, through libseccomp."""

import builtins
import ctypes
import functools
import importlib.util
import os
from types import SimpleNamespace
from typing import Any

from sandbox_policy import syscalls
from sandbox_runner.errors import SandboxError


@functools.cache
def libseccomp() -> Any:
    # The argument checks assume a 64-bit ABI with no multiplexed calls and clone's flags first.
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        raise SandboxError(f"there is no seccomp filter for {machine}", "use x86_64 or aarch64")
    spec = importlib.util.find_spec("pyseccomp")
    if spec is None or spec.loader is None:
        raise SandboxError("the pyseccomp package is missing", "reinstall sandbox-gateway")
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_without_search}
    try:
        spec.loader.exec_module(module)
    except (OSError, RuntimeError) as error:
        raise SandboxError(
            f"libseccomp did not load ({error})", "install it: sudo apt-get install libseccomp2"
        ) from None
    return module


def _import_without_search(name: str, *arguments: Any) -> Any:
    """`__import__` for our private copy of pyseccomp, which loads libraries by their sonames.

    `ctypes.util.find_library` would start ldconfig twice on every run, and where that fails, a
    compiler from PATH, which may lead into a workspace.
    """
    if name != "ctypes.util":
        return __import__(name, *arguments)
    util = SimpleNamespace(find_library={"seccomp": "libseccomp.so.2"}.get)
    return SimpleNamespace(**{**vars(ctypes), "util": util})


def number(name: str) -> int | None:
    """None if this architecture has no such call."""
    call: int = syscalls.NUMBERS.get(name) or libseccomp().resolve_syscall(0, name)
    return call if call >= 0 else None


def name_of(call: int, arch: int = 0) -> str | None:
    """None if the call is newer than both libseccomp and our tables."""
    try:
        return str(libseccomp().resolve_syscall(arch, call).decode()) if call >= 0 else None
    except ValueError:
        return next((name for name, known in syscalls.NUMBERS.items() if known == call), None)
