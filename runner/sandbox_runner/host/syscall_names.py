"""System call names and numbers, through libseccomp."""

from typing import Any

from sandbox_gateway.link import bpf
from sandbox_gateway.link.wire import LinkError
from sandbox_policy import syscalls
from sandbox_runner.errors import SandboxError

number = bpf.number


def libseccomp() -> Any:
    try:
        return bpf.libseccomp()
    except LinkError as error:
        raise SandboxError(error.cause, error.fix) from None


def name_of(call: int, arch: int = 0) -> str | None:
    """None if the call is newer than both libseccomp and our tables."""
    try:
        return str(libseccomp().resolve_syscall(arch, call).decode()) if call >= 0 else None
    except ValueError:
        return next((name for name, known in syscalls.NUMBERS.items() if known == call), None)
