import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from sandbox_tools.authoring.lint import findings
from sandbox_tools.authoring.schema import schema
from support.authoring import EMPTY, cli, sealed

ROOT = Path(__file__).parents[3]
WORKSPACE = {"read": ["/usr"], "write": ["."]}


def warnings(*rules, **domains):
    return "\n".join(finding.cause for finding in findings(sealed(*rules, **domains)))


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (["GET h.test/org/* -> allow", "GET h.test/org/x -> deny"], "can never match"),
        (["GET h.test/a -> allow", "GET h.test/a -> deny"], "can never match"),
        (["ANY *.h.test/ -> deny", "WS a.h.test/ -> allow"], "can never match"),
        (["GET h.test/$ -> allow", "GET h.test/* -> allow", "GET h.test/ -> ask"], "never match"),
        (["GET h.test/org/* -> allow", "ANY h.test/org/x -> deny"], "partly shadowed"),
    ],
)
def test_a_shadowed_rule_is_named(rules, words):
    assert f"`{rules[-1]}`" in warnings(*rules)
    assert words in warnings(*rules)


@pytest.mark.parametrize(
    "rules",
    [
        ["GET h.test/org/x -> deny", "GET h.test/org/* -> allow"],
        ["GET h.test/a/public -> allow", "ANY h.test/a -> deny"],
        ["GET h.test/a -> allow", "ANY h.test/a -> deny"],
        ["GET h.test/a?p=1 -> allow", "GET h.test/a -> allow"],
        ["ANY h.test/ -> allow", "WS h.test/ -> allow"],
    ],
)
def test_an_exception_before_its_rule_is_fine(rules):
    assert warnings(*rules) == ""


def test_private_data_untrusted_input_and_a_way_out_are_flagged_only_together():
    read, write = "GET docs.test/ -> allow", "POST api.test/issues -> allow"
    assert "private data (/project)" in warnings(read, write, filesystem=WORKSPACE)
    assert "tunnel" in warnings(filesystem=WORKSPACE, network={"tunnels": ["db.test:5432"]})
    fetching = {"backends": [{"api": "anthropic", "models": ["*"], "allow": ["web-fetch"]}]}
    assert "web-fetch" in warnings(filesystem=WORKSPACE, inference=fetching)
    assert warnings(read, write, filesystem={"read": ["/usr"]}) == ""
    for harmless in ("POST api.test/issues -> ask", "POST g.test/r/git-upload-pack$ -> allow"):
        assert warnings(read, harmless, filesystem=WORKSPACE) == ""


def test_a_single_file_write_grant_is_flagged_with_the_private_home_on_offer(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "lock").touch()
    for entry, flagged in [
        ("conf/a.json", True),
        ("lock", True),
        ("conf.d", False),
        ("out", False),
    ]:
        found = findings(sealed(filesystem={"write": [str(tmp_path / entry)]}))
        assert [("single file" in f.cause, "home" in f.fix) for f in found] == [
            (True, True)
        ] * flagged


def test_a_granted_home_and_an_idle_credential_are_flagged():
    assert "whole home" in warnings(filesystem={"read": ["~"]})
    network = {"credentials": [{"env": "TOKEN", "for": "api.test/"}]}
    assert "TOKEN" in warnings(network=network)
    assert warnings("GET api.test/ -> allow", network=network) == ""


def test_warnings_give_the_line_and_fail_only_a_strict_check(tmp_path):
    file = tmp_path / "p.yaml"
    rules = "  rules:\n    - GET h.test/org/* -> allow\n    - GET h.test/org/x -> deny\n"
    file.write_text(f"filesystem: {{}}\nnetwork:\n{rules}process: {{}}\ninference: {{}}\n")
    done = cli("policy", "check", file)
    assert done.returncode == 0
    assert f"{file}:5: warning:" in done.stderr
    assert cli("policy", "check", "--strict", file).returncode == 2
    file.write_text("filesystem: {}\nnetwrok: {}\n")
    done = cli("policy", "check", file)
    assert (done.returncode, f"{file}:2:" in done.stderr) == (2, True)


def test_the_published_schema_is_current():
    published = (ROOT / "docs/policy.schema.json").read_text()
    assert json.loads(published) == json.loads(cli("policy", "schema").stdout), (
        "run: sandbox-gateway policy schema > docs/policy.schema.json"
    )


def test_the_schema_takes_every_example_and_catches_slips():
    jsonschema.Draft202012Validator.check_schema(schema())
    validator = jsonschema.Draft202012Validator(schema())
    examples = list((ROOT / "config/examples").glob("*.yaml"))
    assert examples
    for file in examples:
        validator.validate(yaml.safe_load(file.read_text()))
    assert validator.is_valid(EMPTY)
    for slip in ({"netwrok": {}}, {"network": {"rules": ["GET a.test/"]}}, {"runtime": "docker"}):
        assert not validator.is_valid(EMPTY | slip)


def test_check_says_how_it_read_512mb_and_warns_of_an_idle_value(tmp_path):
    file = tmp_path / "p.json"
    file.write_text(json.dumps(EMPTY | {"process": {"limits": {"memory": "512MB", "cpu": 1}}}))
    done = cli("policy", "check", "--strict", file)
    assert done.returncode == 0 and "memory: 512MB is 512,000,000 bytes" in done.stderr
    file.write_text(json.dumps(EMPTY | {"process": {"daemons": {"allow": ["*"]}}}))
    done = cli("policy", "check", "--strict", file)
    assert done.returncode == 2 and "`*` allows nothing" in done.stderr
