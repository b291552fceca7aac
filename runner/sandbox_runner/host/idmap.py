"""Sources for a run that root starts.

Its command is an unprivileged host user. An idmapped mount shows that user as the owner of a grant,
and stores what it creates under the real owner.
"""

import contextlib
import ctypes
import os
import stat

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside import mounts

Ids = tuple[int, int]

_CLONE_VM, _CLONE_VFORK, _WAIT_ALL = 0x100, 0x4000, 0x40000000
_ID_COUNT = 0xFFFFFFFF


class Mapper:
    def __init__(self, host: Ids, opened: contextlib.ExitStack, root: bool) -> None:
        """With `root`, the sandbox has a range of ids from `host` on."""
        self._host, self._opened, self._count = host, opened, 65536 if root else 1
        self._namespaces: dict[Ids, int] = {}

    def own(self, tree: int, path: str, required: bool) -> None:
        """Make the sandbox's user the owner of the detached `tree`."""
        status = os.fstat(tree)
        owner = status.st_uid, status.st_gid
        if 0 <= owner[0] - self._host[0] < self._count:
            return  # An image or a layer, stored with the sandbox's ids.
        try:
            if owner not in self._namespaces:
                self._namespaces[owner] = _namespace(owner, self._host, self._count)
                self._opened.callback(os.close, self._namespaces[owner])
            mounts.restrict(tree, mounts.IDMAP, userns=self._namespaces[owner])
        except OSError as error:
            if required:
                raise SandboxError(
                    f"started by root, a sandbox needs an idmapped mount of {path}, "
                    f"and its filesystem takes none ({error.strerror})",
                    "run as the user who owns it (`runuser -u NAME -- sandbox-run ...`), "
                    "or move it to ext4, XFS or Btrfs",
                ) from None

    def device(self, path: str, run_dir: str) -> int:
        """A mount of the device at `path` that the sandbox's user may open."""
        status = os.stat(path)
        if status.st_mode & 0o006 == 0o006:
            return mounts.clone(path)
        node = os.path.join(os.path.realpath(run_dir), f"device-{os.urandom(4).hex()}")
        os.mknod(node, stat.S_IFCHR | 0o600, status.st_rdev)
        os.chown(node, *self._host)
        return mounts.loosen(mounts.clone(node), mounts.NODEV)


def _namespace(owner: Ids, host: Ids, count: int) -> int:
    """A user namespace that maps `owner` to `host`, and ids not the sandbox's to themselves."""
    # The child only calls getpid, so nothing is copied and no process can be left behind. Its
    # namespace lasts until it is reaped.
    stack = ctypes.create_string_buffer(1 << 16)
    flags = linux.CLONE_NEWUSER | _CLONE_VM | _CLONE_VFORK
    top = (ctypes.addressof(stack) + len(stack)) & ~15
    pid = linux.call("clone", linux.libc.getpid, top, flags, None)
    try:
        for name, disk, seen in zip(("uid_map", "gid_map"), owner, host, strict=True):
            low, high = sorted(((disk, disk + 1), (seen, seen + count)))
            spans = ((0, low[0]), (low[1], high[0]), (high[1], _ID_COUNT))
            rest = "".join(f"{at} {at} {end - at}\n" for at, end in spans if end > at)
            try:
                linux.write(f"/proc/{pid}/{name}", f"{disk} {seen} 1\n{rest}")
            except PermissionError:  # In a container, not every id is ours to map.
                linux.write(f"/proc/{pid}/{name}", f"{disk} {seen} 1\n")
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    finally:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, _WAIT_ALL)
