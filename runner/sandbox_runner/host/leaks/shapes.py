"""The shapes of well-known keys, from Kingfisher's rules. Only their list is used."""

import re

import kingfisher_sdk

from sandbox_policy.extras import how_to_install
from sandbox_runner.errors import SandboxError

# Only keys that begin with their issuer's own mark. The other rules guess from nearby words.
_MARKED = re.compile(r"(?:\(\?i\))?(?:\\b)?\(*(?:(?:[\w-]|\\\.){3}|\(\?:[\w|\[\]-]+\)[\w\[])")
_GUESSES = re.compile(r":\{1,3\}=|\(\?:\.[|*]|\[\\s\\S|://")
_PUBLIC = re.compile(r"public-key|posthog-project|client-sdk|mobile-sdk")  # Meant to be sent.
# The rules are for source files. In a request, a key also stands beside `&`, `%20` or `\n`.
_THEIR_END = r"""(?:\\?['"\x60]|[\s;]|\\[nr]|$)"""
_END = r"(?:[^\w-]|\z)"
_START = r"(?:\b|\\[nrt]|%[0-9A-Fa-f]{2})"
# Their rule waits for the key's last line, by when the rest has left.
_PRIVATE_KEY = (
    r"PRIVATE(?:[ +]|%20)KEY-----(?:\s|\\{1,2}[rn]|%0[ADad]){1,16}"
    r"(?:[A-Za-z0-9+/]|\\/|%2[BFbf]){64}"
)


def shapes(cache: str | None) -> list[list[str]]:
    """Names and expressions. Without a `cache`, the library takes seconds to load them."""
    rules = kingfisher_sdk.Rules(confidence="high", cache=bool(cache), cache_dir=cache)
    found = []
    for rule in [rules.detail(each["id"]) for each in rules.metadata() if each["visible"]]:
        name, pattern = rule["id"].split(".")[1], rule["pattern"]
        if rule["path"] or _PUBLIC.search(name) or _GUESSES.search(pattern):
            continue
        if _MARKED.match(pattern):
            pattern = re.sub(r"^(\(\?i\))?\\b", lambda start: (start[1] or "") + _START, pattern)
            found.append([f"the shape {name}", pattern.replace(_THEIR_END, _END)])
    if not found:
        fix = how_to_install("leaks")
        raise SandboxError("this release of Kingfisher has no shapes for network.leaks", fix)
    return [*found, ["the shape private-key", _PRIVATE_KEY]]
