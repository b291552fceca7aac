"""What all the manifests of one run share."""

from typing import Any, NamedTuple

from sandbox_policy.sealed import Policy

Manifest = dict[str, Any]

HOME = "/home/agent"
POLICY_DIR, SECRET_DIR = "/etc/sandbox-gateway/policy", "/etc/sandbox-gateway/secret"
LINK_PORT, ADMIN_PORT, VALKEY_PORT = 8443, 9090, 6379
UID = 10001


class Run(NamedTuple):
    name: str
    namespace: str | None
    policy: Policy
    policy_text: str
    argv: list[str]
    env: dict[str, str]
    image: str
    gateway_image: str
    valkey_image: str
    runtime_class: str
    replicas: int

    def named(self, part: str) -> str:
        return f"{self.name}-{part}"

    def labels(self, part: str) -> dict[str, str]:
        return {
            "app.kubernetes.io/name": "sandbox-gateway",
            "app.kubernetes.io/instance": self.name,
            "app.kubernetes.io/component": part,
        }

    def manifest(self, api: str, kind: str, part: str, **fields: Any) -> Manifest:
        metadata = {
            "name": self.named(part),
            **({"namespace": self.namespace} if self.namespace else {}),
            "labels": self.labels(part),
            "annotations": {"sandbox-gateway/policy": self.policy.digest},
        }
        return {"apiVersion": api, "kind": kind, "metadata": metadata, **fields}

    def pod(self, part: str, **spec: Any) -> Manifest:
        """A pod template that meets the `restricted` Pod Security level."""
        security = {
            "runAsNonRoot": True,
            "runAsUser": UID,
            "runAsGroup": UID,
            "fsGroup": UID,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return {
            "metadata": {"labels": self.labels(part)},
            "spec": {"automountServiceAccountToken": False, "securityContext": security, **spec},
        }

    def policy_volume(self) -> Manifest:
        return {"name": "policy", "configMap": {"name": self.named("policy")}}

    def secret_volume(self, part: str) -> Manifest:
        return {"name": "secret", "secret": {"secretName": self.named(part), "defaultMode": 0o440}}

    def network_policy(self, part: str, **directions: list[Manifest]) -> Manifest:
        """Allow the given `ingress` or `egress` rules, and nothing else in those directions."""
        spec = {
            "podSelector": {"matchLabels": self.labels(part)},
            "policyTypes": [direction.title() for direction in directions],
            **directions,
        }
        return self.manifest("networking.k8s.io/v1", "NetworkPolicy", part, spec=spec)

    def peer(self, direction: str, part: str, port: int) -> Manifest:
        pods = [{"podSelector": {"matchLabels": self.labels(part)}}]
        return {direction: pods, "ports": [{"port": port, "protocol": "TCP"}]}


def container(name: str, image: str, command: list[str], **fields: Any) -> Manifest:
    security = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    return {"name": name, "image": image, "command": command, **fields, "securityContext": security}


def resources(cpu: str, memory: str) -> Manifest:
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": memory}}


def mount(name: str, path: str, **fields: Any) -> Manifest:
    return {"name": name, "mountPath": path, **fields}


def private_mounts() -> list[Manifest]:
    return [mount("policy", POLICY_DIR, readOnly=True), mount("secret", SECRET_DIR, readOnly=True)]
