"""Compile the seccomp allowlist with libseccomp, for init to install."""

import errno
from collections.abc import Sequence

from sandbox_certs.memfd import memfd_create
from sandbox_policy.sealed import Process
from sandbox_runner.host.syscall_names import libseccomp, number
from sandbox_runner.plan.filter import Rule, rules


def compile_filter(process: Process, *, notify: bool = True, more: Sequence[Rule] = ()) -> bytes:
    """A refused call waits for the listener's holder, or with `notify` off fails with EPERM."""
    lib = libseccomp()
    refuse = lib.NOTIFY if notify else lib.ERRNO(errno.EPERM)
    program = lib.SyscallFilter(refuse)
    program.set_attr(lib.Attr.ACT_BADARCH, refuse)
    program.set_attr(lib.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.
    actions = {"allow": lib.ALLOW, "absent": lib.ERRNO(errno.ENOSYS)}
    actions["unsupported"] = lib.ERRNO(errno.EPROTONOSUPPORT)
    for action, name, matches in (*more, *rules(process)):
        if (call := number(name)) is not None:
            arguments = (lib.Arg(index, lib.MASKED_EQ, *bits) for index, *bits in matches)
            program.add_rule(actions[action], call, *arguments)
    with open(memfd_create("seccomp"), "rb", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()
