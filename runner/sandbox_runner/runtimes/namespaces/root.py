"""What a boundary adds under `process.user: root`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from sandbox_runner.host import ranges, rundir
from sandbox_runner.host.limits import Caps
from sandbox_runner.host.setid import RootReferee
from sandbox_runner.plan.root import capabilities, set_id_rules
from sandbox_runner.runtimes.plan import Plan

_OUR_CA = "/etc/ssl/certs/sandbox-gateway.pem"
# A package that rebuilds the bundles takes these in: on Debian and Alpine, and on Red Hat.
_ANCHORS = ("/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors")


class Root:
    def __init__(self) -> None:
        self.ids = ranges.find()

    def start(self, plan: Plan, caps: Caps, opened: ExitStack) -> RootReferee:
        """Call this before the hand-off. `opened` is closed once every process has ended."""
        tree, note = plan.tree, f"{plan.run.path}/{rundir.LENT}"
        self.capabilities = capabilities(plan.policy.process)
        bound = [step.source for step in tree.mounts if step.kind == "bind" and step.writable]
        ranges.lend([*bound, *tree.uppers.values()], note)
        opened.callback(ranges.take_back, note)
        if tree.root and tree.root.layer and os.geteuid() == 0:
            for name in ("", "upper", "work"):
                os.chown(f"{tree.root.layer}/{name}", self.ids.root_uid, self.ids.root_gid)
        if not caps.lent >= {"pids", "memory"} and plan.policy.runtime == "namespaces":
            caps.weaker.append(
                "without a cgroup, `pids` caps each user inside apart, "
                "and `memory` counts the memfds of root alone"
            )
        if plan.policy.runtime == "gvisor":
            caps.weaker.append("under gvisor, `pids` caps each user inside apart")
        if plan.policy.runtime != "namespaces" and not set_id_rules(plan.policy):
            tree.notices.append(
                f"under {plan.policy.runtime}, no file can be made setuid or setgid while a path "
                "of the host's is writable, so packages such as sudo will not install"
            )
        return RootReferee(tree)

    def files(self, plan: Plan) -> Mapping[str, bytes]:
        grants, ours = plan.tree.grants, plan.files.get(_OUR_CA)
        if not (ours and plan.policy.filesystem.image):
            return plan.files
        places = [f"{path}/sandbox-gateway.crt" for path in _ANCHORS if not grants.covers(path)]
        return {**plan.files, **dict.fromkeys(places, ours)}
