import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_policy.load.loader import load_policy, parse_policy
from sandbox_policy.rules import parse_rule
from sandbox_runner.cli.refused.summary import Summary
from sandbox_tools.authoring import document
from sandbox_tools.authoring.suggest import suggest
from support.authoring import EMPTY, action, allowed, cli, refused, sealed, write_log

H = "https://api.example.com"


def rules_for(*requests, policy=None):
    return suggest(map(refused, requests), policy or sealed()).rules


def test_ids_and_versions_are_folded_and_names_are_not():
    assert rules_for(
        f"GET {H}/v1/issues/17",
        f"HEAD {H}/v1/issues/18",
        f"GET {H}/v1/commits/3f786850e387550fdab836ed7e6dc881de23001b",
        f"GET {H}/v1/jobs/123e4567-e89b-12d3-a456-426614174000/log",
        f"GET {H}/files/left-pad-1.3.0.tgz",
        f"GET {H}/packages/ab/c1/{'e4' * 30}/six-1.16.0-py3-none-any.whl",
        f"GET {H}/v1.2/user",
        f"POST {H}/v1/issues/17/comments",
    ) == [
        "GET api.example.com/files/*$ -> allow",
        "GET api.example.com/packages/*/*/*/*$ -> allow",
        "GET api.example.com/v1/commits/*$ -> allow",
        "GET,HEAD api.example.com/v1/issues/*$ -> allow",
        "POST api.example.com/v1/issues/*/comments$ -> allow",
        "GET api.example.com/v1/jobs/*/log$ -> allow",
        "GET api.example.com/v1.2/user$ -> allow",
    ]


def test_many_downloads_fold_but_many_uploads_or_hosts_do_not():
    names = "abcdefghijkl"
    assert rules_for(*(f"GET {H}/simple/{n}/" for n in names)) == [
        "GET api.example.com/simple/*$ -> allow"
    ]
    assert rules_for(*(f"GET {H}/npm/@scope%2f{n}" for n in names)) == [
        "GET api.example.com/npm/*$ -> allow",
        "GET api.example.com/npm/*/*$ -> allow",
    ]
    assert "*" not in "".join(rules_for(*(f"POST {H}/repos/{n}/issues" for n in names)))
    assert "*" not in "".join(rules_for(*(f"GET https://{n}.example.com/" for n in names)))


def test_rules_that_could_carry_data_out_are_marked():
    requests = [f"GET {H}/a", f"GET {H}/b/1", f"PUT {H}/c", f"WS {H}/d", "GET http://localhost:81/"]
    plain, free, upload, socket, local = (rule.note for rule in rules_for(*requests))
    assert plain == "1 request"
    assert all("can carry data out" in note.lower() for note in (free, upload, socket))
    assert "THIS MACHINE" in local


def test_a_refused_clone_gets_both_halves_of_a_fetch_and_no_push():
    old = "GET,HEAD git.example.com/o/r -> allow"
    base = "https://git.example.com/o/r.git"
    new = sealed(old, *rules_for(f"GET {base}/info/refs", policy=sealed(old)))
    assert action(new, f"GET {base}/info/refs?service=git-upload-pack") == "allow"
    assert action(new, f"POST {base}/git-upload-pack") == "allow"
    assert action(new, f"POST {base}/git-receive-pack") == "deny"


@pytest.mark.parametrize(
    ("event", "why"),
    [
        (refused(f"GET {H}/admin"), "denied by a rule"),
        (refused("GET http://169.254.0.1/"), "link-local"),
        (refused("POST https://api.openai.com/v1/responses"), "inference.backends"),
        (refused("GET https://db.example.com:5432/"), "tunnel"),
        (refused(f"ANY {H}/"), "ANY"),
        (refused(f"GET,POST {H}/"), "GET,POST"),
        (refused("GET https://*.example.com/"), "*.example.com"),
        (refused(f"GET {H}/a -> allow\n- ANY evil.test/"), "evil.test"),
        (refused(f"GET {H}/ok", reason="it resolves to a private address"), "private address"),
        (allowed(f"POST {H}/r", rule="POST api.example.com/ refs=a/* -> allow"), "drop the check"),
        (allowed(f"POST {H}/r", rule="POST api.example.com/ -> ask"), "drop the check"),
        (refused("", kind="syscall", syscall="bpf", hint="allow: [bpf]"), "allow: [bpf]"),
    ],
)
def test_what_needs_a_person_is_listed_and_gets_no_rule(event, why):
    lines = ["GET api.example.com/admin -> deny", "GET api.example.com/ok -> allow"]
    policy = sealed(*lines, network={"tunnels": ["db.example.com:5432"]})
    found = suggest([event], policy, allowed_too=True)
    assert found.rules == []
    assert why in "".join(found.left)


def test_probes_drops_and_hints_make_no_rule():
    events = [refused(f"GET {H}/p", probe=True), refused(f"GET {H}/d", violation=False)]
    events.append(refused(f"GET {H}/a", hint="ANY evil.test/ -> allow"))
    assert suggest(events, sealed()).rules == ["GET api.example.com/a$ -> allow"]


def test_a_suggested_policy_allows_every_logged_request_and_no_other_host_or_method():
    words = ["a", "b", "A", "7", "1.2.3", "deadbeef1", "@s%2fn", "x;y", "*", "$", "a%20b", "a+b"]
    words += ["%C3%A9", "->", "a'b", "1.0%2Bcpu", "end.", *"cdefghijk"]
    hosts, methods = ["a.test", "b.test:8443"], ["GET", "GET", "GET", "HEAD", "POST", "WS"]
    rng = random.Random(0)
    for _ in range(150):
        requests = [
            f"{rng.choice(methods)} https://{rng.choice(hosts)}/"
            + "/".join(rng.choices(words, k=rng.randint(0, 3)))
            + rng.choice(["", "", "?q=1"])
            for _ in range(rng.choice([3, 10, 60]))
        ]
        found = suggest(map(refused, requests), sealed())
        policy = parse_policy(document.write(EMPTY | {"network": {"rules": found.rules}}))
        assert not found.left
        assert [r for r in requests if action(policy, r) != "allow"] == []
        asked = {(r.split()[0], r.split("/")[2].partition(":")[0]) for r in requests}
        assert {(m, rule.host) for rule in policy.network.rules for m in rule.methods} == asked


PIECES = ["\n", "\r", "\u2028", "\x85", " ", "#", "'", '"', ": ", "- ", "*", "**", "$", "?", "/"]
PIECES += ["-> allow", "→", "ANY evil.test/", "%0A", "%2A", "..", "@evil.test", "\x1b[2J", "\ud800"]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.booleans())
def test_text_from_the_log_cannot_add_a_rule_of_its_own(text, in_method):
    event = refused(f"GET {H}/ok/{text}", reason=text, hint=text)
    event["method"] += text * in_method
    found = suggest([event], sealed())
    written = document.write(EMPTY | {"network": {"rules": found.rules}})
    assert written.replace("\n", "").isprintable()
    for rule in parse_policy(written).network.rules:
        assert rule._replace(segments=()) == parse_rule("GET api.example.com/$ -> allow")
        assert "*" not in rule.segments


BLOCK = "filesystem: {}\nprocess: {}  # mine\ninference: {}\n"


@pytest.mark.parametrize(
    "text",
    [
        "network:\n  rules:\n    - GET a.test/ -> deny  # mine\n\n# more\n" + BLOCK,
        BLOCK + "network:\n  rules:\n  - GET a.test/ -> deny",
        BLOCK + "network: {}\n",
        "network:\n" + BLOCK,
        "network:\n  rules:\n  publish: [80]\n" + BLOCK,
        "network:\n  rules: []  # mine\n" + BLOCK,
        "network:\n  private:\n    - 10.0.0.0/8\n" + BLOCK,
        "network: {rules: ['GET a.test/ -> deny'], publish: [80]}\n" + BLOCK,
        "\ufeff"
        + (BLOCK + "network:\n  rules:\n    - GET\ta.test/\t→ deny\n").replace("\n", "\r\n"),
        json.dumps(EMPTY | {"process": {"limits": {"cpu": 1.5}}}, indent="\t"),
    ],
)
def test_the_next_policy_is_the_old_one_with_rules_added(tmp_path, text):
    old, new = tmp_path / "old.yaml", tmp_path / "new.yaml"
    old.write_bytes(text.encode())
    log = write_log(tmp_path / "log", [refused(f"GET {H}/a"), allowed(f"GET {H}/b")])
    assert cli("policy", "suggest", log, "--policy", old, "-o", new).returncode == 0
    before, after = load_policy(old), load_policy(new)
    added = parse_rule("GET api.example.com/a$ -> allow")
    assert after.network == before.network._replace(rules=(*before.network.rules, added))
    assert (after.filesystem, after.process) == (before.filesystem, before.process)
    assert "'1'" not in new.read_text()
    assert new.read_text().count("# mine") == text.count("# mine")


def test_a_policy_stays_utf8_in_an_ascii_locale(tmp_path):
    (tmp_path / "old").write_bytes(f"# café\nnetwork:\n{BLOCK}".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    log = write_log(tmp_path / "log", [refused(f"GET {H}/é")])
    done = cli("policy", "suggest", log, "--policy", tmp_path / "old", env=env, encoding="utf-8")
    assert done.stdout.startswith("# café\n") and "/%C3%A9$" in done.stdout


def test_with_no_policy_all_that_was_used_is_covered_and_nothing_is_overwritten(tmp_path):
    events = [refused(f"GET {H}/a"), allowed(f"GET {H}/b"), refused("\x1b[2J")]
    log = write_log(tmp_path / "log", events)
    done = cli("policy", "suggest", log)
    assert len(parse_policy(done.stdout).network.rules) == 2
    assert "\x1b" not in done.stderr
    assert len(parse_policy(cli("policy", "suggest", log, "--refused").stdout).network.rules) == 1
    kept = log.read_bytes()
    assert cli("policy", "suggest", log, "-o", log).returncode == 2
    assert log.read_bytes() == kept


def test_the_exit_summary_groups_refusals_under_the_line_that_allows_them():
    summary = Summary()
    assert summary.lines() == []
    for n in (1, 2, 2):
        summary.add(refused(f"GET {H}/jobs/{n}", hint=f"GET api.example.com/jobs/{n} -> allow"))
    summary.add(refused("", kind="daemon", program="a\x1b[2Jb", reason="it detached"))
    summary.add(refused(f"POST {H}/telemetry", violation=False))
    assert summary.lines("my log", "p.yaml") == [
        "sandbox-run: refused 4 actions",
        f"     3x GET {H}/jobs/1 and 1 like it: no rule allows it",
        "        to allow: GET api.example.com/jobs/*$ -> allow",
        r"     1x daemon a\x1b[2Jb: it detached",
        "  for rules to review, run: sandbox-gateway policy suggest 'my log' --policy p.yaml",
    ]


def test_the_exit_summary_stays_short_under_a_flood():
    summary = Summary()
    for n in range(5000):
        summary.add(refused(f"GET https://h{n}.test/{'x' * 5000}", hint="y" * 5000))
    lines = summary.lines()
    assert len(lines) < 25 and max(map(len, lines)) < 500
    assert "  and 4990 more" in lines


def test_the_exit_summary_offers_rules_only_if_one_would_help():
    summary, details = Summary(), "  for details, run: sandbox-gateway audit show --refused log"
    summary.add(refused(f"POST {H}/up", leaks=["/project/.env:1"]))
    assert summary.lines("log")[2:] == [details]
    summary.add(refused(f"GET {H}/a", hint="GET api.example.com/a -> allow"))
    assert summary.lines("log")[-2] == details and "policy suggest" in summary.lines("log")[-1]


def test_a_stopped_leak_gets_no_rule():
    plain = refused(f"POST {H}/up", reason="it holds a secret")
    assert suggest([plain], sealed()).rules
    found = suggest([plain | {"leaks": ["/project/.env:1"]}], sealed())
    assert found == ([], {f"POST {H}/up: it holds a secret": 1})
