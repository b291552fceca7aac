"""Init under `process.user: root`, which can start a command as any user of the image."""

import ctypes
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from sandbox_runner import linux
from sandbox_runner.inside import init

if TYPE_CHECKING:
    from sandbox_runner.inside.messages import Spawn

_PR_GET_PDEATHSIG = 2
_LARGEST_TABLE = 4 << 20


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    groups: list[int]


class Server(init.Server):
    def on_spawn(self, message: "Spawn", fds: list[int]) -> None:
        with ExitStack() as acting:
            if "user" in message:
                try:
                    account = look_up(message["user"])
                    acting.enter_context(_acting_as(account))
                except (OSError, OverflowError):
                    self._exited(
                        message["id"], errno=errno.ESRCH, stage="user", user=message["user"]
                    )
                    return
                own = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
                message["env"] = own | message["env"]
            super().on_spawn(message, fds)


def look_up(user: str) -> Account:
    """By name, or else by uid. Not through the C library, which would load the image's code."""
    rows = [row for row in _table("/etc/passwd", 7) if row[3].isdecimal()]
    named = [row for row in rows if row[0] == user] or [row for row in rows if row[2] == user]
    if not named:
        raise OSError(errno.ESRCH, "no such user")
    name, _, uid, gid, _, home, _ = named[0]
    groups = [int(row[2]) for row in _table("/etc/group", 4) if name in row[3].split(",")]
    return Account(name, int(uid), int(gid), home or "/", sorted({int(gid), *groups}))


def _table(path: str, width: int) -> list[list[str]]:
    """The command writes these files, and may have left anything in their place."""
    with linux.closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "not a file")
        text = os.fsdecode(os.read(fd, _LARGEST_TABLE))
    rows = (line.strip().split(":") for line in text.split("\n"))
    return [row for row in rows if len(row) == width and row[2].isdecimal() and len(row[2]) < 10]


@contextmanager
def _acting_as(account: Account) -> Iterator[None]:
    """Only the saved ids stay root's. An exec overwrites those, and so ends every capability."""
    death = ctypes.c_int()
    linux.call("prctl", _PR_GET_PDEATHSIG, ctypes.byref(death), 0, 0, 0)
    try:
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, 0)
        os.setresuid(account.uid, account.uid, 0)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups([])
        # The kernel resets these two at each change of user.
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        linux.prctl(linux.PR_SET_PDEATHSIG, death.value)
