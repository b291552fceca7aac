import json

import pytest

from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import parse_rule
from sandbox_policy.sealed import from_json, to_json
from sandbox_tools.authoring import bounds
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.lint import findings
from support.authoring import EMPTY, cli, sealed
from support.gateway import policy

READ, OUT = "GET a.test/ marks=web -> allow", "POST b.test/ ask-after=web -> allow"
SMALL = "GET a.test/ send=1KiB -> allow"


def tunnels(*entries):
    return sealed(network={"tunnels": list(entries)})


def test_any_spelling_of_the_options_seals_as_one():
    rule = parse_rule("post a.test/ FOR=60m Ask-After=Web, b send=65536 marks=x tools=t -> allow")
    assert str(rule) == "POST a.test/ tools=t marks=x send=64KiB ask-after=b,web for=1h -> allow"
    made = sealed(READ, OUT, SMALL, network={"tunnels": ["db.test:5432  SEND=1 MiB"]})
    assert from_json(to_json(made)) == made
    assert made.network.tunnel_send == (("db.test", 5432, 1 << 20),)
    assert "tunnel_send" not in to_json(tunnels("db.test:5432"))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("GET a.test/ send=0 -> allow", "from 1 byte"),
        ("GET a.test/ send=lots -> allow", "not a size"),
        ("GET a.test/ send=1 MiB -> allow", "1 MiB as 1MiB"),
        ("GET a.test/ send=1 send=2 -> allow", "twice"),
        ("GET a.test/ send=1 -> deny", "cannot go with deny"),
        ("GET a.test/ marks=* -> allow", "not a mark's name"),
        ("GET a.test/ marks=web ask-after=web -> ask", "always asks"),
        ("GET a.test/ marks=web ask-after=wbe -> allow", "no rule has `marks=wbe`"),
    ],
)
def test_a_misuse_is_named(rule, cause):
    with pytest.raises(PolicyError, match=cause):
        sealed(rule)


def test_a_tunnel_takes_one_bound_and_no_other_option():
    with pytest.raises(PolicyError, match="not an option of a tunnel"):
        tunnels("db.test:1 marks=web")
    with pytest.raises(PolicyError, match="listed twice"):
        tunnels("db.test:1 send=1", "db.test:1")


@pytest.mark.parametrize(
    ("old", "new", "example"),
    [
        ([SMALL], ["GET a.test/ -> allow"], "no send= bound"),
        ([SMALL], ["GET a.test/ send=2KiB -> allow"], "up to 2KiB"),
        ([f"PUT,{SMALL}"], [SMALL.replace("GET", "PUT"), SMALL], "2KiB sent under 2 rules"),
        ([READ, OUT], ["GET a.test/x -> allow", READ, OUT], "without setting the mark web"),
        ([READ, OUT], [READ, "POST b.test/ -> allow"], "no approval once web is marked"),
        ([READ, "POST b.test/ -> ask"], [READ, OUT], "with no approval"),
        ([READ, OUT], [READ, OUT.replace("->", "for=5m ->")], "up to 5m old"),
    ],
)
def test_the_diff_shows_each_in_one_direction(old, new, example):
    assert any(example in found.example for found in widenings(sealed(*old), sealed(*new)))
    assert not widenings(sealed(*new), sealed(*old))


@pytest.mark.parametrize("wider", ["db.test:1", "db.test:1 send=2KiB"])
def test_the_diff_shows_a_tunnels_bound(wider):
    old, new = tunnels("db.test:1 send=1KiB"), tunnels(wider)
    assert [found.example for found in widenings(old, new)] == ["send over 1KiB to db.test:1"]
    assert not widenings(new, old) and not widenings(old, tunnels())


def test_each_rule_that_can_reach_a_host_adds_to_its_bound():
    rules = [SMALL, "PUT a.test/ send=1KiB -> ask", "GET *.b.test/ send=4KiB -> allow"]
    rules += ["PUT x.b.test/ send=1KiB -> allow", "GET c.test/ -> allow", "GET d.test/ -> deny"]
    made = sealed(*rules, network={"tunnels": ["a.test:22 send=1KiB", "e.test:22"]})
    assert list(bounds.notes(made)) == [
        "at most 3KiB can leave to a.test",
        "at most 4KiB can leave to *.b.test",
        "at most 5KiB can leave to x.b.test",
        "no send= bounds what can leave to c.test, e.test",
    ]


def test_check_proposes_marks_and_is_content_once_every_input_has_one():
    def fixes(*rules):
        return [found.fix for found in findings(sealed(*rules, filesystem={"read": ["/srv"]}))]

    assert "ask-after=web" in fixes("GET a.test/ -> allow", "POST b.test/ -> allow")[0]
    assert not fixes(READ, OUT)
    assert fixes(READ, OUT, "GET c.test/ -> allow")


def test_check_and_explain_say_what_the_options_do(tmp_path):
    file, rule = tmp_path / "p.yaml", "GET a.test/ marks=web send=1KiB ask-after=web -> allow"
    file.write_text(policy([rule]))
    assert "at most 1KiB can leave to a.test" in cli("policy", "check", file).stderr
    said = cli("policy", "explain", file, "GET", "a.test/x").stdout
    assert all(part in said for part in ("allow:", "at most 1KiB", "with web", "once web"))
    assert cli("policy", "explain", file, "GET", "a.test/" + "x" * 1024).stdout.startswith("deny")


def test_check_names_the_rule_that_undoes_a_bound_or_a_mark():
    other = "GET a.test/other -> allow"
    assert f"`{other}` has no send=" in list(bounds.notes(sealed(other, SMALL)))[-1]
    (found,) = findings(sealed(other, READ, OUT, filesystem={"read": ["/srv"]}))
    assert f"does not ask after `{other}`, which lacks marks=web" in found.cause


def test_explain_takes_a_policy_that_looks_for_leaks_and_reads_no_canary(tmp_path):
    file, leaks = tmp_path / "p.json", {"canaries": [{"env": "NOT_SET_ANYWHERE"}]}
    file.write_text(json.dumps(EMPTY | {"network": {"rules": [SMALL], "leaks": leaks}}))
    done = cli("policy", "explain", file, "GET", "a.test/x")
    assert done.returncode == 0 and "network.leaks looks for secrets" in done.stdout
    assert cli("policy", "explain", file, "PUT", "a.test/x").returncode == 1
    done = cli("policy", "explain", file, "GET", "a.test/x", "--ceiling", file)
    assert done.returncode == 0 and "network.leaks looks for secrets" in done.stdout
