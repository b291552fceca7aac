"""All the manifests of a run, in the order in which they must be created."""

import json
import secrets
from datetime import timedelta

from sandbox_certs.authority import CERT_FILE, KEY_FILE, Authority
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import MIB, to_json
from sandbox_tools.kube import job, services
from sandbox_tools.kube.run import HOME, VALKEY_PORT, Manifest, Run

VERSION = 1


def manifests(run: Run) -> list[Manifest]:
    found = [_policy(run), *_certificates(run)]
    if run.policy.inference.backends:
        found += [_valkey_secret(run), *services.valkey(run)]
    # The Job is last: its pod learns only of Services that exist when it starts.
    return [*found, *services.gateway(run), *job.job(run)]


def _policy(run: Run) -> Manifest:
    data = {
        "policy.yaml": run.policy_text,
        "sealed.json": to_json(run.policy),
        "run.json": json.dumps({"v": VERSION, "argv": run.argv, "env": {"HOME": HOME, **run.env}}),
    }
    if sum(len(text.encode()) for text in data.values()) > MIB:
        raise PolicyError("the policy does not fit in a ConfigMap of 1 MiB", "use fewer rules")
    return run.manifest("v1", "ConfigMap", "policy", immutable=True, data=data)


def _certificates(run: Run) -> list[Manifest]:
    """The client CA's key is dropped here, so no second sandbox can ever be admitted."""
    authority, clients = Authority.ephemeral(), Authority.ephemeral()
    life = timedelta(days=30, seconds=run.policy.process.limits.time)
    cert, key = clients.issue([run.name], client=True, life=life)
    gateway = {KEY_FILE: authority.key_file(), "client-ca.pem": clients.ca_pem}
    sidecar = {"client.pem": cert, "client.key": key}
    return [
        _secret(run, part, {k: v.decode() for k, v in {CERT_FILE: authority.ca_pem, **it}.items()})
        for part, it in (("gateway", gateway), ("relay", sidecar))
    ]


def _valkey_secret(run: Run) -> Manifest:
    password = secrets.token_hex(24)
    entries = {
        "url": f"valkey://:{password}@{run.named('valkey')}:{VALKEY_PORT}",
        "valkey.conf": f"requirepass {password}\ndir /data\nappendonly yes\nappendfsync always\n",
    }
    return _secret(run, "valkey", entries)


def _secret(run: Run, part: str, entries: dict[str, str]) -> Manifest:
    return run.manifest("v1", "Secret", part, immutable=True, stringData=entries)
