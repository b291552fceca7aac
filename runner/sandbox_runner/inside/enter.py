"""Play a list of mounts, and make the result the root.

This runs in the sandbox's pid 1: an unprivileged host user, with every capability in its own user
namespace.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside import mounts, steps
from sandbox_runner.inside.mounts import DEV_LINKS, NOEXEC, NOSUID, RDONLY, attach, clone, status
from sandbox_runner.inside.scaffold import PLAIN, ROOT, Scaffold, find, make
from sandbox_runner.plan.mounts import RESTORABLE, Mount

_STUBS = "/dev/.sandbox"  # What masks are made from.
_BROWSER_TRUST = "/etc/pki/nssdb/cert9.db"  # Chromium reads it only from the home, and writes it.
_PROC_BLANK = ("kcore", "keys", "key-users", "timer_list", "sched_debug", "latency_stats")
_FIXES = {
    "proc": "in a container, uncover /proc: --security-opt systempaths=unconfined",
    "overlay": "this needs overlayfs (Linux 5.11, or 5.19 when started by root), a directory with "
    "no mount inside it, and XDG_STATE_HOME on a local disk outside that directory",
}


def unshare() -> None:
    """Call this once in the run's cgroup, which then becomes the cgroup namespace's root."""
    with steps.step("create the mount, ipc, uts and cgroup namespaces"):
        others = linux.CLONE_NEWIPC | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP
        linux.unshare(linux.CLONE_NEWNS | others)


def enter(message: Mapping[str, Any], fds: Sequence[int], files: Mapping[str, bytes]) -> None:
    """Build the root that `Tree.handoff` described, add `files`, and pivot. Closes `fds`."""
    umask = os.umask(0o022)
    step = Mount("directory", "/")
    try:
        builder = _Builder(message, fds)
        for step in [Mount(*fields) for fields in message["mounts"]]:
            builder.play(step)
        host = os.open("/", os.O_PATH)
        os.chroot(".")  # A link swapped into a grant from now on leads nowhere on the host.
        if _BROWSER_TRUST in files and message["private_home"]:
            _copy_to_home(f"{message['home']}/.pki/nssdb/cert9.db", files[_BROWSER_TRUST])
        for path, data in {**builder.accounts(message["home"]), **files}.items():
            step = Mount("file", path)
            builder.put(path, data)
        for step in [Mount(*fields) for fields in message["guards"]]:
            builder.play(step)
        step = Mount("directory", "/")
        builder.pivot(host)
    except OSError as error:
        raise SandboxError(
            f"cannot set up {step.path} in the sandbox ({step.kind}): {error.strerror}",
            _FIXES.get(step.kind, "check that path, then run `sandbox-run --doctor`"),
        ) from None
    finally:
        os.umask(umask)
        for fd in fds:
            os.close(fd)


def guard(step: Mount, pins: int, root: str = "") -> None:
    """Put one restorable step in place. The host's watch calls this too, to restore one."""
    path, stubs = root + step.path, root + _STUBS
    if step.kind == "rebind":
        change = mounts.loosen if step.writable else mounts.restrict
        attach(change(clone(path), RDONLY), path)
    elif step.kind == "pin":
        # The kernel will not rename what is a mount point anywhere in this namespace. So we mount
        # on a hidden copy, and files still move in and out of the real one without EXDEV.
        directory = stat.S_ISDIR(status(path).st_mode)
        make(place := os.urandom(8).hex(), directory, pins)
        attach(clone(path), place, pins)
        attach(clone(f"{stubs}/{'empty' if directory else 'sealed'}"), place, pins)
    elif step.kind == "show":
        attach(clone(root + step.source), path)
    elif step.kind == "detour":
        os.symlink(step.text, place := os.urandom(8).hex(), dir_fd=pins)
        attach(mounts.restrict(clone(place, pins), RDONLY), path)
    else:
        stub = "sealed" if step.kind == "seal" else "absent"
        if stat.S_ISDIR(status(path).st_mode):
            stub = "empty"
        attach(mounts.restrict(clone(f"{stubs}/{stub}"), RDONLY), path)


class _Builder(Scaffold):
    def __init__(self, message: Mapping[str, Any], fds: Sequence[int]) -> None:
        self._sources, self._fds = message["sources"], fds
        absent = {step[1] for step in message["guards"] if step[0] == "mask"}
        super().__init__(message["scratch"], absent)

    def play(self, step: Mount) -> None:
        if step.kind == "show":  # Unlike a guard, it may need a place made for it.
            self._mount(clone(ROOT + step.source), step.path)
        elif step.kind in RESTORABLE:
            self._guard(step)
        else:
            getattr(self, f"_play_{step.kind}")(step)

    def accounts(self, home: str) -> dict[str, bytes]:
        """passwd and group: an image's own, if it has them, with our user in front."""
        uid, gid = os.getuid(), os.getgid()
        name = "sandbox" if uid else "root"
        nobody = "nobody:x:65534:65534::/nonexistent:/bin/false"
        shell = "/bin/bash" if os.path.lexists(f"{ROOT}/usr/bin/bash") else "/bin/sh"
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
            if uid or others == lines or not self._read(path):  # Or the image has its root.
                files[path] = os.fsencode("\n".join([ours, *others, ""]))
        return files

    def pivot(self, host: int) -> None:
        scratch = os.open(self._scratch, os.O_RDONLY | os.O_DIRECTORY)
        attach(mounts.restrict(clone(f"{ROOT}{_STUBS}/empty"), RDONLY), f"{ROOT}{_STUBS}/pins")
        for fd in self._to_seal:
            os.close(mounts.restrict(fd, RDONLY, recursive=False))
        root = os.open(ROOT, os.O_PATH)
        os.fchdir(host)
        os.chroot(".")
        os.fchdir(root)
        os.close(host)
        os.close(root)
        linux.call("pivot_root", ".", ".")
        linux.call("umount2", ".", 2)  # MNT_DETACH: the old root, and the stage with it.
        os.chdir("/")
        # The host cannot open these itself once this process is no longer dumpable.
        back = [scratch, self._pins]
        back += [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("user", "mnt")]
        channel = socket.socket(fileno=self._fds[0])
        socket.send_fds(channel, [b"."], back)
        channel.detach()
        for fd in back:
            os.close(fd)

    def _play_bind(self, step: Mount) -> None:
        flags = RDONLY | NOSUID | NOEXEC if step.kind == "device" else PLAIN
        tree = mounts.restrict(self._source(step.source), flags | (0 if step.writable else RDONLY))
        self._mount(tree, step.path)

    _play_device = _play_bind

    def _play_overlay(self, step: Mount) -> None:
        lower = [self._stage(self._source(path)) for path in (step.source, *step.above) if path]
        if step.layer:
            layer = self._stage(self._source(step.layer))
        else:
            layer = f"{self._disk if step.on_disk else self._scratch}/{step.path.replace('/', '-')}"
            for name in ("upper", "work", "empty"):
                os.makedirs(f"{layer}/{name}")
            lower = lower or [f"{layer}/empty"]
        options = f"lowerdir={':'.join(lower[::-1])},upperdir={layer}/upper,workdir={layer}/work"
        options += ",volatile" * step.on_disk  # Nothing waits for a disk that ends with the run.
        self._directory(step.path)
        flags = PLAIN | (0 if step.writable else RDONLY)
        linux.call("mount", "overlay", ROOT + step.path, "overlay", flags, f"{options},userxattr")
        if step.path == "/" or step.kind == "scratch":
            self._ours.add(os.stat(ROOT + step.path).st_dev)

    def _play_disk(self, step: Mount) -> None:
        self._disk = self._stage(self._source(step.source))

    def _play_scratch(self, step: Mount) -> None:
        if step.above or step.on_disk:  # As a layer, a disk has a device that is not the host's.
            self._play_overlay(step)
            self._private.add(os.stat(ROOT + step.path).st_dev)
            os.chmod(ROOT + step.path, int(step.text, 8))
            return
        place = f"{self._scratch}/{step.path.replace('/', '-')}"
        os.mkdir(place)
        if step.source:
            seed = self._stage(self._source(step.source))
            kept = "mode,timestamps,links" + ("" if os.getuid() else ",ownership")
            argv = ["cp", "-dR", f"--preserve={kept}", f"{seed}/.", place]
            if os.waitpid(os.posix_spawn("/bin/cp", argv, {}), 0)[1]:
                raise SandboxError(
                    f"cannot copy the snapshot's {step.path}", "raise process.limits.scratch"
                )
        os.chmod(place, int(step.text, 8))
        self._mount(clone(place), step.path)

    def _play_proc(self, step: Mount) -> None:
        self._mount(mounts.create("proc", PLAIN | NOEXEC), step.path)
        for name in mounts.PROC_READ_ONLY:
            self._guard(Mount("rebind", f"{step.path}/{name}"))
        for name in _PROC_BLANK:
            if find(f"{ROOT}{step.path}/{name}"):
                self._cover_file(f"{step.path}/{name}", b"")

    def _play_dev(self, step: Mount) -> None:
        self._directory(step.path)
        self._skeleton(step.path)
        for name, target in DEV_LINKS.items():
            os.symlink(target, f"{ROOT}/dev/{name}")
        terminals = mounts.create("devpts", NOSUID | NOEXEC, ptmxmode="666", mode="620", max="256")
        self._mount(terminals, "/dev/pts")
        stubs = ROOT + _STUBS
        os.makedirs(f"{stubs}/empty", 0o555)
        self._pins = mounts.create("tmpfs", PLAIN, mode="755")
        self._mount(os.dup(self._pins), f"{_STUBS}/pins")
        os.mknod(f"{stubs}/sealed", stat.S_IFREG)
        os.symlink("/dev/absent/by-policy", f"{stubs}/absent")

    def _play_cgroup(self, step: Mount) -> None:
        self._directory(step.path)
        kind, flags = "cgroup" if step.text else "cgroup2", RDONLY | PLAIN | NOEXEC
        with contextlib.suppress(OSError):  # It only shows the caps, which hold all the same.
            linux.call("mount", kind, ROOT + step.path, kind, flags, step.text)

    def _play_blank(self, step: Mount) -> None:
        self._skeleton(step.path)

    def _play_directory(self, step: Mount) -> None:
        self._directory(step.path)

    def _play_link(self, step: Mount) -> None:
        self._directory(os.path.dirname(step.path))
        if not find(ROOT + step.path):
            self._clear(step.path)
            os.symlink(step.text, ROOT + step.path)

    def _play_shortcut(self, step: Mount) -> None:
        with contextlib.suppress(OSError), _in_home(step.path) as (parent, name):
            os.symlink(step.text, name, dir_fd=parent)

    def _play_file(self, step: Mount) -> None:
        self.put(step.path, os.fsencode(step.text))

    def _play_program(self, step: Mount) -> None:
        self._play_file(step)
        os.chmod(ROOT + step.path, 0o555)

    def _play_append(self, step: Mount) -> None:
        self.put(step.path, self._read(step.path) + os.fsencode(step.text))

    def _play_cover(self, step: Mount) -> None:
        path = f"{step.path}/{step.source}"
        if os.stat(ROOT + step.path).st_dev not in self._ours:
            self._split(step.path, {path})
        self.put(path, os.fsencode(step.text))

    def _guard(self, step: Mount) -> None:
        try:
            found = status(ROOT + step.path)
        except (FileNotFoundError, NotADirectoryError):
            return  # Under another mask, or gone. If the host brings it back, the watch sees that.
        except PermissionError:
            return  # We have every right that the command could give itself.
        parent = os.path.dirname(step.path)
        if step.kind == "mask" and stat.S_ISDIR(found.st_mode) and self._can_split(parent):
            self._split(parent, self._absent)  # Not even an empty directory is left.
        else:
            guard(step, self._pins, ROOT)

    def _source(self, path: str) -> int:
        source = self._sources[path]
        if isinstance(source, int):
            return os.dup(self._fds[source])
        # A descriptor from the host's mount namespace cannot be mounted in ours.
        tree = clone(path)
        found = os.fstat(tree)
        if [found.st_dev, found.st_ino] != list(source):
            raise SandboxError(
                f"{path} was replaced while the sandbox was being built", "try again"
            )
        return tree


@contextlib.contextmanager
def _in_home(path: str) -> Iterator[tuple[int, str]]:
    """The parent of `path`, and its name. What the command has put in the way is an OSError.

    A persistent home may be in use by another sandbox, so each step starts from a descriptor.
    """
    *parents, name = path.split("/")[1:]
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, fd := mounts.open_path(ROOT))
        for parent in parents:
            with contextlib.suppress(FileExistsError):
                os.mkdir(parent, dir_fd=fd)
            fd = mounts.open_path(parent, os.O_PATH | os.O_DIRECTORY, fd)
            opened.callback(os.close, fd)
        yield fd, name


def _copy_to_home(path: str, data: bytes) -> None:
    with contextlib.suppress(OSError), _in_home(path) as (parent, name):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(fd, "wb") as file:
            file.write(data)
