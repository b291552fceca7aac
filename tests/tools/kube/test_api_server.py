"""The manifests against a real kube-apiserver and etcd, on loopback. No node runs them."""

import contextlib
import copy
import json
import os
import subprocess

import pytest

from sandbox_certs.authority import Authority
from sandbox_tools.bench.lab import free_port, server
from support.gateway import until

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
POLICY = {
    "network": {"rules": ["GET api.example.com/v1 -> allow"]},
    "inference": {"backends": [{"api": "openai", "key": {"env": "KEY"}, "models": ["*"]}]},
}


@pytest.fixture
def kubectl(tmp_path):
    authority = Authority.create(tmp_path / "ca")
    cert, key = authority.issue(["127.0.0.1"])
    for name, data in {"cert": cert, "key": key, "tokens": b"t,admin,1,system:masters\n"}.items():
        (tmp_path / name).write_bytes(data)
    store, peer, port = free_port(), free_port(), free_port()
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    etcd = [
        *("etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer_url}"),
        *(f"--listen-client-urls={store_url}", f"--advertise-client-urls={store_url}"),
        *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
    ]
    api = [
        *("kube-apiserver", f"--etcd-servers={store_url}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *(
            "--tls-cert-file=../cert",
            "--tls-private-key-file=../key",
            "--token-auth-file=../tokens",
        ),
        *("--service-account-key-file=../cert", "--service-account-signing-key-file=../key"),
        *("--service-account-issuer=https://localhost", "--authorization-mode=RBAC"),
    ]

    def kubectl(*words, objects=()):
        flags = [f"--server=https://127.0.0.1:{port}", "--token=t", "--warnings-as-errors"]
        return subprocess.run(
            ["kubectl", *flags, f"--certificate-authority={tmp_path}/ca/ca.pem", *words],
            input=json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)}),
            env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )

    with contextlib.ExitStack() as stack:
        for argv, listens in ((etcd, store), (api, port)):
            (folder := tmp_path / argv[0]).mkdir()
            stack.enter_context(server(argv, folder, listens, os.sched_getaffinity(0)))
        until(lambda: kubectl("get", "--raw=/readyz").returncode == 0, 120)
        yield kubectl


def thing(kind, name, api="v1", labels=None, **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}


def test_a_restricted_namespace_accepts_the_manifests_and_their_pods(kube, kubectl):
    def create(*objects):
        return kubectl("-n", "agents", "create", "--validate=strict", "-f", "-", objects=objects)

    namespace = thing("Namespace", "agents", labels=RESTRICTED)
    assert create(namespace, thing("ServiceAccount", "default")).returncode == 0
    objects = kube(POLICY, flags=["--namespace", "agents"]).objects
    done = create(*objects.values())
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count("created") == 12

    # Pod Security is enforced on pods, which the absent controllers would make from the templates.
    pods = {
        part: thing("Pod", part, spec=item["spec"]["template"]["spec"])
        for (kind, part), item in objects.items()
        if kind in ("Job", "Deployment")
    }
    assert 'RuntimeClass "gvisor" not found' in create(pods["agent"]).stderr
    create(thing("RuntimeClass", "gvisor", "node.k8s.io/v1", handler="runsc"))
    loose = copy.deepcopy(pods["agent"])
    del loose["spec"]["containers"][0]["securityContext"]
    assert "violates PodSecurity" in create(loose).stderr
    done = create(*pods.values())
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.count("created") == 3

    edit = json.dumps({"data": {"policy.yaml": "wider"}})
    assert "immutable" in kubectl("-n", "agents", "patch", "cm", "run-policy", "-p", edit).stderr
