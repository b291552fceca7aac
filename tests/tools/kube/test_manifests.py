import json

import pytest

from sandbox_policy import policy_from_dict
from sandbox_tools.kube.enforceable import faults
from support.sandbox import policy_of

BACKEND = {"api": "anthropic", "key": {"env": "MODEL_KEY"}, "models": ["claude-*"]}


def pod_of(done):
    return done.objects["Job", "agent"]["spec"]["template"]["spec"]


def test_real_keys_are_in_no_manifest_and_only_the_gateway_refers_to_them(kube):
    done = kube({"inference": {"backends": [BACKEND]}}, env={"MODEL_KEY": "made-up-key"})
    assert done.returncode == 0 and "made-up-key" not in done.stdout + done.stderr
    assert "kubectl create secret generic run-keys --from-file=MODEL_KEY=" in done.stderr
    users = [name for name, item in done.objects.items() if "run-keys" in json.dumps(item)]
    assert users == [("Deployment", "gateway")]


def test_the_agent_mounts_no_secret_and_has_one_exit(kube):
    done = kube()
    (agent,) = pod_of(done)["containers"]
    names = [mount["name"] for mount in agent["volumeMounts"]]
    assert names == ["scratch-tmp", "scratch-shm", "scratch-agent", "write-0"]
    assert "subPath" not in json.dumps(pod_of(done))  # Kata has none.
    spec = done.objects["NetworkPolicy", "agent"]["spec"]
    gateway = done.objects["Deployment", "gateway"]["spec"]["template"]["metadata"]["labels"]
    assert sorted(spec["policyTypes"]) == ["Egress", "Ingress"] and spec["ingress"] == []
    assert spec["egress"] == [
        {
            "to": [{"podSelector": {"matchLabels": gateway}}],
            "ports": [{"port": 8443, "protocol": "TCP"}],
        }
    ]


def test_limits_become_the_container_s(kube):
    pod = pod_of(kube({"process": {"limits": {"cpu": 0.5, "memory": "1GiB", "scratch": "1MiB"}}}))
    assert pod["containers"][0]["resources"]["limits"] == {"cpu": "500m", "memory": "1073741824"}
    scratch = [v["emptyDir"] for v in pod["volumes"] if v["name"].startswith("scratch")]
    assert [each["medium"] for each in scratch] == ["Memory"] * 3
    assert sum(int(each["sizeLimit"]) for each in scratch) == 1048576


def test_the_runtime_class_follows_the_policy(kube):
    assert pod_of(kube({"runtime": "gvisor"}))["runtimeClassName"] == "gvisor"
    firecracker = ["--runtime-class", "kata-fc"]
    assert pod_of(kube({"runtime": "microvm"}, flags=firecracker))["runtimeClassName"] == "kata-fc"
    weaker = kube({"runtime": "microvm"}, flags=["--runtime-class", "runc"])
    assert (weaker.returncode, weaker.stdout) == (2, "")


@pytest.mark.parametrize(
    ("parts", "key"),
    [
        ({"filesystem": {"absent": [".env"]}}, "filesystem.absent"),
        ({"filesystem": {"read": ["vendor"]}}, "filesystem.read"),
        ({"filesystem": {"write": ["/opt"]}}, "filesystem.write"),
        ({"filesystem": {"home": "a"}}, "filesystem.home"),
        ({"network": {"tunnels": ["db.test:5432"]}}, "network.tunnels"),
        ({"network": {"rules": ["GET localhost/ -> allow"]}}, "network"),
        ({"network": {"rules": ["GET a.test/ -> ask"]}}, "network.rules"),
        ({"network": {"leaks": {}}}, "network.leaks"),
        ({"process": {"limits": {"pids": 10}}}, "process.limits.pids"),
        ({"process": {"limits": {"disk": "1GiB"}}}, "process.limits.disk"),
        ({"inference": {"backends": [BACKEND | {"key": {"file": "/k"}}]}}, "inference.backends"),
        ({"on-violation": "rebuild"}, "on-violation"),
    ],
)
def test_a_key_that_a_pod_cannot_enforce_is_an_error(kube, tmp_path, parts, key):
    done = kube(parts)
    assert (done.returncode, done.stdout) == (2, "")
    _, line, said = done.stderr.split(":", 2)
    assert said.startswith(f" {key}: ") and "fix: " in said
    assert key.split(".")[-1] in (tmp_path / "policy.yaml").read_text().splitlines()[int(line) - 1]


def test_a_pod_refuses_root_by_name(kube):
    """The key needs an image, which a pod refuses too. Neither error may hide the other."""
    image = {"filesystem": {"image": "docker://registry.example.com/task:v1"}}
    done = kube(image | {"process": {"user": "root"}})
    assert (done.returncode, done.stdout) == (2, "")
    for parts, named in ((image, False), (image | {"process": {"user": "root"}}, True)):
        keys = [key for key, _, _ in faults(policy_from_dict(policy_of(parts)))]
        assert (("process", "user") in keys) == named
