"""Play a list of mounts, and make the result the root.

This runs in the sandbox's pid 1: an unprivileged host user, with every capability in its own user
namespace. It works in a private stage, and reaches each target through no link.
"""

import errno
import os
import socket
import stat
from collections.abc import Mapping, Sequence
from typing import Any

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.filesystem import mounts
from sandbox_runner.filesystem.landlock import restrict
from sandbox_runner.filesystem.mounts import NODEV, NOEXEC, NOSUID, RDONLY, Mount, attach, clone

__all__ = ["enter", "guard", "restrict"]

_ROOT = "root"
_STUBS = "/dev/.sandbox"  # What masks are made from.
_PLAIN = NOSUID | NODEV
_MOST_TO_SPLIT = 1024
_DEV_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_PROC_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")
_PROC_BLANK = ("kcore", "keys", "key-users", "timer_list", "sched_debug", "latency_stats")
_FIXES = {
    "proc": "in a container, uncover /proc: --security-opt systempaths=unconfined",
    "overlay": "this needs overlayfs (Linux 5.11, or 5.19 when started by root), a directory with "
    "no mount inside it, and XDG_STATE_HOME on a local disk outside that directory",
}


def enter(message: Mapping[str, Any], fds: Sequence[int], files: Mapping[str, bytes]) -> None:
    """Build the root that `Tree.handoff` described, add `files`, and pivot. Closes `fds`."""
    umask = os.umask(0o022)
    step = Mount("directory", "/")
    try:
        builder = _Builder(message, fds)
        for step in [Mount(*fields) for fields in message["mounts"]]:
            builder.play(step)
        for path, data in {**builder.accounts(message["home"]), **files}.items():
            step = Mount("file", path)
            builder.put(path, data)
        for step in [Mount(*fields) for fields in message["guards"]]:
            builder.play(step)
        step = Mount("directory", "/")
        builder.pivot()
    except OSError as error:
        raise SandboxError(
            f"cannot set up {step.path} in the sandbox ({step.kind}): {error.strerror}",
            _FIXES.get(step.kind, "check that path, then run `sandbox-run --doctor`"),
        ) from None
    finally:
        os.umask(umask)
        for fd in fds:
            os.close(fd)


def guard(step: Mount, root: str = "") -> None:
    """Put one mask, pin or rebind in place. The host's watch calls this too, to restore one."""
    path, stubs = root + step.path, root + _STUBS
    if step.kind == "rebind":
        change = mounts.loosen if step.writable else mounts.restrict
        attach(change(clone(path), RDONLY), path)
    elif step.kind == "pin":
        # The kernel will not rename what is a mount point anywhere in this namespace. So we mount
        # on a hidden copy, and files still move in and out of the real one without EXDEV.
        directory = stat.S_ISDIR(_status(path).st_mode)
        place = f"{stubs}/pins/{os.urandom(8).hex()}"
        _make(place, directory)
        attach(clone(path), place)
        attach(clone(f"{stubs}/{'empty' if directory else 'sealed'}"), place)
    else:
        stub = "sealed" if step.kind == "seal" else "absent"
        if stat.S_ISDIR(_status(path).st_mode):
            stub = "empty"
        attach(mounts.restrict(clone(f"{stubs}/{stub}"), RDONLY), path)


class _Builder:
    def __init__(self, message: Mapping[str, Any], fds: Sequence[int]) -> None:
        self._sources, self._fds = message["sources"], fds
        self._absent = {step[1] for step in message["guards"] if step[0] == "mask"}
        self._ours: set[int] = set()  # Filesystems in which we may create things.
        self._to_seal: list[int] = []
        self._count = 0

        linux.call("mount", None, "/", None, mounts.MS_REC | mounts.MS_PRIVATE, None)
        # No grant lies under /proc, and a clone of / leaves an unbindable mount out.
        linux.call("mount", "tmpfs", "/proc", "tmpfs", _PLAIN, "mode=700")
        linux.call("mount", None, "/proc", None, mounts.MS_UNBINDABLE, None)
        os.chdir("/proc")
        os.mkdir(_ROOT)
        self._skeleton("")
        size = message["scratch"]
        inodes = max(size // 4096, 1024)  # An empty file takes kernel memory, but no block.
        self._scratch = self._stage(
            mounts.create("tmpfs", _PLAIN, size=str(size), nr_inodes=str(inodes), mode="755")
        )
        self._scratch_device = os.stat(self._scratch).st_dev
        self._ours.add(self._scratch_device)
        self._texts = self._stage(mounts.create("tmpfs", _PLAIN, mode="755"))

    def play(self, step: Mount) -> None:
        if step.kind in ("rebind", "pin", "mask", "seal"):
            self._guard(step)
        else:
            getattr(self, f"_play_{step.kind}")(step)

    def accounts(self, home: str) -> dict[str, bytes]:
        """passwd and group: an image's own, if it has them, with our user in front."""
        uid, gid = os.getuid(), os.getgid()
        name = "sandbox" if uid else "root"
        nobody = "nobody:x:65534:65534::/nonexistent:/bin/false"
        shell = "/bin/bash" if os.path.lexists(f"{_ROOT}/usr/bin/bash") else "/bin/sh"
        tables = {
            "/etc/passwd": (
                f"{name}:x:{uid}:{gid}::{home}:{shell}",
                f"root:x:0:0::/root:/bin/sh\n{nobody}",
            ),
            "/etc/group": (f"{name}:x:{gid}:", "root:x:0:\nnogroup:x:65534:"),
        }
        files = {}
        for path, (ours, default) in tables.items():
            lines = (os.fsdecode(self._read(path)) or default).splitlines()
            others = [line for line in lines if not line.startswith(f"{name}:")]
            files[path] = os.fsencode("\n".join([ours, *others, ""]))
        return files

    def put(self, path: str, data: bytes) -> None:
        self._directory(os.path.dirname(path))
        found = _find(_ROOT + path)
        parent = os.stat(_ROOT + os.path.dirname(path)).st_dev
        if found and stat.S_ISREG(found.st_mode) and {found.st_dev, parent} - self._ours:
            self._cover_file(path, data)
        else:
            self._clear(path)
            _write(_ROOT + path, data)

    def pivot(self) -> None:
        scratch = os.open(self._scratch, os.O_RDONLY | os.O_DIRECTORY)
        attach(mounts.restrict(clone(f"{_ROOT}{_STUBS}/empty"), RDONLY), f"{_ROOT}{_STUBS}/pins")
        for fd in self._to_seal:
            os.close(mounts.restrict(fd, RDONLY, recursive=False))
        os.chdir(_ROOT)
        linux.call("pivot_root", ".", ".")
        linux.call("umount2", ".", 2)  # MNT_DETACH: the old root, and the stage with it.
        os.chdir("/")
        # The host cannot open these itself once this process is no longer dumpable.
        back = [scratch, *(os.open(f"/proc/self/ns/{ns}", os.O_RDONLY) for ns in ("user", "mnt"))]
        channel = socket.socket(fileno=self._fds[0])
        socket.send_fds(channel, [b"."], back)
        channel.detach()
        for fd in back:
            os.close(fd)

    def _play_bind(self, step: Mount) -> None:
        flags = RDONLY | NOSUID | NOEXEC if step.kind == "device" else _PLAIN
        tree = mounts.restrict(self._source(step.source), flags | (0 if step.writable else RDONLY))
        self._mount(tree, step.path)

    _play_device = _play_bind

    def _play_overlay(self, step: Mount) -> None:
        lower = [self._stage(self._source(path)) for path in (step.source, *step.above)]
        if step.layer:
            layer = self._stage(self._source(step.layer))
        else:
            layer = f"{self._scratch}/image"
            for name in ("upper", "work"):
                os.makedirs(f"{layer}/{name}")
        options = f"lowerdir={':'.join(lower[::-1])},upperdir={layer}/upper,workdir={layer}/work"
        self._directory(step.path)
        flags = _PLAIN | (0 if step.writable else RDONLY)
        linux.call("mount", "overlay", _ROOT + step.path, "overlay", flags, f"{options},userxattr")
        if step.path == "/":
            self._ours.add(os.stat(_ROOT).st_dev)

    def _play_scratch(self, step: Mount) -> None:
        place = f"{self._scratch}/{step.path.replace('/', '-')}"
        os.mkdir(place)
        if step.source:
            seed = self._stage(self._source(step.source))
            argv = ["cp", "-dR", "--preserve=mode,timestamps,links", f"{seed}/.", place]
            if os.waitpid(os.posix_spawn("/bin/cp", argv, {}), 0)[1]:
                raise SandboxError(
                    f"cannot copy the snapshot's {step.path}", "raise process.limits.scratch"
                )
        os.chmod(place, int(step.text, 8))
        self._mount(clone(place), step.path)

    def _play_proc(self, step: Mount) -> None:
        self._mount(mounts.create("proc", _PLAIN | NOEXEC), step.path)
        for name in _PROC_READ_ONLY:
            self._guard(Mount("rebind", f"{step.path}/{name}"))
        for name in _PROC_BLANK:
            if _find(f"{_ROOT}{step.path}/{name}"):
                self._cover_file(f"{step.path}/{name}", b"")

    def _play_dev(self, step: Mount) -> None:
        self._directory(step.path)
        self._skeleton(step.path)
        for name, target in _DEV_LINKS.items():
            os.symlink(target, f"{_ROOT}/dev/{name}")
        terminals = mounts.create("devpts", NOSUID | NOEXEC, ptmxmode="666", mode="620", max="256")
        self._mount(terminals, "/dev/pts")
        stubs = _ROOT + _STUBS
        os.makedirs(f"{stubs}/empty", 0o555)
        os.mkdir(f"{stubs}/pins")
        os.mknod(f"{stubs}/sealed", stat.S_IFREG)
        os.symlink("/dev/absent/by-policy", f"{stubs}/absent")

    def _play_directory(self, step: Mount) -> None:
        self._directory(step.path)

    def _play_link(self, step: Mount) -> None:
        self._directory(os.path.dirname(step.path))
        if not _find(_ROOT + step.path):
            self._clear(step.path)
            os.symlink(step.text, _ROOT + step.path)

    def _play_shortcut(self, step: Mount) -> None:
        """The home is the command's own, so whatever it has put in the way stays."""
        *parents, name = step.path.split("/")[1:]
        place = _ROOT
        for parent in parents:
            place += f"/{parent}"
            found = _find(place)
            if found is None:
                os.mkdir(place)
            elif not stat.S_ISDIR(found.st_mode):
                return
        if not _find(f"{place}/{name}"):
            os.symlink(step.text, f"{place}/{name}")

    def _play_file(self, step: Mount) -> None:
        self.put(step.path, os.fsencode(step.text))

    def _play_append(self, step: Mount) -> None:
        self.put(step.path, self._read(step.path) + os.fsencode(step.text))

    def _play_cover(self, step: Mount) -> None:
        path = f"{step.path}/{step.source}"
        if os.stat(_ROOT + step.path).st_dev not in self._ours:
            self._split(step.path, {path})
        self.put(path, os.fsencode(step.text))

    def _guard(self, step: Mount) -> None:
        try:
            found = _status(_ROOT + step.path)
        except (FileNotFoundError, NotADirectoryError):
            return  # Under another mask, or gone. If the host brings it back, the watch sees that.
        except PermissionError:
            return  # We have every right that the command could give itself.
        parent = os.path.dirname(step.path)
        if step.kind == "mask" and stat.S_ISDIR(found.st_mode) and self._can_split(parent):
            self._split(parent, self._absent)  # Not even an empty directory is left.
        else:
            guard(step, _ROOT)

    def _source(self, path: str) -> int:
        source = self._sources[path]
        if isinstance(source, int):
            return os.dup(self._fds[source])
        # A descriptor from the host's mount namespace cannot be mounted in ours.
        tree = clone(path)
        status = os.fstat(tree)
        if [status.st_dev, status.st_ino] != list(source):
            raise SandboxError(
                f"{path} was replaced while the sandbox was being built", "try again"
            )
        return tree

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
            found = _find(_ROOT + path)
            if found is None or stat.S_ISDIR(found.st_mode):
                self._clear(path)
                _make(_ROOT + path, directory=False)
        attach(tree, _ROOT + path)

    def _directory(self, path: str, parent: bool = True) -> None:
        """Make `path` a directory that is reached through no link."""
        found = _find(_ROOT + path)
        if found and stat.S_ISDIR(found.st_mode):
            return
        self._directory(os.path.dirname(path))
        self._clear(path)
        os.mkdir(_ROOT + path)
        if parent and os.stat(_ROOT + path).st_dev == self._scratch_device:
            self._skeleton(path)  # A write beside a grant under /tmp must fail, not vanish.

    def _clear(self, path: str) -> None:
        """Make `path` a free name in a filesystem of ours. The host's are never changed."""
        parent = os.path.dirname(path)
        if os.stat(_ROOT + parent).st_dev not in self._ours:
            if not os.statvfs(_ROOT + parent).f_flag & os.ST_RDONLY:
                raise OSError(errno.ENOENT, "it is missing from a writable directory of the host's")
            self._split(parent, {path})
        elif found := _find(_ROOT + path):
            remove = os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink
            try:
                remove(_ROOT + path)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                linux.call("umount2", _ROOT + path, 2 | 8)  # MNT_DETACH, UMOUNT_NOFOLLOW
                remove(_ROOT + path)

    def _can_split(self, path: str) -> bool:
        place = _ROOT + path
        read_only = os.statvfs(place).f_flag & os.ST_RDONLY
        return bool(read_only and os.access(place, os.R_OK)) and (
            len(os.listdir(place)) <= _MOST_TO_SPLIT
        )

    def _split(self, path: str, omit: set[str]) -> None:
        """Replace a directory by one of ours that shows the same entries, less those in `omit`."""
        old = mounts.open_path(_ROOT + path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._skeleton(path)
            for entry in os.scandir(old):
                child = os.path.join(path, entry.name)
                if child in omit:
                    continue
                if entry.is_symlink() and child not in self._absent:
                    os.symlink(os.readlink(entry.name, dir_fd=old), _ROOT + child)
                else:
                    _make(_ROOT + child, entry.is_dir(follow_symlinks=False))
                    tree = clone(entry.name, old)
                    if not os.fstatvfs(old).f_flag & os.ST_RDONLY:
                        mounts.restrict(tree, RDONLY)
                    attach(tree, _ROOT + child)
        finally:
            os.close(old)

    def _skeleton(self, path: str) -> None:
        """Mount an empty directory that we can fill, and that the command finds read-only."""
        tree = mounts.create("tmpfs", _PLAIN, mode="755")
        self._ours.add(os.fstat(tree).st_dev)
        self._to_seal.append(os.dup(tree))
        attach(tree, _ROOT + path)

    def _cover_file(self, path: str, data: bytes) -> None:
        self._count += 1
        _write(text := f"{self._texts}/{self._count}", data)
        attach(mounts.restrict(clone(text), RDONLY), _ROOT + path)

    def _read(self, path: str) -> bytes:
        found = _find(_ROOT + path)
        if found is None or not stat.S_ISREG(found.st_mode):
            return b""
        with open(mounts.open_path(_ROOT + path, os.O_RDONLY), "rb") as file:
            return file.read(1 << 20)


def _status(path: str) -> os.stat_result:
    fd = mounts.open_path(path)
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def _find(path: str) -> os.stat_result | None:
    try:
        return _status(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def _make(path: str, directory: bool) -> None:
    if directory:
        os.mkdir(path)
    else:
        os.mknod(path, stat.S_IFREG | 0o444)


def _write(path: str, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
