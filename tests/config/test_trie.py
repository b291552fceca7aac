import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_policy.canonical import canonical_path
from sandbox_policy.rules import parse_rule
from sandbox_policy.scan import Scan
from sandbox_policy.trie import Trie

HOSTS = ["a.test", "x.a.test", "y.x.a.test"]


def path_of(draw, segments, most):
    return "/" + "/".join(draw.choices(segments, k=draw.randint(0, most)))


def random_rule(draw, segments, queries, actions):
    methods = draw.choice(["GET", "GET,POST", "HEAD", "ANY", "ANY", "WS"])
    host = draw.choice([*HOSTS, "*.test", "*.a.test", "http://a.test", "a.test:81"])
    path = path_of(draw, segments, 3) + draw.choice(["", "", "$"]) + draw.choice(queries)
    return parse_rule(f"{methods} {host}{path} {draw.choice(actions)}")


def test_the_trie_equals_the_scan_on_any_spelling():
    draw, seen = random.Random(1), Counter()
    actions = ["-> allow"] * 4 + ["-> deny", "-> drop", "-> ask", "refs=x -> allow"]
    for _ in range(300):
        segments = ["a", "b", "A", "*", "*", "a%2Fb", "a.", "%2A", "a;b"]
        rules = [random_rule(draw, segments, ["", "", "?k=v"], actions[:-1]) for _ in range(25)]
        rules.insert(draw.randrange(25), parse_rule(f"ANY a.test/a {actions[-1]}"))
        trie, scan = Trie(rules), Scan(rules)
        for _ in range(60):
            pieces = [*segments, "a", "b", "", "..%2f", "..;", "%252e", "a\\b", "%C4%B1"]
            request = (
                draw.choice(["GET", "HEAD", "POST", "WS", "BREW", "get"]),
                "https",
                draw.choice(HOSTS),
                443,
                canonical_path(path_of(draw, pieces, 4)),
                draw.choice(["", "k=v", "k=w&k=v", "K=V"]),
            )
            decision = trie.decide(*request)
            assert decision == scan.decide(*request), (list(map(str, rules)), request)
            seen[decision.reason] += 1
    assert len(seen) == 6 and min(seen.values()) > 100, seen


def first_match(rules, method, host, path):
    """The manual's words, sharing no code with the product. It holds for plain URLs."""
    segments = [segment for segment in path.split("/") if segment]
    for index, rule in enumerate(rules):
        methods = set(rule.methods)
        if "ANY" in methods:
            methods |= {"GET", "HEAD", "POST"}
        if rule.action == "deny" and "GET" in methods:
            methods |= {"HEAD", "WS"}
        head = segments if rule.exact else segments[: len(rule.segments)]
        if (
            method in methods
            and (rule.scheme, rule.port) == ("https", 443)
            and (host.endswith(rule.host[1:]) if "*" in rule.host else host == rule.host)
            and len(head) == len(rule.segments)
            and all(want in ("*", got) for want, got in zip(rule.segments, head, strict=True))
        ):
            return rule.action, index
    return "deny", -1


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.integers(0, 30))
def test_the_trie_equals_an_independent_first_match(draw, count):
    rules = [random_rule(draw, "ab*", [""], ["-> allow", "-> deny"]) for _ in range(count)]
    trie = Trie(rules)
    for _ in range(40):
        method, host = draw.choice(["GET", "HEAD", "POST", "WS"]), draw.choice(HOSTS)
        path = path_of(draw, "abc", 4)
        decision = trie.decide(method, "https", host, 443, path)
        assert (decision.action, decision.index) == first_match(rules, method, host, path)
