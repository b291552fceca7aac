"""Pid 1 of the VM, started from the initramfs: bring up the devices, mount the files, run init."""

import contextlib
import os
import select
import socket
import stat
import time
from collections.abc import Collection, Sequence
from functools import partial

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.inside import mounts, notifications, processes
from sandbox_runner.inside.mounts import NODEV, NOEXEC, NOSUID, RDONLY
from sandbox_runner.runtimes.guest.boot import CGROUP, Guest, mount
from sandbox_runner.runtimes.guest.layout import ROOT, Part
from sandbox_runner.runtimes.microvm import network
from sandbox_runner.runtimes.microvm.copyback import Changes

_PR_SET_SECUREBITS, _NO_SETUID_FIXUP = 28, 1 << 2
_SHARE = "trans=virtio,version=9p2000.L,msize=512000,access=client,cache="
_SETTINGS = {"net/ipv4/ip_unprivileged_port_start": 0, "kernel/printk": 3}


def main() -> None:
    mount("proc", "/proc")
    mount("devtmpfs", "/dev")
    for name in sorted(os.listdir("/modules")):
        with open(f"/modules/{name}", "rb") as file:
            code = file.read()
        linux.call("init_module", code, len(code), "")
        os.unlink(file.name)
    for name, value in _SETTINGS.items():
        linux.write(f"/proc/sys/{name}", value)
    network.join(os.environ["ADDRESS"])
    stream = socket.socket()
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream.connect((network.OUTER_ADDRESS.encode(), network.PORT))
    files = wire.receive(stream)[0]
    guest = Guest(stream.fileno())

    parts = [Part(*fields) for fields in files["parts"]]
    _mount_files(parts, files["on_image"], guest.plan)
    changes = _guard_image(parts, files["pins"]) if files["on_image"] else None
    _make_cgroup(guest.plan)
    listener = guest.start_init(partial(_become, guest.plan))
    guest.serve(partial(_answer, guest, changes), [partial(_refer, guest, listener)])


def _mount_files(parts: Sequence[Part], on_image: bool, plan: wire.Message) -> None:
    if on_image:
        mount("ext4", "/disk", NOSUID | NODEV, "noinit_itable", "/dev/vda")
        with contextlib.suppress(OSError):
            os.rmdir("/disk/lost+found")
        sources = {"cached": "/disk", "live": "/disk"}
    else:
        mount("9p", "/cached", RDONLY | NOSUID | NODEV, f"{_SHARE}loose", "cached")
        mount("9p", "/live", NOSUID | NODEV, f"{_SHARE}mmap", "live")
        sources = {"cached": "/cached", "live": "/live"}
    size = plan["scratch"]
    mount("tmpfs", "/scratch", NOSUID | NODEV, f"size={size},nr_inodes={max(size // 4096, 1024)}")
    os.mkdir(ROOT)
    mounted = {part.path for part in parts}
    for number, part in enumerate(parts):
        if part.kind == "scratch":
            source = f"/scratch/{number}"
            _copy(sources["live"], part.path, source, mounted - {part.path}, plan)
        else:
            source = sources[part.kind] + part.path
        # By descriptor, since a mask is a mount on a dangling link.
        copy = mounts.restrict(mounts.clone(source), 0 if part.writable else RDONLY)
        mounts.attach(copy, ROOT + part.path)
        if part.path == "/":
            mount("tmpfs", f"{ROOT}/dev", NOSUID, "size=4096")
            mount("devpts", f"{ROOT}/dev/pts", NOSUID | NOEXEC, "ptmxmode=666,mode=620,max=256")
            os.mkdir(f"{ROOT}/dev/shm")


def _guard_image(parts: Sequence[Part], pins: Sequence[str]) -> Changes:
    # The kernel will not rename what is a mount point anywhere, even out of the command's sight.
    for path in pins:
        with contextlib.suppress(FileNotFoundError):  # It lies under a mask.
            mounts.attach(mounts.clone(f"/disk{path}"), f"/disk{path}")
    return Changes("/disk", (part.path for part in parts if part[1:] == ("live", True)))


def _copy(root: str, path: str, target: str, points: Collection[str], plan: wire.Message) -> None:
    """Give a scratch directory what it holds outside, down to the places of other mounts."""
    status = os.lstat(root + path)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(root + path), target)
        return
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
        for name in () if path in points else os.listdir(root + path):
            _copy(root, f"{path}/{name}", f"{target}/{name}", points, plan)
    else:
        with open(target, "xb") as new:
            if stat.S_ISREG(status.st_mode) and path not in points:
                with open(root + path, "rb") as old:
                    new.writelines(iter(partial(old.read, 1 << 20), b""))
    os.chown(target, plan["uid"], plan["gid"])
    os.chmod(target, status.st_mode & 0o1777)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _make_cgroup(plan: wire.Message) -> None:
    """CPU is capped on the host, where the VMM's own share counts too."""
    top = os.path.dirname(CGROUP)
    mount("cgroup2", top)
    linux.write(f"{top}/cgroup.subtree_control", "+memory +pids")
    os.mkdir(CGROUP)
    linux.write(f"{CGROUP}/memory.max", plan["memory"])
    linux.write(f"{CGROUP}/pids.max", min(plan["pids"], 1 << 22))


def _become(plan: wire.Message) -> None:
    """Take the command's user, and keep the capabilities until they are dropped for good."""
    if plan["uid"] == 0:  # This kernel would let root write to these by their modes alone.
        in_proc = (f"{ROOT}/proc/{name}" for name in mounts.PROC_READ_ONLY)
        for path in filter(os.path.exists, in_proc):
            mounts.attach(mounts.restrict(mounts.clone(path), RDONLY), path)
        os.close(mounts.restrict(mounts.open_path(f"{ROOT}/dev"), RDONLY, recursive=False))
    os.setgroups([])
    os.setresgid(plan["gid"], plan["gid"], plan["gid"])
    linux.prctl(_PR_SET_SECUREBITS, _NO_SETUID_FIXUP)
    os.setresuid(plan["uid"], plan["uid"], plan["uid"])
    linux.prctl(_PR_SET_SECUREBITS, 0)


def _refer(guest: Guest, listener: int) -> None:
    """Let the host rule on each refused call."""
    with contextlib.suppress(EOFError):
        while listener >= 0 and select.select([listener], [], []):
            if not (waiting := notifications.receive(listener)):
                continue
            cookie, pid, arch, call, arguments = waiting
            task = processes.read_task(pid)
            report = {"arch": arch, "call": call, "arguments": arguments}
            wire.send(guest.lanes.refusals, {**report, "program": task.name if task else ""})
            notifications.answer(listener, cookie, *wire.receive(guest.lanes.refusals)[0]["ruling"])


def _answer(guest: Guest, changes: Changes | None, op: str) -> wire.Message:
    answer: wire.Message = {
        "memory": _counter("memory.events", "oom_kill") > 0,
        "pids": _counter("pids.events", "max") > 0,
    }
    if op == "thaw":
        linux.write(f"{CGROUP}/cgroup.freeze", 0)
    elif op == "freeze":
        linux.write(f"{CGROUP}/cgroup.freeze", 1)
        while not _counter("cgroup.events", "frozen"):
            time.sleep(0.005)
        answer["processes"] = guest.processes()
        if changes:
            reader, writer = os.pipe()
            wire.send(guest.lanes.changes, {"fds": ["r"]}, [reader])
            os.close(reader)
            with open(writer, "wb") as output:
                changes.send(output)
            answer |= wire.receive(guest.lanes.changes)[0]
        else:
            os.sync()  # What was written through a mapping is still in our cache.
    return answer


def _counter(name: str, key: str) -> int:
    return int(dict(map(str.split, linux.read(f"{CGROUP}/{name}").splitlines()))[key])
