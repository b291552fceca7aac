"""A root under construction, and how to make room in it without changing a file of the host's.

Mount points are made only in filesystems of our own. Where one is missing from a read-only
directory of the host's, that directory is split: replaced by one of ours with the same entries.
"""

import contextlib
import errno
import os
import stat

from sandbox_runner import linux
from sandbox_runner.inside import mounts
from sandbox_runner.inside.mounts import NODEV, NOSUID, RDONLY, attach, clone, status

ROOT = "root"  # In the stage, which is the working directory.
PLAIN = NOSUID | NODEV
_MOST_TO_SPLIT = 1024
_MOST_TO_READ = 4 << 20


class Scaffold:
    def __init__(self, size: int, absent: set[str]) -> None:
        """`size` is that of the scratch space. `absent` are the paths that will be masked."""
        self._absent = absent
        self._ours: set[int] = set()  # Filesystems in which we may create things.
        self._to_seal: list[int] = []
        self._count = 0

        linux.call("mount", None, "/", None, mounts.MS_REC | mounts.MS_PRIVATE, None)
        # No grant lies under /proc, and a clone of / leaves an unbindable mount out.
        linux.call("mount", "tmpfs", "/proc", "tmpfs", PLAIN, "mode=700")
        linux.call("mount", None, "/proc", None, mounts.MS_UNBINDABLE, None)
        os.chdir("/proc")
        os.mkdir(ROOT)
        self._skeleton("")
        inodes = max(size // 4096, 1024)  # An empty file takes kernel memory, but no block.
        self._scratch = self._stage(
            mounts.create("tmpfs", PLAIN, size=str(size), nr_inodes=str(inodes), mode="755")
        )
        self._private = {os.stat(self._scratch).st_dev}  # Filesystems of private directories.
        self._ours |= self._private
        self._texts = self._stage(mounts.create("tmpfs", PLAIN, mode="755"))

    def put(self, path: str, data: bytes) -> None:
        self._directory(os.path.dirname(path))
        found = find(ROOT + path)
        parent = os.stat(ROOT + os.path.dirname(path)).st_dev
        # Root may edit these, so they go into an image's layer, whose files have another device.
        devices = {parent, found.st_dev} if found and os.getuid() else {parent}
        if found and stat.S_ISREG(found.st_mode) and devices - self._ours:
            self._cover_file(path, data)
        else:
            self._clear(path)
            _write(ROOT + path, data)

    def _stage(self, tree: int) -> str:
        self._count += 1
        os.mkdir(name := str(self._count))
        attach(tree, name)
        return name

    def _mount(self, tree: int, path: str) -> None:
        if stat.S_ISDIR(os.fstat(tree).st_mode):
            self._directory(path, parent=False)
        else:
            self._directory(os.path.dirname(path))
            found = find(ROOT + path)
            if found is None or stat.S_ISDIR(found.st_mode):
                self._clear(path)
                make(ROOT + path, directory=False)
        attach(tree, ROOT + path)

    def _directory(self, path: str, parent: bool = True) -> None:
        """Make `path` a directory that is reached through no link."""
        with contextlib.suppress(PermissionError):
            found = find(ROOT + path)
            if found and stat.S_ISDIR(found.st_mode):
                if parent and not os.access(ROOT + path, os.X_OK):
                    self._skeleton(path)  # Such as /root, on the way to a grant.
                return
        self._directory(os.path.dirname(path))
        self._clear(path)
        os.mkdir(ROOT + path)
        if parent and os.stat(ROOT + path).st_dev in self._private:
            self._skeleton(path)  # A write beside a grant under /tmp must fail, not vanish.

    def _clear(self, path: str) -> None:
        """Make `path` a free name in a filesystem of ours. The host's are never changed."""
        parent = os.path.dirname(path)
        if os.stat(ROOT + parent).st_dev not in self._ours:
            if not os.statvfs(ROOT + parent).f_flag & os.ST_RDONLY:
                raise OSError(errno.ENOENT, "it is missing from a writable directory of the host's")
            self._split(parent, {path})
        elif found := find(ROOT + path):
            remove = os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink
            try:
                remove(ROOT + path)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                linux.call("umount2", ROOT + path, 2 | 8)  # MNT_DETACH, UMOUNT_NOFOLLOW
                remove(ROOT + path)

    def _can_split(self, path: str) -> bool:
        place = ROOT + path
        read_only = os.statvfs(place).f_flag & os.ST_RDONLY
        return bool(read_only and os.access(place, os.R_OK)) and (
            len(os.listdir(place)) <= _MOST_TO_SPLIT
        )

    def _split(self, path: str, omit: set[str]) -> None:
        """Replace a directory by one of ours that shows the same entries, less those in `omit`."""
        with linux.closing(mounts.open_path(ROOT + path, os.O_RDONLY | os.O_DIRECTORY)) as old:
            self._skeleton(path)
            for entry in os.scandir(old):
                child = os.path.join(path, entry.name)
                if child in omit:
                    continue
                if entry.is_symlink() and child not in self._absent:
                    os.symlink(os.readlink(entry.name, dir_fd=old), ROOT + child)
                else:
                    make(ROOT + child, entry.is_dir(follow_symlinks=False))
                    tree = clone(entry.name, old)
                    if not os.fstatvfs(old).f_flag & os.ST_RDONLY:
                        mounts.restrict(tree, RDONLY)
                    attach(tree, ROOT + child)

    def _skeleton(self, path: str) -> None:
        """Mount an empty directory that we can fill, and that the command finds read-only."""
        tree = mounts.create("tmpfs", PLAIN, mode="755")
        self._ours.add(os.fstat(tree).st_dev)
        self._to_seal.append(os.dup(tree))
        attach(tree, ROOT + path)

    def _cover_file(self, path: str, data: bytes) -> None:
        self._count += 1
        _write(text := f"{self._texts}/{self._count}", data)
        attach(mounts.restrict(clone(text), RDONLY), ROOT + path)

    def _read(self, path: str) -> bytes:
        found = find(ROOT + path)
        if found is None or not stat.S_ISREG(found.st_mode):
            return b""
        if found.st_size > _MOST_TO_READ:
            raise OSError(errno.EFBIG, f"{path} has more than 4 MiB")
        with open(mounts.open_path(ROOT + path, os.O_RDONLY), "rb") as file:
            return file.read(_MOST_TO_READ)


def find(path: str) -> os.stat_result | None:
    try:
        return status(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def make(path: str, directory: bool, at: int | None = None) -> None:
    if directory:
        os.mkdir(path, dir_fd=at)
    else:
        os.mknod(path, stat.S_IFREG | 0o444, dir_fd=at)


def _write(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
