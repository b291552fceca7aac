"""`chmod` to a setuid or setgid mode under `process.user: root`: in the image, and never outside.

Packages ship such programs. `no_new_privs` leaves the bits without effect inside, but in a grant
they would work for the host. A filter cannot tell the two places apart, so the call comes here, and
we change the very file that we looked at.
"""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from sandbox_policy import syscalls
from sandbox_runner import linux
from sandbox_runner.host.refusals import Referee
from sandbox_runner.host.setgid import open_target
from sandbox_runner.host.stand_in import join_user
from sandbox_runner.plan.filter import CHMODS
from sandbox_runner.plan.root import CAPABILITIES

if TYPE_CHECKING:
    from sandbox_runner.host.files import Files

_REFUSED = 255  # No errno.


class RootReferee(Referee):
    def __init__(self, files: "Files") -> None:
        super().__init__(files.policy.process)
        self._files = files

    def stand_in(
        self, name: str, arguments: Sequence[int], pid: int, waits: Callable[[], bool]
    ) -> int | None:
        if name not in CHMODS or self.probing:
            return None
        inside = self._files.inside()
        # Only a process with one thread can join a namespace.
        if (child := os.fork()) == 0:
            code = _REFUSED
            try:
                code = _chmod(name, arguments, pid, waits, inside)
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return code if 0 <= code < _REFUSED else None


def _chmod(
    name: str, arguments: Sequence[int], pid: int, waits: Callable[[], bool], inside: Sequence[int]
) -> int:
    """In a process that ends with the call, and so closes nothing."""
    scratch, _, user, mount = inside
    proc = os.open("/proc", os.O_PATH)
    task = os.open(str(pid), os.O_PATH, dir_fd=proc)
    if not waits():
        return _REFUSED
    join_user(user)
    linux.call("setns", mount, 0)
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    os.fchdir(proc)
    try:
        target = open_target(name, arguments, task, lambda fd: fd)
    except OSError as error:
        return error.errno or _REFUSED
    mode, found = arguments[syscalls.FILE_MODES[name][0]] & 0o7777, os.fstat(target)
    # By mount, as the files of one overlay can differ in their device.
    mounts = {_fields(f"self/fdinfo/{fd}")["mnt_id"][0] for fd in (target, os.open("/", os.O_PATH))}
    private = len(mounts) == 1 or found.st_dev == os.fstat(scratch).st_dev
    if not private and (mode & stat.S_ISUID or not stat.S_ISDIR(found.st_mode)):
        return _REFUSED
    caller = _fields("status", task)
    if not int(caller["CapEff"][0], 16) >> CAPABILITIES["FOWNER"] & 1:
        uid, gid = int(caller["Uid"][3]), int(caller["Gid"][3])
        if found.st_uid != uid:
            return errno.EPERM
        if str(found.st_gid) not in (str(gid), *caller["Groups"]):
            mode &= ~stat.S_ISGID  # As the kernel would.
    try:
        os.chmod(f"self/fd/{target}", mode)  # A read-only mount refuses us too.
    except OSError as error:
        return error.errno or _REFUSED
    return 0


def _fields(path: str, at: int | None = None) -> dict[str, list[str]]:
    with open(os.open(path, os.O_RDONLY, dir_fd=at), "rb") as file:
        lines = [os.fsdecode(line).partition(":") for line in file]
    return {key: value.split() for key, _, value in lines}
