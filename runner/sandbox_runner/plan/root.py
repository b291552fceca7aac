"""What `process.user: root` may do that another command may not."""

from sandbox_policy.sealed import Process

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


def capabilities(process: Process) -> list[int]:
    """A policy that allows `chroot` means the call to work."""
    return [*CAPABILITIES.values(), *([_SYS_CHROOT] if "chroot" in process.allow_syscalls else [])]
