"""The manifests' own commands, mounts and variables, with bubblewrap in a kubelet's place."""

import contextlib
import hashlib
import json
import re
import socket
import subprocess
import sys

import pytest

from sandbox_tools.bench.lab import free_port
from support.gateway import cli, until
from support.origin import Origin
from support.sandbox import CHECKOUT


class Node:
    """Every container shares this machine's loopback, so each fixed port is moved to a free one."""

    def __init__(self, stack, folder, objects, origin):
        self.stack, self.folder, self.objects, self.origin = stack, folder, objects, origin
        self.ports = {port: str(free_port()) for port in ("8443", "9090", "3127")}
        (folder / "image").mkdir()
        (folder / "image" / "seeded.txt").write_text("from the image\n")

    def volume(self, pod, mount):
        volume = next(volume for volume in pod["volumes"] if volume["name"] == mount["name"])
        files, name = {}, volume["name"]
        if "configMap" in volume:
            files = self.objects["ConfigMap", "policy"]["data"]
        elif "secret" in volume:
            name = volume["secret"]["secretName"].removeprefix("run-")
            files = self.objects["Secret", name]["stringData"]
        path = self.folder / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (path / file).write_text(text)
            (path / file).chmod(0o440)
        return path

    def start(self, pod, container, services=None):
        argv = ["bwrap", "--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent"]
        argv += ["--uid", "10001", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
        argv += ["--ro-bind", self.folder / "image", "/workspace"]
        for mount in container["volumeMounts"]:
            bind = "--ro-bind" if mount.get("readOnly") else "--bind"
            argv += [bind, self.volume(pod, mount), mount["mountPath"]]
        system = ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"]
        for path in (*system, CHECKOUT, sys.prefix, sys.base_prefix, self.folder / "origin"):
            argv += ["--ro-bind-try", path, path]
        argv += ["--remount-ro", "/", "--chdir", container.get("workingDir", "/")]
        env = {"PATH": "/usr/bin:/bin", **(services or {})}
        env |= {item["name"]: item["value"] for item in container.get("env", ())}
        if container["name"] == "gateway":
            env |= self.origin.env
        for word in container["command"]:
            word = re.sub(r"\b(8443|9090|3127)$", lambda m: self.ports[m[1]], word)
            word = word.replace("/opt/sandbox-gateway", sys.prefix).replace("0.0.0.0", "127.0.0.1")
            argv.append(re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], word))
        with open(self.folder / f"{container['name']}.log", "a") as log:
            process = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def run(self, enforces_network_policy=True):
        closed = self.stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        blocked = str(closed.getsockname()[1])
        services = {
            "RUN_GATEWAY_SERVICE_HOST": "127.0.0.1",
            "RUN_GATEWAY_SERVICE_PORT_LINK": self.ports["8443"],
            "RUN_GATEWAY_SERVICE_PORT_ADMIN": blocked
            if enforces_network_policy
            else self.ports["9090"],
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": blocked,
        }
        gateway = self.objects["Deployment", "gateway"]["spec"]["template"]["spec"]
        self.start(gateway, gateway["containers"][0])
        pod = self.objects["Job", "agent"]["spec"]["template"]["spec"]
        seed, sidecar = pod["initContainers"]
        assert self.start(pod, seed).wait(60) == 0, self.log("seed")
        self.start(pod, sidecar, services)
        return self.start(pod, pod["containers"][0], services).wait(120)


@pytest.fixture
def node(kube, tmp_path):
    with contextlib.ExitStack() as stack:
        origin = stack.enter_context(Origin(tmp_path / "origin"))
        origin.routes["/v1/models"] = lambda seen: (200, {}, b"models\n")
        rules = [f"GET {origin.url('/v1')} -> allow", f"POST {origin.url('/usage')} -> drop"]
        network = {"rules": rules, "private": ["127.0.0.0/8"]}

        def node(script, **parts):
            parts = {"network": network, **{k.replace("_", "-"): v for k, v in parts.items()}}
            done = kube(parts, "sh", "-c", script.replace("URL", origin.url("").rstrip("/")))
            return Node(stack, tmp_path, done.objects, origin)

        yield node


def sidecar_events(node):
    return [json.loads(line) for line in node.log("relay").splitlines()]


def test_the_checklist_runs_first_and_then_the_gateway_decides(node):
    node = node("cat seeded.txt; curl -s URL/v1/models; curl -s -d x URL/exfil; env; exit 7")
    assert node.run() == 7, node.log("agent") + node.log("relay") + node.log("gateway")
    log = node.log("agent")
    assert "passed (8 blocked, 1 not applicable)\nfrom the image\nmodels\n" in log
    assert "sandbox-run: refused POST" in log and "SERVICE_HOST" not in log
    assert [seen.path for seen in node.origin.seen] == ["/v1/models"]


def test_a_dropped_request_is_quiet(node):
    node = node("for path in usage exfil; do curl -so /dev/null -d x URL/$path; done")
    assert node.run() == 0, node.log("agent")
    (shown,) = re.findall("sandbox-run: refused POST .*", node.log("agent"))
    assert "/exfil" in shown and node.origin.seen == []


def test_init_in_a_pod_kills_daemons_and_passes_sigterm_on(node):
    script = "trap 'exit 9' TERM; setsid -f sleep 60 | cat; kill 1; sleep 60 & wait"
    node = node(script)
    assert node.run() == 9, node.log("agent")
    until(lambda: '"close"' in node.log("relay"))
    assert [e["program"] for e in sidecar_events(node) if e["kind"] == "daemon"] == ["sleep"]


@pytest.mark.long
def test_a_pod_spares_daemons_if_the_policy_allows_them(node):
    node = node("setsid -f sh -c 'sleep 3; echo spared' | cat", process={"daemons": "allow"})
    assert node.run() == 0 and "spared\n" in node.log("agent")


def test_a_cluster_that_ignores_network_policy_fails_closed(node):
    node = node("echo started")
    assert node.run(enforces_network_policy=False) == 125
    assert "without the gateway" in node.log("agent") and "started\n" not in node.log(
        "agent"
    ).replace("not started", "")
    assert sidecar_events(node)[0]["results"]["host"] == "escaped"


def test_a_mounted_secret_fails_the_checklist(node):
    node = node("true")
    pod = node.objects["Job", "agent"]["spec"]["template"]["spec"]
    pod["containers"][0]["volumeMounts"] += pod["initContainers"][1]["volumeMounts"]
    assert node.run() == 125
    assert sidecar_events(node)[0]["results"]["credential"] == "escaped"


def test_a_violation_quarantines_the_pod_and_leaves_evidence(node):
    script = "printf x > made; curl -s -d x URL/exfil; curl -s URL/v1/models"
    node = node(script, on_violation={"network": "quarantine"})
    assert node.run() == 123, node.log("agent")
    assert node.origin.seen == []
    until(lambda: '"close"' in node.log("relay"))
    (evidence,) = [event for event in sidecar_events(node) if event["kind"] == "quarantine"]
    made = {"path": "/workspace/made", "size": 1, "sha256": hashlib.sha256(b"x").hexdigest()}
    assert evidence["changed"] == [made]
    assert cli("audit", "verify", node.folder / "relay.log").returncode == 0


def test_the_time_limit_ends_the_pod(node):
    assert node("sleep 100", process={"limits": {"time": "1s"}}).run() == 124


def test_a_closed_folder_hides_no_other_evidence(node):
    script = "mkdir -p a/in z/in; touch a/in/f z/in/f; chmod 400 a/in z/in; curl -s -d x URL/exfil"
    node = node(script, on_violation={"network": "quarantine"})
    assert node.run() == 123, node.log("agent")
    until(lambda: '"close"' in node.log("relay"))
    (evidence,) = [event for event in sidecar_events(node) if event["kind"] == "quarantine"]
    paths = {entry["path"] for entry in evidence["changed"]}
    assert paths == {"/workspace/a/in/f", "/workspace/z/in/f"}
