"""The work of check, diff and import grows with the number of rules, and not with its square."""

import cProfile
import json
import pstats
import random

import pytest

from sandbox_policy.rules import parse_rule
from sandbox_policy.scan import Scan
from sandbox_tools.authoring.index import narrowed
from sandbox_tools.authoring.samples import Sample
from sandbox_tools.cli import main
from support.authoring import EMPTY

# For each number, a deny and an allow.
SHAPES = {
    "values": ("GET h.test/a?id=d{} -> deny", "GET h.test/a?id={} -> allow"),
    "names": ("GET h.test/a?v=1&d{}=1 -> deny", "GET h.test/a?v=1&p{}=1 -> allow"),
    "query and path": ("GET h.test/a?id={} -> deny", "GET h.test/a/{} -> allow"),
    "stars": ("GET h.test/{}/*/admin -> deny", "GET h.test/{}/* -> allow"),
    "crossing stars": ("GET h.test/*/d{} -> deny", "GET h.test/a{}/* -> allow"),
    "hosts": ("GET x.{}.test/ -> deny", "GET *.{}.test/ -> allow"),
    "escapes": ("GET h.test/a%2F{}/x -> deny", "GET h.test/a%2F{} -> allow"),
}


def growth(tmp_path, command, *contents):
    """How many times more calls four times the input takes."""
    calls = []
    for size in (1, 15, 60):  # The first pays for the imports.
        files = [tmp_path / f"{n}.json" for n in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_text(json.dumps(content(size)))
        with cProfile.Profile() as profile:
            assert main(["policy", command, *map(str, files)]) in (0, 1)
        calls.append(pstats.Stats(profile).total_calls)
    return calls[2] / calls[1]


def policy(*texts, start=0):
    def of_size(size):
        rules = [text.format(n) for text in texts for n in range(start, size)]
        return EMPTY | {"network": {"rules": rules}}

    return of_size


@pytest.mark.parametrize("shape", SHAPES)
def test_check_and_diff_are_near_linear(tmp_path, shape):
    deny, allow = SHAPES[shape]
    assert growth(tmp_path, "check", policy(deny, allow)) < 4.6
    assert growth(tmp_path, "diff", policy(deny, allow), policy(deny, allow, start=1)) < 4.6
    assert growth(tmp_path, "diff", policy(deny), policy(deny, allow)) < 4.6


@pytest.mark.parametrize("shape", ["values", "stars", "hosts"])
def test_so_is_the_diff_of_a_policy_that_loses_its_denies(tmp_path, shape):
    deny, allow = SHAPES[shape]
    assert growth(tmp_path, "diff", policy(deny, allow), policy(allow)) < 4.6


def test_so_is_an_import(tmp_path):
    def settings(size):
        hosts = {key: [f"{n}.{key}" for n in range(size)] for key in ("allowed", "denied")}
        return {"network": {f"{k}Domains": v for k, v in hosts.items()}, "filesystem": {}}

    assert growth(tmp_path, "import", settings) < 4.6


def test_the_index_leaves_out_no_rule_that_decides():
    rng = random.Random(1)
    hosts = ["h.test", "a.h.test", "b.a.h.test"]
    paths = ["/", "/a", "/A", "/a.", "/a/b", "/a%2Fb", "/b/a;x", "/%C4%B1", "/i", "/@a", "/@a%2fb"]
    names = ["p", "P", "p[]", "p.q", "p_q", "p+q", "+p", "%2570", "q"]
    values = ["1", "1.", "+1", "%2531", "a", "A", ""]

    def query():
        return "&".join(
            f"{rng.choice(names)}={rng.choice(values)}" for _ in range(rng.randrange(3))
        )

    decided = 0
    for _ in range(100):
        rules = [
            parse_rule(
                f"GET {rng.choice([*hosts, '*.h.test'])}{rng.choice([*paths, '/*/b'])}?{query()}"
                f" -> {rng.choice(['allow', 'deny', 'ask'])}"
            )
            for _ in range(20)
        ]
        whole, few = Scan(rules), narrowed(rules, Scan)
        for _ in range(40):
            sample = Sample("GET", "https", rng.choice(hosts), 443, rng.choice(paths), query())
            expected = whole.decide(*sample)
            assert few(sample).decide(*sample)[:3] == expected[:3], (rules, sample)
            decided += bool(expected.rule and expected.rule.query)
    assert decided > 100
