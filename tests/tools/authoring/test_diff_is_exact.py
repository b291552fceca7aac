"""`policy diff` against brute force, over worlds small enough to list."""

import itertools
import random
import re
from fnmatch import fnmatchcase

import pytest

from sandbox_policy.canonical import parse_url
from sandbox_policy.scan import Scan
from sandbox_policy.trie import Trie
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.globs import uncovered
from support.authoring import sealed

RANK = {"deny": 0, "drop": 0, "ask": 1, "allow": 2}


def paths(words, depth):
    return ["/" + "/".join(p) for n in range(depth + 1) for p in itertools.product(words, repeat=n)]


# For each world: what rules are made of, then requests that hold every case that rules tell apart.
WORLDS = {
    "paths": (
        (["GET"], ["h.test"], paths(["a", "b", "*"], 2), [""]),
        (["GET"], ["h.test"], paths(["a", "b", "A", "B", "z"], 3), [""]),
    ),
    "hosts and methods": (
        (
            ["GET", "HEAD", "POST", "ANY", "WS", "GET,POST", "ANY,WS"],
            ["h.test", "*.h.test", "a.h.test", "*.a.h.test", "*.test"],
            ["/", "/a"],
            [""],
        ),
        (
            ["GET", "HEAD", "POST", "WS", "PUT"],
            ["h.test", "a.h.test", "z.h.test", "z.a.h.test", "z.test"],
            ["/", "/a", "/A", "/z", "/a/z", "/A/z"],
            [""],
        ),
    ),
    "queries": (
        (["GET"], ["h.test"], ["/", "/a"], ["", "?p=1", "?p=2", "?q=1", "?p=1&q=1"]),
        (
            ["GET"],
            ["h.test"],
            ["/", "/a", "/A", "/z", "/a/z", "/A/z"],
            [
                "&".join(filter(None, pair))
                for pair in itertools.product(
                    ["", "p=1", "p=2", "p=1&p=9", "p=2&p=9", "p=1&p=2"], ["", "q=1", "q=1&q=9"]
                )
            ],
        ),
    ),
}
NAMES = ["".join(p) for n in (1, 2, 3, 4) for p in itertools.product("abAz", repeat=n)]
GLOBS = ["a", "ab", "*", "a*", "A*", "*a", "*b", "a*b", "*a*", "*b*", "b*a"]
GLOB_WORLDS = {
    "any depth": (
        (["GET"], ["h.test"], paths(["a", "b", "*", "**", "**"], 3), [""]),
        (["GET"], ["h.test"], paths(["a", "b", "A", "B", "z"], 4), [""]),
    ),
    "inside a segment": (
        (["GET"], ["h.test"], paths(GLOBS, 1), [""]),
        (["GET"], ["h.test"], paths([*NAMES, *(f"{name}." for name in NAMES)], 1), [""]),
    ),
    "both": (
        (["GET"], ["h.test"], paths(["a", "a*", "*b", "*", "**"], 2), [""]),
        (["GET"], ["h.test"], paths(["a", "az", "zb", "azb", "Az", "zB", "azB", "z"], 3), [""]),
    ),
    "labels": (
        (["GET"], [f"{a}{b}.h.test" for a in ("", "*.", "a*.") for b in GLOBS], ["/"], [""]),
        (
            ["GET"],
            [f"{a}{b}.h.test" for a in ("", "z.", "az.", "z.z.") for b in NAMES if b.islower()],
            ["/"],
            [""],
        ),
    ),
    "odd readings": (
        (
            ["GET"],
            ["h.test"],
            ["/", "/a", "/a%2Fb", "/*/a%2Fb", "/**/b", "/a*", "/*b", "/*/*b"],
            [""],
        ),
        (["GET"], ["h.test"], paths(["a", "b", "A", "z", "ab", "a%2Fb", "a;b", "..%2Fb"], 2), [""]),
    ),
}
ODD = (
    (["GET"], ["h.test"], paths(["a", "b", "*", "a%2Fb"], 2), [""]),
    (["GET"], ["h.test"], paths(["a", "b", "A", "z", "a%2Fb", "z%2Fa", "a;z", "..%2Fb"], 3), [""]),
)


def random_rule(rng, parts, actions):
    methods, host, path, query = map(rng.choice, parts)
    return f"{methods} {host}{path}{'$' * (rng.random() < 0.3)}{query} -> {rng.choice(actions)}"


def random_pair(rng, parts, actions=("allow", "allow", "allow", "deny", "deny", "ask", "drop")):
    """A policy and a small edit of it, so that both answers are common."""
    old = [random_rule(rng, parts, actions) for _ in range(rng.randint(1, 5))]
    new = list(old)
    for _ in range(rng.randint(1, 2)):
        edit, at = rng.randrange(3), rng.randint(0, len(new))
        if edit == 0:
            new.insert(at, random_rule(rng, parts, actions))
        elif edit == 1:
            del new[at - 1 : at]
        else:
            rng.shuffle(new)
    return old, new


def wider(old, new, request):
    return RANK[new.decide(*request).action] > RANK[old.decide(*request).action]


def check(rng, world, **options):
    parts, (methods, hosts, urls, queries) = world
    pair = random_pair(rng, parts, **options)
    policies = [sealed(*rules) for rules in pair]
    found = widenings(*policies)
    old, new = (Scan(policy.network.rules) for policy in policies)
    for widening in found:
        if "%2F" in str(pair) and widening.example.startswith("perhaps"):
            continue
        method, url = widening.example.split(", ")[0].split()
        assert wider(old, new, (method, *parse_url(url))), (pair, widening)
    old, new = (Trie(policy.network.rules) for policy in policies)
    requests = itertools.product(methods, ["https"], hosts, [443], urls, queries)
    witness = next((r for r in requests if wider(old, new, r)), None)
    assert found or not witness, (pair, witness)
    return bool(found), bool(witness)


@pytest.mark.parametrize("name", WORLDS)
def test_a_widening_is_found_exactly_when_some_request_shows_one(name):
    rng = random.Random(name)
    results = [check(rng, WORLDS[name]) for _ in range(500)]
    assert all(found == witnessed for found, witnessed in results)
    assert 100 < sum(found for found, _ in results) < 400


@pytest.mark.parametrize("count", [30, pytest.param(600, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", GLOB_WORLDS)
def test_with_wildcards_each_widening_is_real_and_none_is_missed(name, count):
    rng = random.Random(name)
    actions = {"actions": ("allow", "allow", "deny")} if name == "odd readings" else {}
    results = [check(rng, GLOB_WORLDS[name], **actions) for _ in range(count)]
    assert count / 10 < sum(witnessed for _, witnessed in results) < count * 5 / 6


@pytest.mark.parametrize(
    ("host", "tunnels"), [("api*.anthropic.com", []), ("*.h.test", ["x.h.test:443"])]
)
def test_one_host_that_does_not_change_hides_no_other(host, tunnels):
    assert widenings(sealed(network={"tunnels": tunnels}), sealed(f"GET {host}/ -> allow"))


def test_paths_with_several_readings_hide_no_widening():
    rng = random.Random(1)
    results = [check(rng, ODD, actions=("allow", "allow", "deny")) for _ in range(60)]
    assert any(found for found, _ in results) and not all(found for found, _ in results)


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        (["/b/a deny", "/*/* allow"], ["/*/a%2Fb$ allow", "/b/a deny", "/*/* allow"], "/b/a%2Fb"),
        (["/*/a deny", "/*/a%2Fb$ deny", "/ allow"], ["/*/a deny", "/ allow"], "/a%2Fb/a%2Fb"),
    ],
)
def test_a_widening_that_only_an_escaped_slash_shows_is_reported(old, new, path):
    pair = [sealed(*(f"GET h.test{r.replace(' ', ' -> ')}" for r in rules)) for rules in (old, new)]
    assert wider(*(Scan(p.network.rules) for p in pair), ("GET", "https", "h.test", 443, path))
    assert widenings(*pair) and not widenings(pair[1], pair[1])


def access(entries, path):
    """The right on `path`, as a run works it out: expand each entry, then take the deepest."""
    parts = path.split("/")
    places = ["/".join(parts[:n]) for n in range(2, len(parts) + 1)]
    rights = {}
    for key in ("write", "read", "absent"):
        for entry in getattr(entries, key):
            regex = entry.replace("/**", "(/[^/]+){0,}").replace("*", "[^/]*").replace("?", "[^/]")
            if first := next((p for p in places if re.fullmatch(regex, p)), None):
                rights[first] = {"absent": 0, "read": 1, "write": 2}[key]
    if 0 in rights.values():
        return 0
    return next((rights[place] for place in reversed(places) if place in rights), 0)


def test_filesystem_widenings_match_brute_force():
    rng = random.Random(2)
    entries = [p for p in paths(["a", "ab", "a*", "*b", "**"], 2)[1:] if not p.endswith("**")]
    world = paths(["a", "ab", "az", "zb", "azb", "z"], 3)[1:]
    outcomes = []
    for _ in range(120):
        pool = [(rng.choice(["read", "write", "absent"]), rng.choice(entries)) for _ in range(4)]
        old, new = (
            sealed(filesystem={key: [p for k, p in chosen if k == key] for key, _ in chosen})
            for chosen in (rng.sample(pool, 3), rng.sample(pool, 3))
        )
        found = widenings(old, new)
        for widening in found:
            path = widening.example.split()[1]
            assert access(new.filesystem, path) > access(old.filesystem, path), (old, new, widening)
        grown = any(access(new.filesystem, p) > access(old.filesystem, p) for p in world)
        assert found or not grown, (old.filesystem, new.filesystem)
        outcomes.append(bool(found))
    assert 20 < sum(outcomes) < 100


def test_glob_cover_matches_brute_force():
    rng = random.Random(3)
    names = ["".join(p) for n in range(1, 6) for p in itertools.product("abz", repeat=n)]
    for _ in range(200):
        new, *old = (
            "".join(rng.choices(["a", "b", "*", "*", "?", "[ab]", "[!a]"], k=rng.randint(1, 3)))
            for _ in range(3)
        )

        def is_new(name, new=new, old=old):
            return fnmatchcase(name, new) and not any(fnmatchcase(name, glob) for glob in old)

        found = uncovered(old, [new])
        assert all(map(is_new, found))
        assert bool(found) == any(map(is_new, names)), (old, new)
