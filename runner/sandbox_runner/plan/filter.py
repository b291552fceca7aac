"""The seccomp allowlist, as data. A call that no rule matches is refused."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from sandbox_policy import syscalls
from sandbox_policy.sealed import Process

_Match = tuple[int, int, int]  # Argument, mask, value.

_NEW_LISTENER = 1 << 3
_INT = 0xFFFFFFFF  # The kernel reads an `int` argument from the low half of its register.
_CREATES = 0o100 | 0o20000000  # O_CREAT and O_TMPFILE's own bit.
_CLONE_NEWTIME = 0x80  # Only for unshare: in clone, this bit is part of the exit signal.
_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_STREAM, _DGRAM, _TCP, _UDP = 1, 2, 6, 17
# PER_LINUX, PER_LINUX32, UNAME26, ADDR_NO_RANDOMIZE (sanitizers ask for it), and the query.
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0x40000, _INT)
CHMODS = ("chmod", "fchmod", "fchmodat", "fchmodat2")


class Rule(NamedTuple):
    # The last two fail with ENOSYS and EPROTONOSUPPORT, and are not reported.
    action: Literal["allow", "absent", "unsupported"]
    call: str
    matches: Sequence[_Match] = ()


def rules(process: Process) -> list[Rule]:
    allowed, denied = syscalls.ALLOWED, set()
    if process.allow_syscalls or process.deny_syscalls:
        from sandbox_policy import listable  # noqa: PLC0415

        # Checked again, as a sealed policy need not have come from the loader.
        allowed = allowed.union(map(listable.allowable, process.allow_syscalls))
        denied = set(map(listable.deniable, process.deny_syscalls))
    if process.debug:
        allowed |= syscalls.TRACING
    # Each login through PAM asks for a keyring, and does without.
    absent = syscalls.PROBED | ({"keyctl"} if process.root else set())
    every = [
        *(Rule("allow", name) for name in sorted(allowed)),
        *(Rule("absent", name) for name in sorted(absent - allowed)),
        *(Rule("allow", name, matches) for name, matches in _checked()),
    ]
    return [rule for rule in every if rule.call not in denied]


def allows_arguments(name: str, arguments: Sequence[int]) -> bool:
    """Whether the built-in filter lets a call with checked arguments through."""
    return any(
        checked == name and all(arguments[index] & mask == value for index, mask, value in matches)
        for checked, matches in _checked()
    )


def asks_for_setgid(name: str | None, arguments: Sequence[int]) -> bool:
    """Whether this is a chmod to a mode that is setgid, and not setuid."""
    return name in CHMODS and arguments[syscalls.FILE_MODES[name][0]] & 0o6000 == 0o2000


def _checked() -> Iterator[tuple[str, list[_Match]]]:
    """Each way in which a call with checked arguments is allowed."""
    for name, (mode, flags) in syscalls.FILE_MODES.items():
        yield name, [(mode, 0o6000, 0)]
        if flags is not None:
            yield name, [(flags, _CREATES, 0)]
    yield "clone", [(0, syscalls.NEW_NAMESPACES, 0)]
    yield "unshare", [(0, syscalls.NEW_NAMESPACES | _CLONE_NEWTIME, 0)]
    # A command may narrow its own filter. With a listener it could overrule ours once the
    # supervisor is gone.
    yield "seccomp", [(1, _NEW_LISTENER, 0)]
    for persona in _PERSONALITIES:
        yield "personality", [(0, _INT, persona)]
    for mask, value in all_but(syscalls.TERMINAL_IOCTLS):
        yield "ioctl", [(1, mask, value)]
    yield "socketpair", [(0, _INT, _UNIX)]
    yield "socket", [(0, _INT, _UNIX)]
    yield "socket", [(0, _INT, _NETLINK), (2, _INT, 0)]
    for family in (_INET, _INET6):
        for kind, protocol in ((_STREAM, 0), (_STREAM, _TCP), (_DGRAM, 0), (_DGRAM, _UDP)):
            yield "socket", [(0, _INT, family), (1, 0xF, kind), (2, _INT, protocol)]


def all_but(values: Iterable[int]) -> list[tuple[int, int]]:
    """(mask, value) pairs that together match every 32-bit number but `values`.

    libseccomp has "masked equal" and no "masked not equal", and a plain "not equal" would read the
    upper half of the register, which the kernel ignores.
    """
    pairs: list[tuple[int, int]] = []
    for bit in range(32):
        mask = _INT >> bit << bit
        taken = {value & mask for value in values}
        pairs += [(mask, other) for other in sorted({t ^ 1 << bit for t in taken} - taken)]
    return pairs
