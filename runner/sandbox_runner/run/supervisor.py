"""One sandbox, from its set-up to its end, whatever the runtime.

`build` reads in the order that things happen. Once init is up, `monitor` has the sandbox.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from sandbox_gateway.link import client as links
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import limits, rundir
from sandbox_runner.host.checklist import report
from sandbox_runner.host.checklist.targets import targets
from sandbox_runner.inside.later import Later
from sandbox_runner.plan.environment import environment, name_files
from sandbox_runner.run.commands import Init, Request, Stream
from sandbox_runner.run.log import RunLog
from sandbox_runner.run.monitor import Listeners, Monitor
from sandbox_runner.runtimes.interface import Plan
from sandbox_runner.workspace.tree import prepare

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.run.launch import Launch
    from sandbox_runner.run.publish import Publisher
    from sandbox_runner.workspace.snapshot import Snapshot

_CHECKLIST_SECONDS = 600  # The probes give up sooner. This is for an init that never answers.


class Supervisor:
    """Call `build`, `hand_over`, any number of `spawn`, `monitor.stop`, and always `close`."""

    def __init__(self, policy: Policy, tell: Listeners) -> None:
        self.policy, self._tell = policy, tell
        self._owned = ExitStack()
        self._publisher: Publisher | None = None
        self.handed_over = False

    def build(
        self,
        launch: Launch,
        *,
        audit_log: str | None,
        copy_on_write: bool,
        protect: Iterable[str],
        base: Snapshot | None,
    ) -> None:
        """Make the sandbox, and run the escape checklist in it, for `results`."""
        policy, own = self.policy, self._owned.enter_context
        link, boundary = own(closing(launch)).settle(policy)

        rundir.sweep(limits.release)
        self.run = rundir.RunDir()
        self._owned.callback(self.run.remove)
        if audit_log:
            from sandbox_runner.run.outputs import refuse_planted_links

            refuse_planted_links(audit_log, policy)
        self.log = own(closing(RunLog(audit_log, self.run, policy.digest)))
        if policy.network.publish:
            from sandbox_runner.run import publish

            self._publisher = own(closing(publish.Publisher(policy.network.publish)))

        listeners = links.listeners_for(policy)
        with _diagnosed():
            sockets = dict(zip(listeners, boundary.listen(listeners), strict=True))
        try:
            link.attach(self.run.id, policy, sockets, self.log.fd)
        finally:
            for each in sockets.values():
                each.close()  # So that they end with the gateway, and clients fail at once.

        private = link.private_paths()
        protect = [*filter(None, [audit_log]), *protect, *private]
        self.tree = prepare(
            policy,
            protect=protect,
            copy_on_write=copy_on_write,
            run_dir=self.run.path,
            snapshot=base,
        )
        self._owned.callback(self.tree.close)
        self._owned.callback(boundary.destroy)  # Before the tree that it stands on.

        with targets(policy, (links.EDGE_ADDRESS, links.PROXY_PORT), private) as chosen:
            attached = cache(link.attached)
            files = Later(lambda: {**name_files(), **attached().files})
            plan = Plan(policy, self.run, self.tree, files)
            with _diagnosed():
                self._init = own(closing(Init(boundary.boot(plan))))
            self._env = environment(policy, self.tree, attached().env)
            self._weaker = (*boundary.weaker(), *self.tree.weaker)
            self.monitor = Monitor(plan, boundary, self._init, link, self.log, self._tell)
            self._owned.callback(self.monitor.close)
            with self._init.ask({"op": "checklist", "targets": chosen}) as request:
                answer = request.wait(_CHECKLIST_SECONDS)
        self.results = report.read_results(chosen, answer["results"] if answer else [])
        self.monitor.record(report.event(self.results))

    def notices(self) -> list[str]:
        """What the user must be told at every start."""
        tunnels = self.policy.network.tunnels
        return [
            *(f"weaker on this host: {text}" for text in self._weaker),
            *self.tree.notices,
            *(f"tunnel to {host}:{port}: its traffic is not read" for host, port in tunnels),
        ]

    def hand_over(self, deadline: float) -> None:
        report.require(self.results)
        self.monitor.hand_over(deadline)
        if self._publisher:
            self._publisher.start(self._init)
        self.handed_over = True

    def spawn(
        self,
        stdio: Sequence[Stream],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Request:
        if not self.handed_over:
            raise SandboxError("no command can start before the escape checklist has passed")
        cwd = os.path.join(self.tree.cwd, cwd) if cwd else self.tree.cwd
        env = {**self._env, "PWD": os.path.normpath(cwd), **(env or {})}
        return self._init.spawn(stdio, cwd=cwd, env=env, **fields)

    def close(self) -> None:
        """Free everything. Until now, the tree's changes can be read."""
        self._owned.close()


@contextmanager
def _diagnosed() -> Iterator[None]:
    """If this host is what stopped a step, say which of its settings, and how to change it."""
    try:
        yield
    except SandboxError as error:
        from sandbox_runner.run.diagnosis import diagnose

        raise diagnose(error) from None
