"""One sandbox's files, as the host sees them: from the plan to what is left at the end."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sandbox_policy.paths import nearest, within
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, history, idmap, paths, reserved, rundir, store, system
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.tools import SYSTEM_PATH
from sandbox_runner.host.watch import Event, Watch, WayIn
from sandbox_runner.inside import landlock, mounts
from sandbox_runner.plan import layout
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace.layers import Layers
from sandbox_runner.workspace.snapshot import Snapshot

if TYPE_CHECKING:
    from sandbox_runner.workspace.changes import Changes

_TMPFS_HAS_ATTRIBUTES = (6, 6)
_HOME = "~"  # In a snapshot, as the home's path depends on the policy.


def prepare(
    policy: Policy,
    *,
    protect: Iterable[str] = (),
    copy_on_write: bool = False,
    run_dir: str,
    snapshot: Snapshot | None = None,
) -> "Tree":
    """Plan the root for `policy`. The sandbox never sees the files in `protect`."""
    store.sweep()
    layers = Layers(copy_on_write, snapshot)
    try:
        return Tree(policy, protect, layers, run_dir, snapshot)
    except BaseException as error:
        layers.close()
        if isinstance(error, OSError):
            raise SandboxError(f"cannot plan the sandbox's files: {error}") from None
        raise


class Tree:
    def __init__(
        self,
        policy: Policy,
        protect: Iterable[str],
        layers: Layers,
        run_dir: str,
        snapshot: Snapshot | None,
    ) -> None:
        self.policy, self.layers, self._run_dir = policy, layers, run_dir
        self.started = snapshot.started if snapshot else time.time_ns()
        self.weaker: list[str] = []  # What this host enforces less well, a sentence each.
        self.env = {"GIT_CONFIG_SYSTEM": git.SYSTEM_CONFIG}
        self.grants = grants = Grants(policy)
        self.home = layout.home_path(grants)
        related = grants.covers(grants.workdir) or any(
            within(p, grants.workdir) for p in grants.rights
        )
        self.cwd = grants.workdir if related else ""
        self._watch: Watch | None = None
        self._channel: socket.socket | None = None
        self._inside: list[int] = []  # Scratch space, pins, and the user and mount namespaces.
        self._idmapped = False
        self._reserved: set[str] = set()  # Those that the command can make on the host.

        self.root = self._base(snapshot)
        roots = [self.root.source, *self.root.above] if self.root else []
        if grants.writable(os.path.realpath(rundir.state_directory())):
            store.directory()  # Or the command could make it, and plant a home or an image.
        private = [*protect, *filter(None, [policy.source])]
        private += [rundir.state_directory(), rundir.runs_directory()]
        roots += [snapshot.view("workspace"), snapshot.view("scratch")] if snapshot else []
        self.guards = Guards(policy, grants, private, roots)
        # What the user may not expect, a sentence each.
        self.notices = [f"{path} does not exist, so it cannot be written" for path in grants.missing
                        if not grants.writable(path)] + self.guards.notices  # fmt: skip

        self.cwd = self.cwd or self.home
        steps = [*filter(None, [self.root]), *system.kernel_mounts()]
        steps += self._private(snapshot)
        steps += layout.granted(grants, layers.mount, has_root=bool(self.root))
        steps += system.devices(policy)
        self.mounts = layout.in_order(steps)
        self.mounts += [Mount("directory", self.cwd), *layout.shortcuts(grants, self.home)]
        if not grants.writable("/etc"):
            self.mounts += system.generated_files()
        self.mounts.append(git.system_config(grants.workdir))
        self.guard_mounts = self.guards.mounts()
        self._check_snapshot(snapshot)

        self.env["HOME"] = self.home
        self._landlock = landlock.abi()
        if self._landlock < landlock.OLDEST:
            self.weaker.append(
                "files are confined by mounts alone: Landlock, the second layer, needs Linux 5.19 "
                "with `landlock` among its security modules"
            )

    def handoff(self, host_ids: idmap.Ids | None = None) -> tuple[dict[str, Any], list[int]]:
        """The arguments of `enter`; the caller closes the descriptors once it has sent them.

        If root started the run, `host_ids` are the uid and gid that the sandbox has on the host.
        """
        self._idmapped = host_ids is not None
        history.record(path for path, writable in self.grants.rights.items() if writable)
        self._start_watch()
        self._channel, theirs = socket.socketpair()
        fds = [theirs.detach()]
        sources: dict[str, int | tuple[int, int]] = {}
        mapper = idmap.Mapper(host_ids) if host_ids else None
        path = ""
        try:
            for step, path in self._sources():
                if mapper is None:
                    status = paths.status(path) or os.lstat(path)
                    sources[path] = status.st_dev, status.st_ino
                    continue
                sources[path] = len(fds)
                if step.kind == "device":
                    fds.append(mapper.device(path, self._run_dir))
                    continue
                fds.append(mounts.clone(path))
                required = step.writable or step.kind == "overlay"
                if required or not (idmap.is_system(path) or step is self.root):
                    mapper.own(fds[-1], path, required)
        except (OSError, SandboxError) as error:
            for fd in fds:
                os.close(fd)
            if isinstance(error, OSError):
                fix = "run `sandbox-run --doctor`"
                raise SandboxError(f"cannot mount {path}: {error.strerror}", fix) from None
            raise
        finally:
            if mapper:
                mapper.close()
        hidden = self.guards.hidden
        return {
            "mounts": self.mounts,
            "guards": self.guard_mounts,
            "sources": sources,
            "home": self.home,
            "private_home": not self.grants.covers(f"{self.home}/.pki/nssdb"),
            "scratch": self.policy.process.limits.scratch,
            "landlock": self._landlock,
            "writable": [m.path for m in self.mounts if m.writable and not nearest(m.path, hidden)],
        }, fds

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        """Descriptors to serve after `enter`, as `Box.watch` describes them."""
        return self._watch.handlers if self._watch else {}

    def scratch_full(self) -> bool:
        """Whether the private directories are at the `scratch` cap."""
        if not self._received():
            return False
        space = os.fstatvfs(self._inside[0])
        return space.f_bavail == 0 or space.f_favail == 0

    def report(self) -> list[str]:
        """A sentence for each path that the host would run or trust, and the run may have made."""
        from sandbox_runner.workspace import explain

        watch = self._watch
        restored, locked = (watch.restored, watch.locked) if watch else (set(), set())
        return [
            *reserved.set_aside(self._reserved),
            *explain.unguarded(self, restored),
            *(
                f"git could not change {path}, which is protected: make that change on the host"
                for path in sorted(locked - restored)
                if not self.grants.writable(path)
            ),
        ]

    def hints(self) -> list[str]:
        """What may have made a command fail, a sentence each."""
        from sandbox_runner.workspace import explain

        ours = [f"{path} is read-only: sandbox-run runs from it" for path in self.guards.ours]
        return [*explain.ungranted_repository(self.grants), *ours]

    def explain_missing(self, program: str) -> str | None:
        """Why `program` is not found inside, if the host has it."""
        from sandbox_runner.workspace import explain

        return explain.missing_program(self, program)

    def changes(self) -> "Changes":
        """What the run did to its copy of the grants. The sandbox must be frozen or gone."""
        from sandbox_runner.workspace import changes

        return changes.of(self)

    def snapshot(self) -> Snapshot:
        """Copy the private and copy-on-write places. The sandbox must be frozen."""
        if self.policy.runtime == "microvm":
            raise SandboxError(
                "runtime: microvm cannot take a snapshot: /tmp and the home are in the guest",
                "use runtime: namespaces or gvisor",
            )
        if not self._received():
            raise SandboxError("there is no sandbox to take a snapshot of")
        root = self.root if self.root and self.root.kind == "overlay" else None
        snapshot = Snapshot(root.source if root else "", self.started)
        scratch = self._inside[0]
        try:
            if root:
                snapshot.leases += [store.Lease(lease.path) for lease in self.layers.shared]
                source, fd = (root.layer, None) if root.layer else ("image", scratch)
                snapshot.above = (*root.above, snapshot.keep(f"{source}/upper", "image", fd=fd))
            for step in self.mounts:
                if step.kind == "scratch":
                    copy = snapshot.keep(step.path.replace("/", "-"), "scratch", step.path, scratch)
                    snapshot.scratch[_HOME if step.path == self.home else step.path] = copy
            for path, upper in self.layers.uppers.items():
                snapshot.workspace[path] = snapshot.keep(upper, "workspace", path)
        except BaseException:
            snapshot.close()
            raise
        return snapshot

    def close(self) -> None:
        """Free everything, and so drop the copy-on-write changes that were not applied."""
        reserved.set_aside(self._reserved)
        self._reserved = set()
        if self._watch:
            self._watch.close()
        if self._channel:
            self._channel.close()
            self._channel = None
        while self._inside:
            os.close(self._inside.pop())
        self.layers.close()

    def _base(self, snapshot: Snapshot | None) -> Mount | None:
        """The mount at /, if the programs come from somewhere other than the host."""
        wanted, grants = self.policy.filesystem, self.grants
        if not (wanted.image or wanted.rootfs):
            if wanted.programs:
                from sandbox_runner.host.programs import grant_programs

                grant_programs(wanted.programs, grants)
            if any(within(path, "/usr") for path in grants.rights):
                system.grant_host_settings(grants)
                system.grant_cpu_list(grants)
            return None
        if (wanted.image and wanted.rootfs) or wanted.programs or "/" in grants.rights:
            raise SandboxError(
                "the policy names more than one source of programs",
                "keep one of filesystem.image, rootfs, programs and `read: [/]`",
            )
        from sandbox_runner.workspace import image

        system.grant_cpu_list(grants)
        path, tag = image.split(wanted.image) if wanted.image else (wanted.rootfs or "", "")
        found = paths.resolve(path)
        if link := grants.planted(found):
            raise SandboxError(
                f"{path} leads through the link {link}, which a sandbox could have made",
                "name the link's target in the policy",
            )
        self.env["PATH"] = ":".join(SYSTEM_PATH)
        if wanted.rootfs:
            if found.path == "/" or not paths.is_directory(found.path):
                raise SandboxError(f"{path} is not an unpacked image", "correct filesystem.rootfs")
            return Mount("bind", "/", found.path)
        unpacked = image.load(found.path, tag)
        self.env |= unpacked.env
        self.home = os.path.normpath(os.path.join("/", unpacked.env.get("HOME") or "/root"))
        if unpacked.workdir != "/" or not self.cwd:
            self.cwd = paths.resolve(unpacked.workdir, unpacked.root).path
        layer = ""
        if _kernel() < _TMPFS_HAS_ATTRIBUTES:
            layer = self.layers.new()
            os.mkdir(f"{layer}/upper")
            self.weaker.append("before Linux 6.6, `scratch` does not cap writes to the image")
        above = snapshot.above if snapshot else ()
        return Mount("overlay", "/", unpacked.root, True, layer=layer, above=above)

    def _private(self, snapshot: Snapshot | None) -> list[Mount]:
        steps, modes = [], {"/dev/shm": "1777"}
        places = {"/tmp": "1777", "/var/tmp": "1777", self.home: "700"}
        if name := self.policy.filesystem.home:
            del places[self.home]
            source = store.persistent_home(name, self.grants.workdir)
            if "rebuild" in self.policy.on_violation:  # It must start again from the first files.
                steps.append(self.layers.overlay(source, self.home))
            else:
                steps.append(Mount("bind", self.home, source, writable=True))
        if self.policy.filesystem.image:  # Its own /tmp and home, which may hold files.
            steps += [Mount("directory", path) for path in places]
        else:
            modes |= places
        seeds = snapshot.scratch if snapshot else {}
        seeds = {self.home if path == _HOME else path: copy for path, copy in seeds.items()}
        return [*steps, *layout.scratch(self.grants, modes, seeds)]

    def _check_snapshot(self, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            return
        image = self.root.source if self.root and self.policy.filesystem.image else ""
        if snapshot.base != image:
            raise SandboxError("the snapshot was taken on another image", "use the same image")
        for path in snapshot.workspace.keys() - self.layers.uppers.keys():
            if any(within(grant, path) or within(path, grant) for grant in self.grants.rights):
                raise SandboxError(
                    f"the snapshot holds changes to {path}, which this policy does not grant whole",
                    "list it under read or write, and hide parts of it with absent",
                )

    def _sources(self) -> Iterable[tuple[Mount, str]]:
        found: dict[str, Mount] = {}
        for step in self.mounts:
            if step.kind in ("bind", "device", "overlay", "scratch"):
                found |= dict.fromkeys(filter(None, (step.source, step.layer, *step.above)), step)
        return [(step, path) for path, step in found.items()]

    def _start_watch(self) -> None:
        # The host's renames do not reach the mount points of an overlay.
        grants, layered = self.grants, self.layers.uppers
        steps = [
            step
            for step in (*self.mounts, *self.guard_mounts)
            if (step.kind in ("rebind", "pin", "mask", "seal") or step.path in self.guards.replaced)
            and grants.covers(step.path)
            and not nearest(step.path, layered)
        ]
        direct = self.policy.runtime == "namespaces"
        shared = any(not within(path, "/sys") for path in grants.rights.keys() - layered.keys())
        poll = direct and shared and self._landlock < landlock.GUARDS_SOCKETS
        self._reserved = {path for path in self.guards.reserved if not nearest(path, layered)}
        way_in = self._way_in if direct else None
        self._watch = Watch(steps, self._reserved, self.guards, way_in, poll)

    def _way_in(self) -> WayIn:
        if not self._received():
            raise SandboxError("a protected path changed while the sandbox was built", "try again")
        _, pins, user, mount = self._inside
        return WayIn([mount] if self._idmapped else [user, mount], pins)  # Root has the rights.

    def _received(self) -> bool:
        """Whether `enter` has finished, and so has sent its descriptors back."""
        if self._channel and not self._inside:
            self._channel.setblocking(False)
            try:
                self._inside = socket.recv_fds(self._channel, 1, 4)[1]
            except (BlockingIOError, ConnectionError):
                return False
            for fd in self._inside:
                os.set_inheritable(fd, False)
        return bool(self._inside)


def _kernel() -> tuple[int, ...]:
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return int(major), int(minor.rstrip("+"))
