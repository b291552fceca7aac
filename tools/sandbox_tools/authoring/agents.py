"""Where the user's agents send their calls, as their own settings say. No key is ever read."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sandbox_policy.canonical import is_loopback
from sandbox_tools.authoring import document
from sandbox_tools.authoring.discover import Host
from sandbox_tools.authoring.document import Document


def with_base_urls(host: Host, preset: str) -> str:
    """Fills in each `${NAME:-URL}`: the user's own value for that variable, or else the URL."""

    def chosen(match: re.Match[str]) -> str:
        name, default = match.groups()
        own = os.environ.get(name)
        if not own and name in _IN_SETTINGS:
            with suppress(LookupError, TypeError, ValueError):  # Not set, or unreadable to it too.
                own = str(_IN_SETTINGS[name](host))
        if not own or not (url := host.url(own, "base URL")):
            return default
        if url.scheme != "https" and not is_loopback(url.hostname or ""):
            host.notes.append(f"left out {name}: the key would go to {url.netloc} unencrypted")
            return default
        if url.geturl() != default:
            host.notes.append(f"model calls and the key go to {url.geturl()}, as your settings say")
        return url.geturl()

    return re.sub(r"\$\{(\w+):-(\S+?)\}", chosen, preset)


def backends_with_keys(host: Host) -> Document:
    """For an agent that speaks every API: those of the other agents' backends that have a key."""
    found: Document = {}
    for name in ("claude-code", "codex"):
        text = Path(__file__).with_name("presets").joinpath(f"{name}.yaml").read_text("utf-8")
        if os.environ.get(document.read(text)["preset"]["keys"][0]):
            document.merge(found, document.read(with_base_urls(host, text))["inference"])
    if not found:
        host.notes.append("no key is set, so no model is allowed yet: add one under `inference`")
    return {"inference": found}


def _claude(host: Host) -> object:
    settings = json.loads(host.settings(Path.home() / ".claude/settings.json"))
    return settings["env"]["ANTHROPIC_BASE_URL"]


def _codex(host: Host) -> object:
    settings = tomllib.loads(host.settings(Path.home() / ".codex/config.toml"))
    if (name := settings.get("model_provider", "openai")) == "openai":
        return settings["openai_base_url"]
    provider = settings["model_providers"][name]
    if provider.get("env_key") != "OPENAI_API_KEY":  # Or one provider would get another's key.
        host.notes.append(f"Codex's provider {name} has its own key: put both in the backend")
        return ""
    return provider["base_url"]


_IN_SETTINGS: dict[str, Callable[[Host], object]] = {
    "ANTHROPIC_BASE_URL": _claude,
    "OPENAI_BASE_URL": _codex,
}
