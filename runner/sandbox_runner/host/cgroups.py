"""A cgroup for one run, made beneath the caller's own or in a scope that systemd delegates."""

import contextlib
import errno
import json
import os
import signal
import time
from collections.abc import Callable, Iterable

from sandbox_policy.sealed import Limits
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside.processes import read_task

CONTROLLERS = ("cpu", "memory", "pids")
_PREFIX = "sandbox-run-"
_SUPERVISOR = "sandbox-supervisor"
_RECORD, _RECORD_VERSION = "cgroups.json", 1
_PERIOD = 100_000  # Microseconds.
_UNIFIED = ""  # cgroup v2's name in /proc/PID/cgroup.


class Cgroup:
    def __init__(self, kind: str, paths: dict[str, str]) -> None:
        self.kind = kind
        self.paths = paths  # By controller. Under v2 they are one directory, which also freezes.
        self.v1 = kind == "cgroup v1"
        self._counters: dict[str, int] = {}  # Kept open: they are read after every command.

    def entrances(self) -> list[str]:
        """Under v1, a thread that writes 0 to each of these joins at once.

        Any other move waits for an RCU grace period, which takes over 10 ms.
        """
        return [f"{path}/tasks" for path in set(self.paths.values()) if self.v1]

    def add(self, pid: int) -> None:
        for path in set(self.paths.values()):
            linux.write(f"{path}/cgroup.procs", pid)

    def limit(self, limits: Limits) -> None:
        if path := self.paths.get("pids"):
            linux.write(f"{path}/pids.max", min(limits.pids, 1 << 22))
        if path := self.paths.get("memory"):
            linux.write(f"{path}/memory.{'limit_in_bytes' if self.v1 else 'max'}", limits.memory)
            file, most = ("memsw.limit_in_bytes", limits.memory) if self.v1 else ("swap.max", 0)
            try:
                linux.write(f"{path}/memory.{file}", most)
            except FileNotFoundError:  # This kernel does not account for swap.
                if self.v1:
                    linux.write(f"{path}/memory.swappiness", 0)
        if path := self.paths.get("cpu"):
            quota = max(1000, round(limits.cpu * _PERIOD))
            try:
                linux.write(f"{path}/cpu.{'cfs_quota_us' if self.v1 else 'max'}", quota)
            except OSError as error:
                # v1 refuses a quota above its parent's, which then is the tighter cap.
                if error.errno != errno.EINVAL or not self.v1:
                    raise

    def hit(self) -> dict[str, int]:
        """The controllers whose cap has refused, killed or slowed something, and how often."""
        counters = {
            "memory": ("memory.oom_control" if self.v1 else "memory.events", "oom_kill"),
            "pids": ("pids.events", "max"),
            "cpu": ("cpu.stat", "nr_throttled"),
        }
        found = {}
        for name, (file, key) in counters.items():
            try:
                if name in self.paths:
                    if name not in self._counters:
                        self._counters[name] = os.open(f"{self.paths[name]}/{file}", os.O_RDONLY)
                    found[name] = _counter(os.pread(self._counters[name], 4096, 0).decode(), key)
            except OSError:  # This kernel has no such file.
                continue
        return {name: count for name, count in found.items() if count}

    def close(self) -> None:
        while self._counters:
            os.close(self._counters.popitem()[1])

    def pids(self) -> list[int]:
        return _members(next(iter(self.paths.values())))

    def freeze(self) -> None:
        path = self.paths["freezer"]

        def frozen() -> bool:
            if not self.v1:
                return bool(_counter(linux.read(f"{path}/cgroup.events"), "frozen"))
            linux.write(f"{path}/freezer.state", "FROZEN")  # v1 tries once for each write.
            return linux.read(f"{path}/freezer.state") == "FROZEN"

        if not self.v1:
            linux.write(f"{path}/cgroup.freeze", 1)
        if not wait_until(frozen):
            raise SandboxError("the sandbox's processes did not freeze")

    def thaw(self) -> None:
        _thaw(self.paths["freezer"])


def create(run_id: str, run_dir: str, pid: int, controllers: Iterable[str]) -> Cgroup | None:
    """An empty cgroup with as many of `controllers` as the host lends, or None if it lends none."""
    own, name = _locations("self"), _PREFIX + run_id
    if "memory" in own or "pids" in own:
        wanted = (c for c in (*controllers, "freezer") if os.access(own.get(c, ""), os.W_OK))
        paths = {controller: f"{own[controller]}/{name}" for controller in wanted}
        return Cgroup("cgroup v1", _make(run_dir, paths)) if paths else None
    if _UNIFIED not in own:
        return None
    home = own[_UNIFIED].removesuffix(f"/{_SUPERVISOR}")
    mine = os.access(f"{home}/cgroup.procs", os.W_OK) and os.access(home, os.W_OK)
    if mine and "memory" in linux.read(f"{home}/cgroup.subtree_control").split():
        # systemd turns a controller off again in a cgroup that it has not delegated.
        if home != own[_UNIFIED] or not _has_systemd():
            return _make_unified("cgroup v2", run_dir, home, name, controllers)
    if scope := _delegated_scope(name, pid):
        # Only a cgroup with no process of its own can hand controllers down.
        leaf = _make(run_dir, {"freezer": f"{scope}/{name}"})["freezer"]
        linux.write(f"{leaf}/cgroup.procs", pid)
        _hand_down(scope)
        return _make_unified("cgroup v2, in a systemd scope", run_dir, scope, name, controllers)
    if mine and _vacate(home):
        return _make_unified("cgroup v2", run_dir, home, name, controllers)
    return None


def release(run_dir: str) -> None:
    """Kill whatever is in the cgroups that a run recorded, and remove them."""
    try:
        record = json.loads(linux.read(f"{run_dir}/{_RECORD}"))
    except ValueError:  # The run made none: the record is whole before the first one exists.
        return
    if record["v"] != _RECORD_VERSION:
        raise OSError(errno.ENOTSUP, "another release made this run's cgroups")
    paths = [path for path in record["paths"] if os.path.basename(path).startswith(_PREFIX)]

    def gone() -> bool:
        for path in paths:
            _kill(path)
        for path in paths:
            _thaw(path)  # Under v1 a frozen process does not die.
            with contextlib.suppress(OSError):
                os.rmdir(path)
        return not any(map(os.path.exists, paths))

    if not wait_until(gone):
        raise OSError(errno.EBUSY, "a process would not leave the sandbox's cgroup", paths[0])


def wait_until(done: Callable[[], object], seconds: float = 20) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return True


def _locations(pid: int | str) -> dict[str, str]:
    """The directory of a process's cgroup in each mounted hierarchy, by controller."""
    mounts = {}
    for line in linux.read("/proc/self/mountinfo").splitlines():
        head, _, tail = line.partition(" - ")
        if tail.startswith(("cgroup ", "cgroup2 ")):
            names = [_UNIFIED] if tail.startswith("cgroup2") else tail.split()[-1].split(",")
            mounts.update(dict.fromkeys(names, head.split()[3:5]))
    found = {}
    for line in linux.read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for name in mounts.keys() & controllers.split(","):
            root, point = mounts[name]
            if f"{path}/".startswith(root.rstrip("/") + "/") and "/.." not in path:
                found[name] = (point + path[len(root.rstrip("/")) :]).rstrip("/")
    return found


def _make(run_dir: str, paths: dict[str, str]) -> dict[str, str]:
    with open(f"{run_dir}/{_RECORD}.new", "w") as file:
        json.dump({"v": _RECORD_VERSION, "paths": sorted(set(paths.values()))}, file)
    os.rename(file.name, f"{run_dir}/{_RECORD}")
    for path in set(paths.values()):
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
    return paths


def _make_unified(kind: str, run_dir: str, parent: str, name: str, wanted: Iterable[str]) -> Cgroup:
    lent = set(wanted).intersection(linux.read(f"{parent}/cgroup.subtree_control").split())
    return Cgroup(kind, _make(run_dir, dict.fromkeys([*lent, "freezer"], f"{parent}/{name}")))


def _hand_down(path: str) -> None:
    offered = linux.read(f"{path}/cgroup.controllers").split()
    for controller in set(CONTROLLERS).intersection(offered):
        # One by one: cpu alone is refused while a real-time task runs.
        with contextlib.suppress(OSError):
            linux.write(f"{path}/cgroup.subtree_control", f"+{controller}")


def _vacate(home: str) -> bool:
    """Make `home` able to hand controllers down, if that means moving no process but our own."""
    if os.path.exists(f"{home}/cgroup.type"):  # The root cgroup has none, and needs no vacating.
        members = _members(home)
        if not linux.read(f"{home}/cgroup.controllers") or not all(map(_is_ours, members)):
            return False
        os.makedirs(f"{home}/{_SUPERVISOR}", exist_ok=True)
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                linux.write(f"{home}/{_SUPERVISOR}/cgroup.procs", pid)
    _hand_down(home)
    return True


def _is_ours(pid: int) -> bool:
    while pid != os.getpid() and (task := read_task(pid)):
        pid = task.parent
    return pid == os.getpid()


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _delegated_scope(name: str, pid: int) -> str | None:
    """Have systemd move `pid` to a new scope whose cgroup is ours. It ends when it is empty."""
    if not _has_systemd():
        return None
    import subprocess  # noqa: PLC0415

    unit, user = f"{name}.scope", os.geteuid()
    # A cron job or `sudo -u` lacks the variable that leads to the user's manager.
    env = {"XDG_RUNTIME_DIR": f"/run/user/{user}", "PATH": "/usr/bin:/bin"}
    manager = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
    call = (*manager, "org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))")
    properties = f"3 PIDs au 1 {pid} Delegate b true CollectMode s inactive-or-failed".split()
    argv = ["busctl", "--user" if user else "--system", "call", *call, unit, "fail", *properties]
    try:
        subprocess.run([*argv, "0"], env=env, capture_output=True, check=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    if not wait_until(lambda: _locations(pid).get(_UNIFIED, "").endswith(f"/{unit}")):
        raise SandboxError(f"systemd did not start {unit}", "see `journalctl --user -e`")
    return _locations(pid)[_UNIFIED]


def _kill(path: str) -> None:
    try:
        linux.write(f"{path}/cgroup.kill", 1)
    except OSError:  # v1, or a kernel before 5.14.
        for pid in _members(path):
            with contextlib.suppress(OSError), linux.closing(linux.pidfd_open(pid)) as handle:
                if pid in _members(path):  # The number has not passed to a stranger.
                    linux.pidfd_send_signal(handle, signal.SIGKILL)


def _thaw(path: str) -> None:
    for file, value in (("cgroup.freeze", "0"), ("freezer.state", "THAWED")):
        with contextlib.suppress(OSError):  # Each version has one of the two.
            linux.write(f"{path}/{file}", value)


def _members(path: str) -> list[int]:
    return [int(pid) for pid in linux.read(f"{path}/cgroup.procs").split()]


def _counter(text: str, key: str) -> int:
    words = text.split()
    return int(words[words.index(key) + 1]) if key in words else 0
