import pytest

from sandbox_policy import PolicyError
from sandbox_policy.rules import parse_rule, rule_for


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("head , get\tHTTPS://Shop.Test:443/a/ → Allow", "GET,HEAD shop.test/a -> allow"),
        ("GET shop.test->deny", "GET shop.test/ -> deny"),
        ("GET,ANY,WS http://*.shop.test:81/$ -> ask", "ANY,WS http://*.shop.test:81/$ -> ask"),
        ("GET [0::1]:8/%61/%2f$?b=2&a=x+y -> drop", "GET [::1]:8/a/%2F$?a=x%20y&b=2 -> drop"),
        ("POST a.test/m Tools=b*, a -> allow", "POST a.test/m tools=a,b* -> allow"),
        ("POST a.test/m?a=b%2c tools=a -> ask", "POST a.test/m?a=b, tools=a -> ask"),
        ("POST a.test/m,/ tools=a , b -> ask", "POST a.test/m, tools=a,b -> ask"),
        ("GET a.test/é/x$/ -> allow", "GET a.test/%C3%A9/x%24 -> allow"),
        ("GET a.test/x?next=https://b/c -> allow", "GET a.test/x?next=https://b/c -> allow"),
    ],
)
def test_a_rule_has_one_spelling(written, canonical):
    rule = parse_rule(written)
    assert str(rule) == canonical
    assert parse_rule(canonical) == rule


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("GET a.test/", "has no `-> allow`"),
        ("GET a.test/ -> permit", "not an action"),
        ("a.test/ -> allow", "needs its methods"),
        ("GET , HEAD -> allow", "needs its methods"),
        ("GET a.test/x, b.test/y -> deny", "not an option"),
        ("GTE a.test/ -> allow", "not a method"),
        ("GET a.test/a** -> allow", "not a pattern"),
        ("GET a.test/**.tgz -> allow", "not a pattern"),
        ("GET a.test/a/../b -> allow", "`..` segment"),
        ("GET a.test//b -> allow", "empty"),
        ("GET a*.test/ -> allow", "misplaced"),
        ("GET */ -> allow", "misplaced"),
        ("GET *.10.0.0.1/ -> allow", "no subdomains"),
        ("GET ftp://a.test/ -> allow", "not a scheme"),
        ("GET a.test/a?b=c$ -> allow", "final `$`"),
        ("GET a.test/a b -> allow", "not an option"),
        ("POST a.test/ tools= -> allow", "not an option"),
        ("POST a.test/ tools=a -> deny", "cannot go with deny"),
        ("POST a.test/ tools=a refs=b -> allow", "one option"),
        ("WS a.test/ tools=a -> allow", "WebSocket"),
    ],
)
def test_a_bad_rule_says_why(text, cause):
    with pytest.raises(PolicyError) as caught:
        parse_rule(text)
    assert cause in caught.value.cause


def test_a_suggested_rule_takes_no_syntax_from_the_path():
    assert rule_for("GET", "https", "a.test", 443, "/*/x$") == "GET a.test/%2A/x%24 -> allow"
    assert rule_for("GET", "http", "a.test", 81, "/") == "GET http://a.test:81/$ -> allow"
    assert rule_for("BREW", "https", "a.test", 443, "/pot") == ""
