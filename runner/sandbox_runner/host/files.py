"""Confine one sandbox's files: gather the facts for its mounts, hand them over, keep watch."""

import os
import socket
import time
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from sandbox_gateway.link.events import Event
from sandbox_policy.paths import nearest, within
from sandbox_policy.sealed import Policy
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, history, idmap, paths, rundir, store
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.variables import Passed
from sandbox_runner.inside import landlock, mounts
from sandbox_runner.inside.steps import step as attempt
from sandbox_runner.plan import layout, sizing, system
from sandbox_runner.plan.environment import search_path
from sandbox_runner.plan.mounts import RESTORABLE, Mount
from sandbox_runner.plan.rights import is_system

if TYPE_CHECKING:
    from sandbox_runner.host.repository.writable import Repositories
    from sandbox_runner.host.shown import Shown
    from sandbox_runner.host.watch import Watch


class Files:
    """Call `guard`, `granted`, `arrange`, `show_caps` and `handoff`, in that order."""

    def __init__(self, policy: Policy, run_dir: str) -> None:
        self.policy, self._run_dir = policy, run_dir
        self.started = time.time_ns()
        self.weaker: list[str] = []  # What this host enforces less well, a sentence each.
        self.env, self.host_env = {"GIT_CONFIG_SYSTEM": git.SYSTEM_CONFIG}, dict(os.environ)
        self.grants = grants = Grants(policy)
        self.home = layout.home_path(grants)
        related = grants.covers(grants.workdir) or any(
            within(p, grants.workdir) for p in grants.rights
        )
        self.cwd = grants.workdir if related else ""
        self.root: Mount | None = None  # The mount at /, if the programs are not the host's.
        self.uppers: dict[str, str] = {}  # A copied host path: where its changes are.
        self.private: list[str] = []  # Grants that a workspace replaces with its own checkout.
        self._watch: Watch | None = None
        self._channel: socket.socket | None = None
        self._inside: list[int] = []  # Scratch space, pins, and the user and mount namespaces.
        self._idmapped = False
        self._repositories: Repositories | None = None
        self._shown: Shown | None = None
        self._undo = ExitStack()
        self._written: list[str] = []
        self._reserved: set[str] = set()  # Those that the command can make on the host.

    def guard(self, protect: Iterable[str], views: list[str]) -> None:
        """Complete the grants, then take back from them. `views` are more trees that show at /."""
        policy, grants = self.policy, self.grants
        held = None
        if policy.ceilings:
            from sandbox_runner.host.ceiling import Held  # noqa: PLC0415

            held = Held(policy, grants)
        if policy.filesystem.programs:
            from sandbox_runner.host.programs import grant_programs  # noqa: PLC0415

            grant_programs(policy.filesystem.programs, grants)
        self._has_system = bool(self.root) or any(within(p, "/usr") for p in grants.rights)
        if self._has_system:
            for path in () if self.root else system.settings(os.listdir("/etc")):
                grants.offer(path)
            grants.offer(sizing.CPUS)  # Programs size their thread pools from it.
        roots = [self.root.source, *self.root.above] if self.root else []
        if grants.writable(os.path.realpath(rundir.state_directory())):
            store.directory()  # Or the command could make it, and plant a home or an image.
        private = [*protect, *filter(None, [policy.source])]
        private += [rundir.state_directory(), rundir.runs_directory()]
        self.guards = Guards(policy, grants, private, roots + views)
        if held:
            held.keep_protected(self.guards.trusted)
        if policy.filesystem.mounts:
            from sandbox_runner.host import shown  # noqa: PLC0415

            self._shown = shown.Shown(policy, grants, self.guards, self._undo)
            self.weaker += self._shown.weaker
            self._written += self._shown.written
        if any(map(grants.writable, self.guards.survey.git_directories)):
            from sandbox_runner.host.repository import writable  # noqa: PLC0415

            self._repositories = writable.Repositories(grants, self.guards, self.uppers)
        missing = [path for path in grants.missing if not grants.writable(path)]
        # What the user may not expect, a sentence each.
        self.notices = [f"{path} does not exist, so it cannot be written" for path in missing]
        self.notices += self.guards.notices

    def granted(self, copied: Container[str]) -> Iterable[Mount]:
        if copied and self._shown:
            self._shown.refuse_writes()
        if self._repositories and self.policy.runtime == "namespaces":
            self._repositories.make_room(copied, self.private)
        owners = {path: s.st_uid for path in self.grants.rights if (s := paths.status(path))}
        return layout.granted(self.grants, owners, copied, has_root=bool(self.root))

    def arrange(self, steps: list[Mount]) -> None:
        """Settle every mount, given the `steps` for the private places and the grants."""
        grants, self.cwd = self.grants, self.cwd or self.home
        steps = [*filter(None, [self.root]), *system.kernel_mounts(), *steps]
        if self.policy.filesystem.devices:
            from sandbox_runner.host.devices import devices  # noqa: PLC0415

            steps += devices(self.policy)
        homes = {os.path.expanduser("~").rstrip("/"), paths.home()}
        binds, shows = (self._shown.binds, self._shown.shows) if self._shown else ([], [])
        self.mounts = [*layout.in_order(steps + binds), Mount("directory", self.cwd)]
        self.mounts += layout.shortcuts(grants, self.home, homes, (step.path for step in shows))
        if not grants.writable("/etc"):
            self.mounts += system.generated_files(os.urandom(16).hex())
        self._carry_git_settings()
        roots = [self.root.source, *self.root.above] if self.root else []
        passed = Passed(self.policy.process, grants, roots)
        if self._has_system:
            passed.bring()
        self.mounts += passed.mounts
        self.notices += passed.notices
        self.env, self.host_env = self.env | passed.env, self.host_env | passed.env
        self.guard_mounts = self.guards.mounts() + shows

        found = {p: paths.resolve(p) for p in os.get_exec_path() if os.path.isabs(p)}
        # By its real name, if a link on the way is not there inside.
        host_path = {end.path if grants.unseen(end) else p: end.path for p, end in found.items()}
        self.env = {"PATH": search_path(grants, host_path), **self.env, "HOME": self.home}
        if self._repositories and self.policy.runtime == "namespaces":
            search = "" if self.root else self.env["PATH"]
            self.env |= self._repositories.plan(
                self._run_dir, search, self.mounts, self.guard_mounts
            )
        self._landlock = landlock.abi()
        if self._landlock < landlock.OLDEST:
            self.weaker.append(
                "files are confined by mounts alone, and the gateway may be able to read yours: "
                "Landlock needs Linux 5.19 with `landlock` among its security modules"
            )

    def show_caps(self, lent: set[str]) -> None:
        """`lent` are the controllers in which the run has a cgroup of its own."""
        limits, runtime, grants = self.policy.process.limits, self.policy.runtime, self.grants
        if self.policy.require:
            from sandbox_runner.host.required import check_host  # noqa: PLC0415

            check_host(self.policy, lent)
        count = sizing.cpus(limits, lent, len(os.sched_getaffinity(0)))
        steps: list[Mount] = []
        if runtime == "namespaces":  # A guest has its own /proc and /sys.
            steps += sizing.meminfo(linux.read("/proc/meminfo"), limits.memory)
            if self._has_system and not any(within(p, sizing.CGROUPS) for p in grants.rights):
                steps += sizing.cgroups(linux.read("/proc/self/cgroup"), lent, limits.memory)
            if count and grants.covers(sizing.CPUS):
                steps.append(Mount("file", f"{sizing.CPUS}/online", text=f"0-{count - 1}\n"))
        self.mounts += steps
        # From release 25 on, a JVM takes no directory of ours for cgroup v2.
        unseen = runtime == "gvisor" or Mount("blank", sizing.CGROUPS) in steps
        self.env = sizing.variables(count, limits.memory if unseen else None) | self.env

    def handoff(self, host_ids: idmap.Ids | None = None) -> tuple[dict[str, Any], list[int]]:
        """The arguments of `enter`; the caller closes the descriptors once it has sent them.

        If root started the run, `host_ids` are the uid and gid that the sandbox has on the host.
        """
        self._idmapped = host_ids is not None
        self._start_watch()
        if self._repositories and self._watch:
            self._repositories.start(self._watch, host_ids)
        self._written += [path for path, writable in self.grants.rights.items() if writable]
        history.record(self._written)
        self._channel, theirs = socket.socketpair()
        fds = [theirs.detach()]
        sources: dict[str, int | tuple[int, int]] = {}
        with ExitStack() as opened, ExitStack() as on_failure:
            on_failure.callback(lambda: list(map(os.close, fds)))
            mapper = idmap.Mapper(host_ids, opened, self.policy.process.root) if host_ids else None
            for path, step in layout.sources(self.mounts).items():
                with attempt(f"mount {path}"):
                    if mapper is None:
                        status = paths.status(path) or os.lstat(path)
                        sources[path] = status.st_dev, status.st_ino
                        continue
                    sources[path] = len(fds)
                    if step.kind == "device":
                        fds.append(mapper.device(path, self._run_dir))
                        continue
                    fds.append(mounts.clone(path))
                    if path == f"{self._run_dir}/git":
                        continue  # It is the sandbox's own already.
                    required = step.writable or step.kind == "overlay"
                    if required or not (is_system("/" + path.lstrip("/")) or step is self.root):
                        mapper.own(fds[-1], path, required)
            on_failure.pop_all()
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
        """Descriptors to serve after `enter`, as `Boundary.watch` describes them."""
        served = self._repositories.handlers if self._repositories else {}
        return {**self._watch.handlers, **served} if self._watch else {}

    def scratch(self) -> int | None:
        """A descriptor of the private directories, once the sandbox is built."""
        return self._inside[0] if self._received() else None

    def inside(self) -> list[int]:
        """That, the pins, and the user and mount namespaces."""
        return self._inside if self._received() else []

    def report(self) -> list[str]:
        """A sentence for each path that the host would run or trust, and the run may have made."""
        from sandbox_runner.host.unguarded import unguarded  # noqa: PLC0415

        watch, repositories = self._watch, self._repositories
        restored = watch.restored if watch else set()
        return [
            *self._disarm(),
            *(self._shown.report(self.started) if self._shown else ()),
            *(repositories.report(self.started) if repositories else ()),
            *unguarded(self.grants, self.guards, self.uppers, self.started, restored),
            *(watch.report(self.grants.writable, self._detours()) if watch else ()),
        ]

    def hints(self) -> list[str]:
        """What may have made a command fail, a sentence each."""
        from sandbox_runner.host.hints import ungranted_managers, ungranted_repository  # noqa: PLC0415

        ours = [f"{path} is read-only: sandbox-run runs from it" for path in self.guards.ours]
        return [
            *ungranted_repository(self.grants),
            *ungranted_managers(self.policy, self.grants),
            *ours,
        ]

    def explain_missing(self, program: str) -> str | None:
        """Why `program` is not found inside, if the host has it."""
        from sandbox_runner.host.hints import missing_program  # noqa: PLC0415

        return missing_program(program, self.policy, self.grants, self.guards.hidden)

    def close(self) -> None:
        self._disarm()
        self._reserved = set()
        history.record(self._written)
        self._written = []
        if self._repositories:
            self._repositories.close()
        if self._watch:
            self._watch.close()
        if self._channel:
            self._channel.close()
            self._channel = None
        while self._inside:
            os.close(self._inside.pop())
        self._undo.close()

    def _disarm(self) -> list[str]:
        if not self._reserved:
            return []
        from sandbox_runner.host.reserved import disarm  # noqa: PLC0415

        return disarm(self._reserved)

    def _carry_git_settings(self) -> None:
        settings = {}
        if self._repositories or git.user_configs():
            from sandbox_runner.host.repository.user import Carried  # noqa: PLC0415

            carried = Carried(self.grants, self.guards.hidden)
            settings = carried.settings
            self.mounts += [] if self.grants.writable("/etc") else carried.mounts
            self.notices += carried.notices if self._repositories else []
        self.mounts.append(git.system_config(settings))

    def _detours(self) -> set[str]:
        return {step.path for step in self.guard_mounts if step.kind == "detour"}

    def _start_watch(self) -> None:
        # The host's renames do not reach the mount points of an overlay.
        grants, layered = self.grants, self.uppers
        replaced = self.guards.replaced.keys() - self._detours()
        steps = [
            step
            for step in (*self.mounts, *self.guard_mounts)
            if (step.kind in RESTORABLE or step.path in replaced)
            and grants.covers(step.path)
            and not nearest(step.path, layered)
        ]
        direct = self.policy.runtime == "namespaces"
        shared = any(not within(path, "/sys") for path in grants.rights.keys() - layered.keys())
        poll = direct and shared and self._landlock < landlock.GUARDS_SOCKETS
        self._reserved = {path for path in self.guards.reserved if not nearest(path, layered)}
        way_in = self._way_in if direct else None
        if steps or self._reserved or poll or self._repositories:
            from sandbox_runner.host import watch  # noqa: PLC0415

            self._watch = watch.Watch(steps, self._reserved, self.guards, way_in, poll)

    def _way_in(self) -> tuple[list[int], int]:
        if not self._received():
            raise SandboxError("a protected path changed while the sandbox was built", "try again")
        _, pins, user, mount = self._inside
        return [mount] if self._idmapped else [user, mount], pins  # Root has the rights.

    def _received(self) -> bool:
        """Whether `enter` has finished, and so has sent its descriptors back."""
        if self._channel and not self._inside:
            self._channel.setblocking(False)
            with suppress(BlockingIOError, ConnectionError):
                self._inside = socket.recv_fds(self._channel, 1, 4)[1]
            for fd in self._inside:
                os.set_inheritable(fd, False)
        return bool(self._inside)
