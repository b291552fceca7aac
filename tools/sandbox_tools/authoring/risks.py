"""What a rule lets out, in words for the person who reviews it."""

from sandbox_policy.addresses import destination, non_public_kind
from sandbox_policy.rules import Rule, is_glob_host
from sandbox_runner.cli.refused.folding import READS


def way_out(rule: Rule) -> str:
    """How an allow could put data where another party reads it; "" if only through a URL."""
    if "WS" in rule.methods:
        return "opens a two-way socket"
    fetch = rule.methods - READS == {"POST"} and rule.segments[-1:] == ("git-upload-pack",)
    if rule.methods - READS and not fetch and rule.graphql != ("query",):
        return "sends a request body"
    if is_glob_host(rule.host):
        return "reaches any host that fits its pattern, which others may own"
    return "reaches any subdomain, which others may own" if rule.host[0] == "*" else ""


def nearness(host: str) -> str | None:
    """Which kind of address off the public internet a host names, if any."""
    try:
        return non_public_kind(destination(host.strip("[]")))
    except ValueError:
        return "loopback" if host.lower().rstrip(".").rpartition(".")[2] == "localhost" else None
