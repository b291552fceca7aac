"""Compile the seccomp allowlist with libseccomp, for init to install."""

import errno
from collections.abc import Sequence
from functools import lru_cache

from sandbox_gateway.link.bpf import assemble
from sandbox_policy.sealed import Process
from sandbox_runner.host.syscall_names import libseccomp
from sandbox_runner.plan.filter import Rule, rules


def compile_filter(process: Process, *, notify: bool = True, more: Sequence[Rule] = ()) -> bytes:
    """A refused call waits for the listener's holder, or with `notify` off fails with EPERM."""
    return _compile(process, notify, more) if more else _remembered(process, notify, ())


def _compile(process: Process, notify: bool, more: Sequence[Rule]) -> bytes:
    lib = libseccomp()
    refuse = lib.NOTIFY if notify else lib.ERRNO(errno.EPERM)
    return assemble(refuse, (*more, *rules(process)))


_remembered = lru_cache(16)(_compile)  # A harness makes thousands of sandboxes alike.
