"""How long a decision takes, and how long a policy takes to load."""

import json
import random
import time
from collections.abc import Callable, Sequence

from sandbox_policy import Policy, parse_policy
from sandbox_policy.decider import Decider
from sandbox_policy.rules import Rule
from sandbox_policy.scan import Scan
from sandbox_policy.trie import Trie
from sandbox_tools.bench.figures import BenchError, Figures, percentile

SIZES = (10, 1_000, 100_000)
_SCANNED = 1_000
_URLS = 1_000
_Request = tuple[str, str, str, int, str, str]


def ordinary_rules(count: int) -> list[str]:
    """A hundred rules to a host, and one in ten a deny."""
    return [
        f"GET,HEAD api{n // 100}.example.com/v1/service{n} -> {'deny' if n % 10 == 9 else 'allow'}"
        for n in range(count)
    ]


def _wildcard_rules(count: int) -> list[str]:
    """Every mix of `*` and a name in four segments, so that each request forks at every step."""
    return [
        f"GET *.zone{n // 160}.example.com/"
        + "/".join("*" if n >> bit & 1 else "x" for bit in range(4))
        + f"/leaf{n // 16} -> allow"
        for n in range(count)
    ]


def policy_text(rules: Sequence[str]) -> str:
    lines = "".join(f"    - {json.dumps(rule)}\n" for rule in rules)
    return f"filesystem: {{}}\nprocess: {{}}\ninference: {{}}\nnetwork:\n  rules:\n{lines}"


def measure_rules(figures: Figures, rounds: int, own: Policy | None) -> None:
    cases: dict[str, tuple[Callable[..., object], list[_Request]]] = {}
    for size in SIZES:
        text = policy_text(ordinary_rules(size))
        for _ in range(rounds):
            start = time.perf_counter()
            policy = parse_policy(text)
            Decider(policy)
            figures.add(
                "load", f"{size:,} rules", {"load and compile, s": time.perf_counter() - start}
            )
        rules, wild = policy.network.rules, parse_policy(policy_text(_wildcard_rules(size)))
        trie = Trie(rules)
        cases[f"ordinary, {size:,} rules"] = trie.decide, _requests(rules, "/items/42")
        cases[f"ambiguous, {size:,} rules"] = trie.decide, _requests(rules, "/@a%2fb;v=1")
        wild_trie = Trie(wild.network.rules)
        cases[f"wildcards, {size:,} rules"] = wild_trie.decide, _requests(wild.network.rules, "")
        if size == SIZES[-1]:  # With this few URLs, all stays in the CPU's caches.
            few = cases[f"ordinary, {size:,} rules"][1][: SIZES[0]] * (_URLS // SIZES[0])
            cases[f"ordinary, {size:,} rules, {SIZES[0]} URLs"] = trie.decide, few
        if size == _SCANNED:
            scan, requests = Scan(rules), cases[f"ordinary, {size:,} rules"][1]
            if any(scan.decide(*request) != trie.decide(*request) for request in requests):
                raise BenchError("the trie and the scan disagree")
            cases[f"plain scan, {size:,} rules"] = scan.decide, requests
    if own and own.network.rules:
        cases["your policy"] = Trie(own.network.rules).decide, _requests(own.network.rules, "")
    for _ in range(rounds):
        for name, (decide, requests) in sorted(cases.items(), key=lambda case: case[0].split()[0]):
            figures.add("rules", name, _latency(decide, requests))


def _requests(rules: Sequence[Rule], tail: str) -> list[_Request]:
    """One for each of a thousand rules drawn evenly, so a scan finds its rule half way down."""
    requests = [
        (
            min(rule.methods).replace("ANY", "GET"),
            rule.scheme,
            rule.host.replace("*", "a.b"),
            rule.port,
            "/" + "/".join(rule.segments).replace("*", "x") + tail,
            "",
        )
        for rule in random.Random(0).choices(rules, k=_URLS)
    ]
    # Copies, as a parser would make: they share no string with the rules.
    return [tuple(request) for request in json.loads(json.dumps(requests))]


def _latency(decide: Callable[..., object], requests: list[_Request]) -> dict[str, float]:
    clock = time.perf_counter_ns
    clock_cost = percentile([-(clock() - clock()) for _ in range(1000)], 0.5)
    for request in requests:
        decide(*request)
    times = []
    for request in requests * 3:
        start = clock()
        decide(*request)
        times.append((clock() - start - clock_cost) / 1000)
    return {"p50, µs": percentile(times, 0.5), "p99, µs": percentile(times, 0.99)}
