import itertools

import pytest

from sandbox_policy import Decider, PolicyError
from sandbox_policy.rules import parse_rule
from sandbox_policy.scan import Scan
from sandbox_policy.sealed import from_json, to_json
from sandbox_policy.trie import Trie

ANY = "GET,HEAD */ for=30m -> ask"
PUBLIC = ["a.test", "x.y.example.com", "8.8.8.8", "2606:4700::1"]
NOT_PUBLIC = """localhost a.localhost intranet db.internal printer.local 127.0.0.1 10.0.0.1 0.0.0.0
169.254.169.254 168.63.129.16 100.64.0.1 198.19.0.1 ::1 fe80::1 64:ff9b::a00:1""".split()


def test_any_host_is_a_public_one_that_serves_no_model(make_policy):
    backend = {"api": "openai", "url": "https://llm.a.test/v1", "models": ["m"]}
    decider = Decider(make_policy([ANY], backends=[backend]))
    for host in [*PUBLIC, *NOT_PUBLIC, "api.openai.com"]:
        action = decider.decide("GET", "https", host, 443, "/x").action
        assert action == ("ask" if host in PUBLIC else "deny"), host
        assert decider.could_allow(host) == (host in PUBLIC), host
    assert decider.decide("GET", "https", "llm.a.test", 443, "/v1/models").action == "allow"
    for other in (("POST", "https", 443), ("GET", "http", 80), ("GET", "https", 8443)):
        assert decider.decide(*other[:2], "a.test", other[2], "/").action == "deny"


def test_only_a_named_host_may_have_a_private_address(make_policy):
    rules = ["GET wiki.test/ -> allow", "ANY 8.8.4.4/ -> deny", ANY]
    refusal = Decider(make_policy(rules, private=["10.0.0.0/8"])).address_refusal
    assert refusal("wiki.test", 443, "10.0.0.1") is None
    assert refusal("a.test", 443, "8.8.8.8") is refusal("8.8.8.8", 443, "8.8.8.8") is None
    assert "`*` does not cover" in refusal("a.test", 443, "10.0.0.1")
    assert "this machine" in refusal("8.8.8.8", 443, "8.8.8.8", True)
    assert "a rule denies" in refusal("a.test", 443, "8.8.4.4")


def test_the_first_match_wins_in_the_trie_as_in_the_scan():
    texts = [ANY, "GET */a -> ask", "GET *.test/a -> deny", "GET a.test/ -> allow"]
    for rules in itertools.permutations(map(parse_rule, texts)):
        trie, scan = Trie(rules), Scan(rules)
        for host, path in itertools.product([*PUBLIC, "localhost"], ["/", "/a", "/A", "/a%2Fb"]):
            request = "GET", "https", host, 443, path
            assert trie.decide(*request) == scan.decide(*request)


@pytest.mark.parametrize(
    "text", [ANY, "GET http://*:8080/a for=90s -> ask", "POST a.test/ tools=x for=24h -> ask"]
)
def test_both_are_sealed(make_policy, text):
    policy = make_policy([text])
    assert str(policy.network.rules[0]) == text and from_json(to_json(policy)) == policy
    assert make_policy([text.replace("for=", "for=1s").replace("24h", "")]).digest != policy.digest


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("GET */ -> allow", "only with `-> ask`"),
        ("GET */ -> deny", "only with `-> ask`"),
        ("GET *:0/ -> ask", "not a port"),
        ("GET a.test/ for=1m -> allow", "goes with ask"),
        ("GET a.test/ for=0 -> ask", "from 1s to 24h"),
        ("GET a.test/ for=2d -> ask", "from 1s to 24h"),
        ("GET a.test/ for=1.5s -> ask", "whole number"),
        ("GET a.test/ for= -> ask", "not a length of time"),
        ("GET a.test/ for=1m for=2m -> ask", "twice"),
    ],
)
def test_a_misuse_is_named(text, cause):
    with pytest.raises(PolicyError, match=cause):
        parse_rule(text)


def test_no_credential_is_for_any_host(make_policy):
    assert make_policy(credentials=[{"env": "T", "for": ["a.test/"]}])
    with pytest.raises(PolicyError, match="misplaced"):
        make_policy(credentials=[{"env": "T", "for": ["*/"]}])
