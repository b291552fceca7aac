"""What `check`, `explain` and `diff` say of wildcards, in a rule and in its `args=`."""

import pytest
import yaml

from sandbox_tools.authoring.bounds import most_sent
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.lint import findings
from support.authoring import EMPTY, cli, sealed


def causes(*rules, **domains):
    return " ".join(finding.cause for finding in findings(sealed(*rules, **domains)))


@pytest.mark.parametrize(
    ("first", "second", "shadowed"),
    [
        ("h.test/**/*.tgz", "h.test/a/**/b-*.tgz", True),
        ("h.test/**/*/a", "h.test/*/**/a", True),
        ("*.h.test/", "cdn-*.h.test/", True),
        ("h.test/*/a", "h.test/**/a", False),
        ("h.test/x*", "h.test/*", False),
        ("*-a.h.test/", "*.b-a.h.test/", False),
    ],
)
def test_check_finds_a_rule_that_a_pattern_shadows(first, second, shadowed):
    assert (
        "can never match" in causes(f"GET {first} -> allow", f"GET {second} -> deny")
    ) == shadowed


def test_a_scope_that_overlaps_a_rule_is_used_and_shown_as_wider():
    def network(scope):
        return {"credentials": [{"env": "TOKEN", "for": [scope]}]}

    rule = "GET cdn-*.h.test/ -> allow"
    meets, apart = network("*-eu.h.test/**/a"), network("api-*.h.test/")
    assert len(findings(sealed(rule, network=meets))) < len(findings(sealed(rule, network=apart)))
    assert widenings(sealed(rule), sealed(rule, network=meets))
    assert not widenings(sealed(rule), sealed(rule, network=apart))


def test_a_bound_counts_each_pattern_that_may_take_the_request():
    hosts = {"a*.h.test": 1, "*b.h.test": 2, "ab.h.test": 4, "c.h.test": 8}
    policy = sealed(*(f"GET {host}/ send={n}KiB -> allow" for host, n in hosts.items()))
    assert [size / 1024 for size in most_sent(policy).values()] == [3, 3, 7, 8]


def test_explain_names_the_rule(tmp_path):
    rule = "GET git-*.h.test/**/info/refs$ -> allow"
    (tmp_path / "p.yaml").write_text(yaml.dump(EMPTY | {"network": {"rules": [rule]}}))
    url = "https://git-1.h.test/o/r/info/refs"
    assert f"rule 1: {rule}" in cli("policy", "explain", tmp_path / "p.yaml", "GET", url).stdout


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tools=a args=a(r=x/*)", "tools=a", "any r for the tool a"),
        ("tools=a args=a(r=x/*)", "tools=a args=a(r=x/*),a(r=y)", "r='y'"),
        ("tools=a args=a(r=x)", "tools=a args=a(r=x),a(r=)", "r=''"),
        ("tools=a,b args=*(r=x)", "tools=a,b args=a(r=x)", "any r for the tool b"),
        ("tools=a args=a(r=xy)", "tools=a args=a(r=x*),*(r=*y)", "r='xxy'"),
        ("tools=a list=allowed", "tools=a", "refused tools in the list"),
    ],
)
def test_diff_shows_a_looser_bound_on_an_mcp_tool(old, new, words):
    pair = [sealed(f"POST h.test/ {options} -> allow") for options in (old, new)]
    (found,) = widenings(*pair)
    assert words in found.example and not widenings(*pair[::-1])


@pytest.mark.parametrize(("target", "risk"), [("a*.h.test/", "high"), ("h.test/*.tgz", "medium")])
def test_a_pattern_of_hosts_is_a_high_risk(tmp_path, target, risk):
    for name, rules in (("old", []), ("new", [f"GET {target} -> allow"])):
        (tmp_path / name).write_text(yaml.dump(EMPTY | {"network": {"rules": rules}}))
    assert f"{risk} risk" in cli("policy", "diff", tmp_path / "old", tmp_path / "new").stdout
