"""Warnings about a valid policy that may not do what its author means."""

import os
from collections.abc import Iterator
from typing import Any

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_policy.canonical import join_authority
from sandbox_policy.notices import Notice, placed_notices
from sandbox_policy.paths import Pattern
from sandbox_policy.rules import REFUSING, Rule, covers_host
from sandbox_policy.sealed import Policy
from sandbox_policy.trie import Trie
from sandbox_policy.units import format_duration, is_decimal_size, parse_size
from sandbox_runner.cli.refused.folding import READS
from sandbox_tools.authoring.index import deciders, narrowed, positions
from sandbox_tools.authoring.meeting import hosts_meet
from sandbox_tools.authoring.risks import way_out
from sandbox_tools.authoring.samples import Sampler

# Features with which the provider calls a host of the sandbox's choosing.
_REACHING = ("mcp", "url-sources", "web-fetch", "web-search", "other-tools")


def findings(policy: Policy) -> list[Notice]:
    checks = (placed_notices, _shadowed, _asking, _paths, _idle_credentials, _leak)
    return [finding for check in checks for finding in check(policy)]


def decimal_sizes(data: dict[str, Any]) -> Iterator[str]:
    """How each size in a valid file was read, if some tools would read it otherwise."""
    for domain in ("network", "process"):
        for key, value in ((data.get(domain) or {}).get("limits") or {}).items():
            if is_decimal_size(value):
                size = f"{value} is {parse_size(value):,} bytes"
                yield f"{domain}.limits.{key}: {size}; KiB, MiB and GiB are powers of 1024"


def _shadowed(policy: Policy) -> Iterator[Notice]:
    rules = policy.network.rules
    tries, sampler, first = narrowed(rules, Trie), Sampler(rules), positions(rules)
    for index, rule in enumerate(rules):
        place = ("network", "rules", index)
        # As written: a deny that catches only other spellings is not doing its job.
        samples = sampler.within(rule._replace(action="allow"))
        winners = {first[won] for s in samples if (won := tries(s).decide(*s).rule)}
        earlier = [rules[n] for n in sorted(winners) if n < index]
        if earlier and index not in winners:
            same = all(r.conditions == rule.conditions for r in earlier)
            fix = "remove it" if same else "move it above that rule: the first match wins"
            yield Notice(place, f"`{rule}` can never match: `{earlier[0]}` shadows it", fix)
        elif rule.action in REFUSING or rule.inspected:
            for other in earlier:
                opens = other.action == "allow" or other.host == "*"
                if opens and _detail(other) < _detail(rule):
                    cause = f"`{rule}` is partly shadowed by the broader `{other}`"
                    yield Notice(place, cause, "move it above that rule: the first match wins")
                    break


def _detail(rule: Rule) -> tuple[bool, bool, int]:
    named = sum(segment not in ("*", "**") for segment in rule.segments)
    return "*" not in rule.host, rule.host != "*", named + len(rule.query) + rule.exact


def _asking(policy: Policy) -> Iterator[Notice]:
    for index, rule in enumerate(policy.network.rules):
        place = ("network", "rules", index)
        if rule.host == "*":
            cause = f"`{rule}` lets the command choose the host, and a URL can carry data out"
            yield Notice(place, cause, "say yes only to hosts that you know, or name them instead")
        if rule.lasts:
            unseen = "requests and their bodies" if rule.methods - READS else "requests"
            cause = f"after one yes, `{rule}` passes {unseen} unseen"
            cause += f" for {format_duration(rule.lasts)}"
            yield Notice(place, cause, "to see each one, remove `for=`")


def _paths(policy: Policy) -> Iterator[Notice]:
    home = os.path.expanduser("~")
    for path in (Pattern(entry).text for entry in policy.filesystem.write):
        # A file that is still to be made shows only in its name.
        named_so = not os.path.exists(path) and os.path.splitext(path)[1][1:].isalpha()
        if os.path.isfile(path) or named_so:
            yield Notice(
                ("filesystem", "write"),
                f"{path} is a single file, so a program that saves by renaming over it will fail",
                "grant its folder, or keep the program's settings in a private home (`home: NAME`)",
            )
    for key in ("read", "write"):
        for path in getattr(policy.filesystem, key):
            if Pattern(path).covers(home):
                yield Notice(
                    ("filesystem", key),
                    f"{path} holds your whole home folder, with its keys and tokens",
                    "grant the folders that the command needs; it has a private home already",
                )


def _idle_credentials(policy: Policy) -> Iterator[Notice]:
    hosts = {rule.host for rule in policy.network.rules if rule.action not in REFUSING}
    hosts.update(backend.host for backend in policy.inference.backends)
    for index, credential in enumerate(policy.network.credentials):
        if not any(
            covers_host(host, scope.host)
            or covers_host(scope.host, host)
            or ("*" in scope.host and "*" in host != "*" and hosts_meet(host, scope.host))
            for scope in credential.scopes
            for host in hosts
        ):
            yield Notice(
                ("network", "credentials", index),
                f"no rule allows a request to the hosts that {credential.env} is for",
                "add a rule: a credential allows nothing by itself",
            )


def _leak(policy: Policy) -> Iterator[Notice]:
    """Text that an agent reads can tell it to send what it can see to where it can write."""
    filesystem, network = policy.filesystem, policy.network
    private = [p for p in (*filesystem.write, *filesystem.read) if p not in SYSTEM_PATHS]
    private += [f"what {credential.env} opens" for credential in network.credentials]
    decider, sampler = deciders(policy), Sampler(network.rules)
    inputs: list[str] = []
    exits: list[tuple[tuple[str | int, ...], str]] = []
    # The marks of each rule whose replies the agent may read, but for a guarded way out's own.
    reading = [r for r in network.rules if r.action == "allow"]
    marks = {r.marks: r for r in reading if not r.ask_after or r.methods & (READS | {"ANY"})}
    for rule, index in positions(network.rules).items():
        if rule.action != "allow" or (inputs and not way_out(rule)):
            continue
        if any(decider(s).decide(*s).rule == rule for s in sampler.within(rule)):
            inputs.append(rule.host)
            if not (how := way_out(rule)):
                continue
            if rule.ask_after:
                unmarked = (r for each, r in marks.items() if set(each).isdisjoint(rule.ask_after))
                if not (gap := next(unmarked, None)):
                    continue
                how += f", and does not ask after `{gap}`, which lacks marks={rule.ask_after[0]}"
            exits.append((("network", "rules", index), f"`{rule}` {how}"))
    for tunnel in network.tunnels:
        inputs.append(tunnel.host)
        exits.append((("network", "tunnels"), f"the tunnel to {join_authority(*tunnel)}"))
    for index, backend in enumerate(policy.inference.backends):
        for feature in filter(_REACHING.__contains__, backend.allow):
            inputs.append(feature)
            exits.append((("inference", "backends", index), f"the provider's {feature}"))
    if private and exits:
        more = f", and {len(exits) - 1} more" if exits[1:] else ""
        yield Notice(
            exits[0][0],
            f"this policy joins private data ({private[0]}), untrusted input ({inputs[0]}) and a"
            f" way to write out ({exits[0][1]}{more})",
            "text that the agent reads could tell it to leak the data. Put `marks=web` on each rule"
            " that reads and `ask-after=web` on the way out, make the way out `-> ask`, or remove"
            " one of the three; `send=64KiB` only caps how much can leave",
        )
