"""The policy keys that a pod cannot enforce. Each is an error, never a weaker run."""

from collections.abc import Iterator

from sandbox_policy.paths import Pattern, within
from sandbox_policy.ports import policy_ports
from sandbox_policy.sealed import Policy
from sandbox_tools.kube.run import HOME

Fault = tuple[tuple[str, ...], str, str]  # The key, the cause and the fix.

SCRATCH = ("/tmp", "/dev/shm", HOME)
_RESERVED = ("/proc", "/sys", "/dev", "/etc/sandbox-gateway", "/opt/sandbox-gateway")
_IN_THE_IMAGE = "remove it, and put only what the command may read in --image"


def faults(policy: Policy) -> Iterator[Fault]:
    yield from _filesystem(policy)
    yield from _network(policy)
    if policy.require:
        yield ("require",), "a pod's log, cgroup and kernel are the cluster's", "remove it"
    if policy.bases:
        yield ("extends",), "the gateway's pod has no bases to read", "merge them into this file"
    if "pids" in policy.process.limits.written:
        yield (
            ("process", "limits", "pids"),
            "a pod cannot cap its own processes",
            "remove it, and set podPidsLimit on the nodes",
        )
    if policy.process.limits.disk:
        yield ("process", "limits", "disk"), "a pod has no private disk", "remove it"
    if policy.process.debug:
        yield ("process", "debug"), "a pod cannot keep a tracer from its init", "remove it"
    if policy.process.root:
        yield ("process", "user"), "a pod has no range of ids for `user: root`", "remove it"
    responses = policy.on_violation
    if "rebuild" in responses or responses.process != "log":
        yield (
            ("on-violation",),
            "a pod cannot be rebuilt, and does not see its refused system calls",
            "write {network: quarantine, inference: quarantine}, or log",
        )


def _filesystem(policy: Policy) -> Iterator[Fault]:
    files = policy.filesystem
    for key in ("absent", "programs", "rootfs", "image"):
        if getattr(files, key):
            yield ("filesystem", key), "a pod sees the whole of its image", _IN_THE_IMAGE
    for key in ("home", "devices", "mounts"):
        if getattr(files, key):
            yield ("filesystem", key), "a pod gets nothing from its node", "remove it"
    for entry in map(Pattern, files.write):
        path = entry.text
        if entry.parts or any(within(path, r) or within(r, path) for r in _RESERVED):
            fix = "name a plain directory, such as `.`"
            yield ("filesystem", "write"), f"{path} cannot be a volume", fix
    for path in (Pattern(entry).text for entry in files.read):
        if any(Pattern(writable).covers(path) for writable in (*files.write, *SCRATCH)):
            fix = "move it out of the writable directory in the image"
            yield ("filesystem", "read"), f"a pod cannot keep {path} read-only", fix


def _network(policy: Policy) -> Iterator[Fault]:
    network = policy.network
    if network.proxy != "embedded":
        yield ("network", "proxy"), "the run has a gateway of its own", "remove it"
    for key, value in (("tunnels", network.tunnels), ("publish", network.published)):
        if value:
            yield ("network", key), "a pod's only link is an HTTP proxy", "remove it"
    if policy_ports(policy)[1]:
        cause = "localhost would be the gateway's own pod"
        yield ("network",), cause, "name the server's Service, and add its range to `private`"
    if any(rule.action == "ask" or rule.ask_after for rule in network.rules):
        cause = "no person can answer `-> ask` or `ask-after=` there"
        yield ("network", "rules"), cause, "use allow or deny"
    if (leaks := network.leaks) and ("hidden" in leaks.find or leaks.canaries):
        cause = "the gateway's pod has no hidden files or canaries to read"
        yield ("network", "leaks"), cause, "write `find: [patterns]`, and no canaries"
    if leaks and leaks.action == "ask":
        yield ("network", "leaks"), "no person can answer there", "write deny or log"
    keys = [(("network", "credentials"), item.key) for item in network.credentials]
    keys += [
        (("inference", "backends"), item.key) for item in policy.inference.backends if item.key
    ]
    for place, source in keys:
        if not source.env:
            yield place, "the gateway's pod has no key file or command", "use `key: {env: NAME}`"
