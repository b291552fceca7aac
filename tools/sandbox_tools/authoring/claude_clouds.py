"""Carries over a Claude Code that is set up for Bedrock or Vertex. No key's value is kept."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from sandbox_policy.extras import how_to_install
from sandbox_tools.authoring.discover import Host
from sandbox_tools.authoring.document import Document

_MODEL_VARIABLE = re.compile(r"ANTHROPIC_(DEFAULT_[A-Z]+_|SMALL_FAST_)?MODEL")
_NAME = re.compile(r"[\w.:-]+", re.ASCII)


def in_use(host: Host) -> str | None:
    settings = _settings(host)
    for api in ("bedrock", "vertex"):
        if settings.get(f"CLAUDE_CODE_USE_{api.upper()}", "").lower() in ("1", "true", "yes", "on"):
            return api
    return None


def carry_over(host: Host, preset: Document) -> None:
    """Puts the cloud in place of the preset's own backend."""
    if not (api := in_use(host)):
        return
    settings = _settings(host)
    backend = _bedrock(host, settings) if api == "bedrock" else _vertex(host, settings)
    chosen = {name: value for name, value in settings.items() if _MODEL_VARIABLE.fullmatch(name)}
    backend["models"] += sorted({value for value in chosen.values() if value.startswith("arn:")})
    preset["inference"]["backends"] = [backend]
    if api == "bedrock":  # It asks for this list at each start, and does well without.
        preset["network"]["rules"].append(f"GET {backend['url']}/inference-profiles -> drop")
    preset["process"]["env"].append(f"CLAUDE_CODE_USE_{api.upper()}=1")
    preset["process"]["env"] += [f"{name}={value}" for name, value in sorted(chosen.items())]
    host.notes.append(f"model calls go to {backend['url']}, as your settings say")
    if vendor := backend["key"].get("cloud"):
        host.notes.append(f"your login needs its library: {how_to_install(vendor)}")


def _bedrock(host: Host, settings: dict[str, str]) -> Document:
    region = _name(host, settings, "AWS_REGION", "us-east-1")
    key = {"cloud": "aws", "region": region}
    if settings.get("AWS_BEARER_TOKEN_BEDROCK"):
        key = {"env": "AWS_BEARER_TOKEN_BEDROCK"}
    elif profile := settings.get("AWS_PROFILE"):
        key["profile"] = profile
    own = _base(host, settings, "ANTHROPIC_BEDROCK_BASE_URL")
    url = own or f"https://bedrock-runtime.{region}.amazonaws.com"
    return {"api": "bedrock", "url": url, "key": key, "models": ["*anthropic.claude-*"]}


def _vertex(host: Host, settings: dict[str, str]) -> Document:
    region = _name(host, settings, "CLOUD_ML_REGION", "global")
    project = _name(host, settings, "ANTHROPIC_VERTEX_PROJECT_ID", "my-project")
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    usual = f"https://{hosts.get(region, f'{region}-aiplatform')}.googleapis.com/v1"
    base = _base(host, settings, "ANTHROPIC_VERTEX_BASE_URL") or usual
    url = f"{base.removesuffix('/v1')}/v1/projects/{project}/locations/{region}"
    return {"api": "vertex", "url": url, "key": {"cloud": "google"}, "models": ["claude-*"]}


def _name(host: Host, settings: dict[str, str], variable: str, default: str) -> str:
    if _NAME.fullmatch(value := settings.get(variable, "")):
        return value
    host.notes.append(f"{variable} is not set, so the backend has {default}: check its `url`")
    return default


def _base(host: Host, settings: dict[str, str], variable: str) -> str | None:
    url = host.url(settings[variable], "base URL") if settings.get(variable) else None
    return url.geturl().rstrip("/") if url else None


def _settings(host: Host) -> dict[str, str]:
    found = dict(os.environ)
    with suppress(LookupError, TypeError, ValueError, AttributeError):  # Unreadable to it too.
        written = json.loads(host.settings(Path.home() / ".claude/settings.json"))["env"]
        found |= {name: str(value) for name, value in written.items()}
    return found
