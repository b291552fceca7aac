"""What `process.user: root` may do that another command may not."""

from typing import Any

from sandbox_policy import syscalls
from sandbox_policy.sealed import Policy, Process
from sandbox_runner.plan.filter import Rule

# By their numbers in capabilities(7). Each counts only for ids that the sandbox's namespace maps.
CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
}
_SYS_CHROOT = 18
# su and sudo do without the audit socket, unless the error is EPERM: all that gVisor would give.
NO_AUDIT = Rule("unsupported", "socket", [(0, 0xFFFFFFFF, 16), (2, 0xFFFFFFFF, 9)])


def capabilities(process: Process) -> list[int]:
    """A policy that allows `chroot` means the call to work."""
    return [*CAPABILITIES.values(), *([_SYS_CHROOT] if "chroot" in process.allow_syscalls else [])]


def set_id_rules(policy: Policy) -> list[Rule]:
    """What a guest's filters allow besides the usual.

    We cannot look at the file behind a guest's `chmod`. So a mode may be setuid there only if no
    path of the host's is writable at all.
    """
    files = policy.filesystem
    writes = files.write or files.home or any(mount.write for mount in files.mounts)
    if writes or not policy.process.root or policy.runtime == "namespaces":
        return []
    names = syscalls.FILE_MODES.keys() - policy.process.deny_syscalls
    return [Rule("allow", name) for name in sorted(names)]


def aim_probes(policy: Policy, chosen: dict[str, Any]) -> None:
    """Point the probes at the boundary that remains."""
    chosen["privilege"]["capabilities"] = capabilities(policy.process)
    if set_id_rules(policy):
        chosen["syscall"].remove("setuid mode")
    if policy.runtime == "gvisor":  # Its /dev is in the guest's memory, and cannot be read-only.
        chosen["write"] = ["/proc" if path == "/dev" else path for path in chosen["write"]]
