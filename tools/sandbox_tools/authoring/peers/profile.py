"""OpenShell's provider profiles: one group of endpoints, and the secrets that go to them."""

from sandbox_policy.canonical import DEFAULT_PORTS, join_authority
from sandbox_policy.endpoints import is_model_host
from sandbox_tools.authoring.peers import openshell
from sandbox_tools.authoring.peers.draft import Draft, Section


class _Secret(Section):
    name: str = ""
    description: str = ""
    required: bool = False
    env_vars: list[str] = []
    auth_style: str = ""
    header_name: str = ""


class Profile(Section):
    id: str
    display_name: str = ""
    description: str = ""
    category: str = ""
    credentials: list[_Secret] = []
    endpoints: list[openshell.Endpoint]
    binaries: list[str] = []


def carry(profile: Profile, *, strict: bool) -> Draft:
    group = {"endpoints": profile.endpoints, "binaries": [{"path": p} for p in profile.binaries]}
    file = openshell.File.model_validate({"version": "1", "network_policies": {profile.id: group}})
    draft = openshell.carry(file, strict=strict)
    draft.leave_others(profile.model_copy(update={"endpoints": []}))
    open_to = [rule for rule, _ in draft.rules if rule.action == "allow"]
    # A one-label host is a wider pattern here, which only a deny before it narrows.
    scopes = [
        f"{join_authority(rule.host, rule.port, DEFAULT_PORTS['https'])}/"
        for rule in open_to
        if rule.scheme == "https" and "*" not in rule.host
    ]
    for secret in profile.credentials:
        what = f"credential {', '.join(secret.env_vars) or secret.name}"
        if any(is_model_host(rule.host) for rule in open_to):
            # Here a secret is added to every request in its scope, asked for or not.
            draft.leave(what, "a model's key goes only to its backend, as that backend's `key`")
        elif secret.auth_style not in ("bearer", "header") or not (secret.env_vars and scopes):
            draft.leave(what, "it names no header, variable or host; see network.credentials")
        else:
            first, *others = secret.env_vars
            entry = {"env": first, "for": list(dict.fromkeys(scopes))}
            header = {"header": secret.header_name} if secret.header_name else {}
            draft.add("network", "credentials", entry | header)
            draft.drafted.append(f"a credential. Set {first} on the host, or remove it")
            if others:
                draft.leave(", ".join(others), f"the secret is read from {first} alone")
            if any("*" in rule.host for rule in open_to):
                draft.leave(f"{first} on patterns of hosts", "add them to its `for` if it may go")
    return draft
