"""`**`, and `*` inside a segment or a label."""

import random
import re
import subprocess
import sys
from collections import Counter

import pytest

from sandbox_policy import automaton
from sandbox_policy.canonical import canonical_path
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import covers_host, parse_rule
from sandbox_policy.scan import Scan
from sandbox_policy.trie import Trie
from support.authoring import action, sealed

HOSTS = ["a.h.test", "ab.h.test", "b.a.h.test", "ba.ab.h.test", "h.test"]
HOST_PATTERNS = [*HOSTS, "*.h.test", "a*.h.test", "*b.h.test", "b*.*.h.test", "*.a*.h.test"]
PARTS = ["a", "b", "*", "**", "**", "a*", "*b", "a*a", "*b*", "*a*b*"]


@pytest.mark.parametrize(
    ("written", "printed"),
    [
        ("CDN-*.Example.com.:443/pkg/*.tgz", "cdn-*.example.com/pkg/*.tgz"),
        ("a.*.h.test:81/**/**/x$", "a.*.h.test:81/**/x$"),
        ("h.test/a/**$", "h.test/a"),
        ("h.test/**", "h.test/"),
        ("h.test/%2a*/my%20*", "h.test/%2A*/my%20*"),
    ],
)
def test_a_pattern_has_one_spelling(written, printed):
    rule = parse_rule(f"GET {written} -> allow")
    assert str(rule) == f"GET {printed} -> allow" and parse_rule(str(rule)) == rule


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("**.h.test/", "any depth"),
        ("a.exam*.com/", "last two labels"),
        ("a.example.*/", "last two labels"),
        ("a*.h.test:4*/", "its port"),
        ("10.*.0.1/", "not a pattern of host names"),
        ("a*@b.h.test/", "not a pattern of host names"),
        ("h.test/**.tgz", "stands alone"),
        ("h.test/**/a%2Fb", "different ways"),
        ("h.test/*.", "different ways"),
        ("a*.h.test/a;b", "different ways"),
    ],
)
def test_a_pattern_that_cannot_be_judged_is_refused(target, words):
    with pytest.raises(PolicyError, match=words):
        parse_rule(f"GET {target} -> allow")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("git.h.test/o/r.git/info/refs", "allow"),
        ("git.h.test/info/refs", "allow"),
        ("git.h.test/o/info/refs/x", "deny"),
        ("git.h.test/admin;/info/refs", "deny"),
        ("git.h.test/admin%3F/info/refs", "deny"),
        ("cdn-1.h.test/pkg/a.tgz", "allow"),
        ("cdn-1.x.h.test/pkg/a.tgz", "deny"),
        ("x.cdn-1.h.test/pkg/a.tgz", "deny"),
        ("cdn-1.h.test/pkg/a.TGZ", "deny"),
        ("cdn-1.h.test/pkg/a.sh;.tgz", "deny"),
        ("cdn-1.h.test/pkg/..%2Fa.tgz", "deny"),
        ("open.h.test/a/b.envoy", "allow"),
        *((f"open.h.test/a/{n}", "deny") for n in ("b.env", "b.ENV", "b.env.", "b%252Eenv")),
        *((f"open.h.test/a/{n}", "deny") for n in ("b.env;x", "b.env%2Fc", "b.env%20", ".env/c")),
    ],
)
def test_every_reading_is_judged(url, expected):
    policy = sealed(
        "ANY git.h.test/admin -> deny",
        "GET git.h.test/**/info/refs$ -> allow",
        "GET cdn-*.h.test/pkg/*.tgz -> allow",
        "GET open.h.test/**/*.env -> deny",
        "GET open.h.test/ -> allow",
    )
    assert action(policy, f"GET https://{url}") == expected


def path_of(draw, segments, most):
    return "/" + "/".join(draw.choices(segments, k=draw.randint(0, most)))


def random_rules(draw, actions, queries=("",)):
    targets = (draw.choice(HOST_PATTERNS) + path_of(draw, PARTS, 4) for _ in range(12))
    return [
        parse_rule(f"GET {t}{draw.choice(['', '$'])}{draw.choice(queries)} {draw.choice(actions)}")
        for t in targets
    ]


def test_the_trie_equals_the_scan_on_any_spelling():
    draw, seen = random.Random(1), Counter()
    actions = ["-> allow"] * 3 + ["-> deny", "-> ask", "refs=x -> allow"]
    pieces = ["a", "b", "ab", "aba", "A", "aB", "ab.", "a%2Fb", "a;b", "", "*", "%2500"]
    for _ in range(150):
        rules = random_rules(draw, actions, ["", "", "?k=v"])
        trie, scan = Trie(rules), Scan(rules)
        for _ in range(30):
            path, query = canonical_path(path_of(draw, pieces, 5)), draw.choice(["", "k=v", "K=V"])
            request = draw.choice(["GET", "get", "HEAD"]), "https", draw.choice(HOSTS), 443
            decision = trie.decide(*request, path, query)
            assert decision == scan.decide(*request, path, query), (rules, request, path)
            seen[decision.reason] += 1
    assert len(seen) == 5 and min(seen.values()) > 50, seen


def fits(rule, host, path):
    """The manual's words, as regular expressions."""
    name = re.sub(r"^\*(?=\.)", "@", rule.host).replace(".", r"\.").replace("*", "[^.]*")
    parts = ("(/[^/]+)*" if s == "**" else "/" + s.replace("*", "[^/]*") for s in rule.segments)
    whole = "".join(parts) + ("" if rule.exact else "(/.*)?")
    return re.fullmatch(name.replace("@", ".+"), host) and re.fullmatch(whole, path.rstrip("/"))


def test_the_trie_equals_an_independent_first_match():
    draw = random.Random(2)
    for _ in range(150):
        rules = random_rules(draw, ["-> allow", "-> deny"])
        trie = Trie(rules)
        for _ in range(30):
            host, path = draw.choice(HOSTS), path_of(draw, ["a", "b", "ab", "aba", "z"], 5)
            first = next((n for n, rule in enumerate(rules) if fits(rule, host, path)), -1)
            assert trie.decide("GET", "https", host, 443, path).index == first, (rules, host, path)


@pytest.mark.parametrize("matcher", [Trie, Scan])
def test_a_hostile_path_is_not_backtracked_over(matcher):
    """A matcher that tried each way to place these stars would never end."""
    rules = [f"GET h.test{'/**/a' * 12}/b -> deny", f"GET h.test/{'*a' * 12}*b* -> deny"]
    decide = matcher([parse_rule(rule) for rule in (*rules, "GET h.test/ -> allow")]).decide
    for path, ending in (("/a" * 2000, "/b"), ("/" + "a" * 30_000, "b")):
        assert decide("GET", "https", "h.test", 443, path).action == "allow"
        assert decide("GET", "https", "h.test", 443, path + ending).action == "deny"


@pytest.mark.parametrize("shape", ["p{}-*.tgz", "*-p{}", "*-p{}-*", "**/p{}"])
def test_a_decision_tries_no_more_patterns_among_more_rules(shape, monkeypatch):
    tried, fits = [], automaton.fits
    monkeypatch.setattr(automaton, "fits", lambda *pair: tried.append(pair) or fits(*pair))
    rules = [parse_rule(f"GET c{n}-*.h.test/ -> deny") for n in range(1000)]
    rules += [parse_rule(f"GET a*.h.test/{shape.format(n)} -> allow") for n in range(1000)]
    path = "/" + shape.format(777).replace("*", "x")
    assert Trie(rules).decide("GET", "https", "ab.h.test", 443, path).index == 1777
    assert 0 < len(tried) < 6


def test_a_host_pattern_opens_no_model_host_and_no_backend():
    backend = {"api": "openai", "url": "https://llm.h.test/v1", "models": ["m"]}
    rules = "ANY a*.anthropic.com/ -> allow", "ANY l*.h.test/ -> allow"
    policy = sealed(*rules, inference={"backends": [backend]})
    hosts = "assets.anthropic.com", "api.anthropic.com", "logs.h.test", "llm.h.test"
    assert [action(policy, f"GET https://{host}/x") for host in hosts] == ["allow", "deny"] * 2


def test_a_tunnel_cannot_bypass_a_host_pattern():
    rule = "ANY *-db.h.test/admin -> deny"
    assert sealed(rule, network={"tunnels": ["a.b-db.h.test:443"]}).network.tunnels
    with pytest.raises(PolicyError, match="has an HTTP rule"):
        sealed(rule, network={"tunnels": ["b-db.h.test:443"]})


def test_a_name_resolves_only_if_a_pattern_of_each_policy_covers_it():
    own, ceiling = (Decider(sealed(f"GET {h}.h.test/ -> allow")) for h in ("*-eu", "cdn*"))
    hosts = ["cdn-eu.h.test", "api-eu.h.test", "cdn-us.h.test", "cdn.x-eu.h.test"]
    assert list(filter(own.could_allow, hosts)) == hosts[:2]
    assert [host for host in hosts if covers_host("*-eu.h.test", host)] == hosts[:2]
    assert list(filter(Bounded(own, ceiling).could_allow, hosts)) == hosts[:1]
    assert "network.private" in own.address_refusal(hosts[0], 443, "10.0.0.1")


def test_a_scope_with_a_pattern_covers_only_what_every_reading_does():
    credential = {"env": "TOKEN", "for": ["*-api.h.test/**/pkg-*"]}
    scopes = Trie(sealed(network={"credentials": [credential]}).network.credentials[0].scopes)
    places = [("a-api", "/x/pkg-1"), ("b.a-api", "/x/pkg-1"), ("a-api", "/x%3F/pkg-1")]
    found = [scopes.decide("GET", "https", f"{h}.h.test", 443, path).action for h, path in places]
    assert found == ["allow", "deny", "deny"]


@pytest.mark.parametrize(("target", "loaded"), [("*.h.test/*/a", False), ("h.test/a*", True)])
def test_only_such_a_rule_loads_the_matching(target, loaded):
    code = (
        "import sys; from sandbox_policy import rules, trie;"
        f"trie.Trie([rules.parse_rule('GET {target} -> allow')]);"
        "print('sandbox_policy.wildcards' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{loaded}\n"
