"""Completes a key's `cloud` from where the key is sent, and checks a cloud backend's URL."""

import re
from collections.abc import Sequence

from sandbox_policy import sealed
from sandbox_policy.apis import VERTEX_PATH
from sandbox_policy.clouds import AWS_HOST
from sandbox_policy.errors import PolicyError
from sandbox_policy.load import model

_SETTINGS = {"aws": ("profile", "region", "service"), "google": ("scope",), "azure": ("scope",)}
_MAKE_KEYS = ("sts", "iam", "s3express")  # What they answer is a key of its own.
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AZURE_MODELS = "https://cognitiveservices.azure.com/.default"
_VENDORS = {"bedrock": "aws", "vertex": "google", "azure": "azure"}


def cloud(key: model.Key, hosts: Sequence[str], api: str | None) -> sealed.Cloud | None:
    """`hosts` are those that the key goes to, and `api` is their backend's, if they have one."""
    for name in ("profile", "region", "service", "scope"):
        if getattr(key, name) and name not in _SETTINGS.get(key.cloud or "", ()):
            vendors = " or ".join(vendor for vendor, names in _SETTINGS.items() if name in names)
            raise PolicyError(f"`{name}` is only for a key with `cloud: {vendors}`", "remove it")
    if key.cloud is None:
        return None
    if (vendor := _VENDORS.get(api or "", key.cloud)) != key.cloud:
        raise PolicyError(f"{api} takes no key of {key.cloud}'s", f"write `cloud: {vendor}`")
    if key.cloud == "aws":
        return _aws(key, hosts, api)
    scope = key.scope or (_GOOGLE_SCOPE if key.cloud == "google" else api and _AZURE_MODELS)
    if not scope:
        fix = "add one, like `scope: https://storage.azure.com/.default`"
        raise PolicyError("a token of Azure's needs a scope", fix)
    return sealed.Cloud(key.cloud, scope=scope)


def _aws(key: model.Key, hosts: Sequence[str], api: str | None) -> sealed.Cloud:
    if key.profile and (key.env or key.file or key.command):
        raise PolicyError("a profile is part of the host's login", "remove it, or the other source")
    found = [AWS_HOST.fullmatch(host) for host in hosts]

    def shared(group: int) -> str:
        values = {match[group] if match else "" for match in found}
        return values.pop() if len(values) == 1 else ""

    service = key.service or ("bedrock" if api == "bedrock" else shared(1))
    service = "bedrock" if service == "bedrock-runtime" else service
    region = key.region or shared(2)
    for name, value, example in (("service", service, "s3"), ("region", region, "us-east-1")):
        if not re.fullmatch(r"[a-z0-9-]{1,64}", value):
            cause = f"a signature needs one {name}, in lower case, and the host does not give it"
            raise PolicyError(cause, f"add it to the key, like `{name}: {example}`")
    if service in _MAKE_KEYS:
        raise PolicyError(
            f"{service} would hand the sandbox keys of its own",
            "remove it; to use a role, name a `profile` that assumes it",
        )
    return sealed.Cloud("aws", key.profile or "", region, service)


def check_url(api: str, path: str | None, example: str) -> None:
    if path is None:
        raise PolicyError(f"{api} has no one URL", f"add yours, like `url: {example}`")
    if api == "vertex" and not VERTEX_PATH.fullmatch(path):
        raise PolicyError("this URL pins no project and location", f"write it like {example}")
    if api == "azure" and re.search(r"/(openai|anthropic)(/|$)", path):
        raise PolicyError("the URL is the resource's, with no API's path", f"write {example}")
