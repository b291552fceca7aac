"""Compile a seccomp filter with libseccomp."""

import builtins
import ctypes
import errno
import functools
import importlib.util
import os
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link.wire import LinkError
from sandbox_policy import syscalls

Rule = tuple[str, str, Sequence[tuple[int, int, int]]]  # Action, call, (argument, mask, value)s.


def assemble(refuse: int, rules: Iterable[Rule]) -> bytes:
    """A call that no rule matches meets `refuse`, one of libseccomp's actions."""
    lib = libseccomp()
    program = lib.SyscallFilter(refuse)
    program.set_attr(lib.Attr.ACT_BADARCH, refuse)
    program.set_attr(lib.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.
    actions = {"allow": lib.ALLOW, "absent": lib.ERRNO(errno.ENOSYS)}
    actions["unsupported"] = lib.ERRNO(errno.EPROTONOSUPPORT)
    for action, name, matches in rules:
        if (call := number(name)) is not None:
            arguments = (lib.Arg(index, lib.MASKED_EQ, *bits) for index, *bits in matches)
            program.add_rule(actions[action], call, *arguments)
    with open(memfd_create("seccomp"), "rb", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


@functools.cache
def libseccomp() -> Any:
    # The argument checks assume a 64-bit ABI with no multiplexed calls and clone's flags first.
    if (machine := os.uname().machine) not in ("x86_64", "aarch64"):
        raise LinkError(f"there is no seccomp filter for {machine}", "use x86_64 or aarch64")
    spec = importlib.util.find_spec("pyseccomp")
    if spec is None or spec.loader is None:
        raise LinkError("the pyseccomp package is missing", "reinstall sandbox-gateway")
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_without_search}
    try:
        spec.loader.exec_module(module)
    except (OSError, RuntimeError) as error:
        raise LinkError(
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
