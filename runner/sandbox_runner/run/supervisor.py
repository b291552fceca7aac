"""A run, from its set-up to its end, whatever the runtime and whoever calls.

The methods read in the order that things happen. Once init is up, `monitor` has the sandbox.
"""

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link import client as links
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import limits, rundir, store
from sandbox_runner.host.checklist import report
from sandbox_runner.host.checklist.targets import targets
from sandbox_runner.inside.later import Later
from sandbox_runner.plan import heal
from sandbox_runner.plan.environment import environment, name_files
from sandbox_runner.run.commands import Init, Request, Stream
from sandbox_runner.run.launch import Launch
from sandbox_runner.run.log import RunLog
from sandbox_runner.run.monitor import Listeners, Monitor
from sandbox_runner.run.opening import opening
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.runtimes.interface import Plan
from sandbox_runner.workspace.tree import Tree

if TYPE_CHECKING:
    from sandbox_runner.workspace.record import Workspace
    from sandbox_runner.workspace.snapshot import Snapshot

_CHECKLIST_SECONDS = 600  # The probes give up sooner. This is for an init that never answers.


class Options(NamedTuple):
    gateway: str | None = None
    audit_log: str | None = None
    audit_key: str | None = None
    keep_log: bool = False  # With no `audit_log`, keep one if something was refused.
    protect: Sequence[str] = ()  # The caller's own files, which the sandbox must not see.
    builtin: bool = False  # Whether the policy is our own, which needs no notices.
    template: bool = False  # Whether this process may make many sandboxes.
    base: "Snapshot | None" = None
    workspace: str | None = None  # Its name, for a `NamedSupervisor`.
    keep_ignored: bool = False  # In a patch or a review.
    # With any of the rest, the command works on a copy.
    throwaway: bool = False
    patch: BinaryIO | None = None
    review: Callable[["Workspace"], list[str]] | None = None


class Supervisor:
    """Call `build`, `hand_over`, `spawn` and `end`, again if `may_rebuild`, and always `close`."""

    def __init__(self, policy: Policy, options: Options, tell: Listeners, outcome: Outcome) -> None:
        self.policy, self._options, self._tell, self._outcome = policy, options, tell, outcome
        self._owned = ExitStack()
        self._deadline: float | None = None
        self._tally = memfd_create("tally")  # What is sent and marked. It outlasts each rebuild.
        self._free_tally = weakref.finalize(self, os.close, self._tally)
        self._goes_on = False

    def build(self, launch: Launch | None = None) -> None:
        """Make a sandbox, and probe it for `results`. `launch` is the caller's head start."""
        if (self.policy.filesystem.image or "").startswith("docker://"):
            from sandbox_runner.workspace.pull import pinned  # noqa: PLC0415

            self.policy = pinned(self.policy, self._tell.say)
            self._outcome.policy = self.policy.digest
        policy, options, own = self.policy, self._options, self._owned.enter_context
        assert self._free_tally.alive, "only `may_rebuild` allows a second build"
        self._handed_over = False
        if self._deadline is not None:
            self._outcome.rebuilds += 1
            self._tell.say(f"rebuilding ({self._outcome.rebuilds} of {heal.MAX_REBUILDS})")
        launch = launch or Launch(options.gateway, policy, options.template)
        link, boundary = own(closing(launch)).settle(policy)

        rundir.sweep(limits.release)
        self.run = rundir.RunDir()
        self._owned.callback(self.run.remove)
        if audit_log := options.audit_log:
            from sandbox_runner.run.outputs import refuse_planted_links  # noqa: PLC0415

            refuse_planted_links(audit_log, policy)
        self.log = own(closing(RunLog(audit_log, self.run, policy.digest, options.audit_key)))
        self._publisher = None
        if policy.network.published:
            from sandbox_runner.run import publish  # noqa: PLC0415

            self._publisher = own(closing(publish.Publisher(policy.network.published)))

        self._sought = None
        if (hidden := link.seeks_hidden()) or policy.network.leaks:
            from sandbox_runner.host.leaks.gather import gather  # noqa: PLC0415

            self._sought = gather(policy, self._tell.say, hidden)
        listeners = links.listeners_for(policy)
        if policy.process.root:
            boundary.allow_root()
        with _diagnosed():
            sockets = dict(zip(listeners, boundary.listen(listeners), strict=True))
        try:
            link.attach(self.run.id, policy, sockets, self.log.fd, self._tally, self._sought)
        finally:
            for each in sockets.values():
                each.close()  # So that they end with the gateway, and clients fail at once.

        private = link.private_paths()
        self._workspace = self._new_workspace()
        self.tree = self._new_tree(
            [*filter(None, [audit_log, options.audit_key]), *options.protect, *private]
        )
        self._owned.callback(self.tree.close)
        self._owned.callback(boundary.destroy)  # Before the tree that it stands on.
        if policy.filesystem.image and (options.patch or options.review):
            from sandbox_runner.run import copies  # noqa: PLC0415

            copies.check_work_is_on_the_host(self.tree)

        with targets(policy, (links.EDGE_ADDRESS, links.PROXY_PORT), private) as chosen:
            attached = cache(link.attached)
            files = Later(lambda: {**name_files(), **attached().files})
            self._plan = plan = Plan(policy, self.run, self.tree, files)
            with _diagnosed():
                self._init = own(closing(Init(boundary.boot(plan))))
            self._env = environment(policy, self.tree, attached().env)
            weaker = (*boundary.weaker(), *self.tree.weaker)
            self.monitor = Monitor(plan, boundary, self._init, link, self.log, self._tell)
            self._owned.callback(self.monitor.close)
            with self._init.ask({"op": "checklist", "targets": chosen}) as request:
                answer = request.wait(_CHECKLIST_SECONDS)
        self.results = report.read_results(chosen, answer["results"] if answer else [])
        self.monitor.record(report.event(self.results))
        self._outcome.sandbox = self.run.id
        for notice in () if self._outcome.rebuilds else self._notices(weaker):
            self._tell.say(notice)
        for notice in self._publisher.notices() if self._publisher else ():
            self._tell.say(notice)  # After a rebuild too: a free port is then another.

    def hand_over(self, command: Sequence[str] = ()) -> None:
        """The time limit starts at the first hand-over, and covers every rebuild."""
        report.require(self.results)
        if self._workspace:
            shown = bool(self._options.patch or self._options.review)
            self._workspace.begin(self.tree, skip_ignored=shown and not self._options.keep_ignored)
        self._deadline = self._deadline or time.monotonic() + self.policy.process.limits.time
        listener = socket.create_server(store.control_address(self.run.id), family=socket.AF_UNIX)
        self._owned.callback(listener.close)
        self.monitor.until_end.callback(listener.close)
        self.monitor.hand_over(self._deadline, opening(self.policy, command, self._sought))
        if self._publisher:
            self._publisher.start(self._init)
            self.monitor.until_end.callback(self._publisher.close)
        self._handed_over = True
        self.monitor.watch(listener.fileno(), partial(self._accept, listener))

    @property
    def ports(self) -> list[tuple[int, int]]:
        """Each published port of the host's, and the one inside that it leads to."""
        return self._publisher.ports if self._publisher else []

    def spawn(
        self,
        stdio: Sequence[Stream],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Request:
        if not self._handed_over:
            raise SandboxError("no command can start before the escape checklist has passed")
        cwd = os.path.join(self.tree.cwd, cwd) if cwd else self.tree.cwd
        usual = self._env
        if "user" in fields:
            if not self.policy.process.root:
                raise SandboxError("this sandbox has one user", "write `user: root` under process")
            usual = {name: usual[name] for name in usual.keys() - {"HOME", "USER", "LOGNAME"}}
        env = {**usual, "PWD": os.path.normpath(cwd), **(env or {})}
        return self._init.spawn(stdio, cwd=cwd, env=env, **fields)

    def may_rebuild(self) -> bool:
        cause = self.monitor.violation
        if not cause or self.monitor.asked_to_end or self._outcome.rebuilds >= heal.MAX_REBUILDS:
            return False
        return heal.response(self.policy, cause) == "rebuild"

    def end(self) -> None:
        monitor, tree, outcome = self.monitor, self.tree, self._outcome
        with closing(self):
            monitor.stop()
            self._goes_on = self.may_rebuild()
            workspace = self._workspace if self._handed_over else None
            if workspace and self.may_rebuild():
                workspace.drop()  # As the policy asks. What it changed is in the evidence.
            elif workspace and monitor.violation:
                with suppress(OSError):  # A full disk must not keep the rest from being said.
                    workspace.update(quarantined=True)
            outcome.limits = list(monitor.caps_hit)
            outcome.refused += monitor.refused
            outcome.gateway_lost |= monitor.gateway_lost
            if monitor.ending and monitor.ending.evidence:
                outcome.evidence = monitor.ending.evidence
            left_behind = [] if self._options.throwaway else tree.report()
            for sentence in (*monitor.caps_hit, *left_behind):
                self._tell.say(sentence)
            self._keep_log()
            if workspace and not monitor.violation:
                from sandbox_runner.run import copies  # noqa: PLC0415

                for sentence in copies.settle(workspace, self._options.patch, self._options.review):
                    self._tell.say(sentence)

    def close(self) -> None:
        """Free everything but a copy that has been neither applied nor dropped."""
        self._owned.close()
        if not self._goes_on:
            self._free_tally()

    def _accept(self, listener: socket.socket) -> tuple[()]:
        from sandbox_runner.run import control  # noqa: PLC0415

        name = self._options.workspace
        run = control.Run(self._plan, self.monitor, self._init, self.spawn, self.ports, name)
        control.accept(listener, run)
        return ()

    def _new_tree(self, protect: list[str]) -> Tree:
        return Tree(
            self.policy,
            protect=protect,
            copy_on_write=self._options.throwaway or bool(self._workspace),
            run_dir=self.run.path,
            snapshot=self._options.base,
            keep_in=self._workspace.path if self._workspace else "",
        )

    def _new_workspace(self) -> "Workspace | None":
        options = self._options
        wanted = options.patch or options.review or heal.copy_on_write(self.policy)
        if options.throwaway or not wanted:
            return None
        from sandbox_runner.run import copies  # noqa: PLC0415
        from sandbox_runner.workspace import kept  # noqa: PLC0415

        workspace = kept.create(self.run.id)
        self._owned.callback(copies.release, workspace, self._outcome, self._tell.say)
        return workspace

    def _notices(self, weaker: Sequence[str]) -> Iterator[str]:
        yield from (f"weaker on this host: {text}" for text in weaker)
        yield from self.tree.notices
        if not self._options.builtin:
            from sandbox_policy.notices import notices  # noqa: PLC0415

            yield from notices(self.policy)
        for host, port in self.policy.network.tunnels:
            yield f"tunnel to {host}:{port}: its traffic is not read"
        if self.policy.filesystem.image and (self._options.patch or self._options.review):
            yield "only changes to filesystem.write are collected; those to the image end with it"
        if store.names(store.WORKSPACES):
            from sandbox_runner.workspace import kept  # noqa: PLC0415

            yield from kept.notices(self.tree.grants.workdir)

    def _keep_log(self) -> None:
        log, monitor = self.log, self.monitor
        path = None if log.temporary else log.path
        if log.temporary and self._options.keep_log and monitor.refused:
            try:
                path = log.keep()
            except (OSError, SandboxError) as error:
                self._tell.say(f"cannot keep this run's audit log: {error}")
        if path:
            self._outcome.audit_log, self._outcome.audit_hash = path, monitor.audit_hash or None
        self._tell.log_closed(path, monitor.audit_hash)


@contextmanager
def _diagnosed() -> Iterator[None]:
    """If this host is what stopped a step, say which of its settings, and how to change it."""
    try:
        yield
    except SandboxError as error:
        from sandbox_runner.run.diagnosis import diagnose  # noqa: PLC0415

        raise diagnose(error) from None
