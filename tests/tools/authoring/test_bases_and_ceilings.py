"""The authoring tools, on a policy that leaves domains to its base or lies under a ceiling."""

import json

import pytest
import yaml

from support.authoring import EMPTY, cli, refused, write_log


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # No earlier run wrote here.
    base = EMPTY | {"process": {"limits": {"memory": "512MB"}}}
    (tmp_path / "base.yaml").write_text(json.dumps(base))
    (folder := tmp_path / "project").mkdir()
    (folder / "p.yaml").write_text("extends: [../base.yaml]\nfilesystem: {write: [.]}  # Ours.\n")
    return folder


def test_check_reads_the_domains_that_only_a_base_states(project):
    done = cli("policy", "check", "p.yaml", cwd=project)
    assert done.returncode == 0 and "512,000,000 bytes" in done.stderr
    assert "no run would start" not in done.stderr
    (project / "p.yaml").write_text("extends: [../base.yaml]\nfilesystem: {write: [..]}\n")
    assert "no run would start" in cli("policy", "check", "p.yaml", cwd=project).stderr


def test_suggest_adds_the_network_that_only_a_base_states(project):
    log = write_log(project / "log", [refused("GET https://h.test/a")])
    text = cli("policy", "suggest", log, "--policy", "p.yaml", cwd=project).stdout
    assert text.startswith((project / "p.yaml").read_text())
    assert yaml.safe_load(text)["network"] == {"rules": ["GET h.test/a$ -> allow"]}


def test_what_a_ceiling_takes_without_stopping_is_told(project):
    above = ["GET h.test/v1/open -> allow", "GET ask.test/ -> ask"]
    ceiling = {
        "filesystem": {"write": ["."], "home": ["*"]},
        "network": {"rules": above},
        "process": {"limits": {"memory": "256MiB"}},
    }
    (project / "c.yaml").write_text(json.dumps(EMPTY | ceiling))
    rules = ["GET h.test/v1 -> allow", "POST h.test/v1 -> allow", "GET ask.test/ -> allow"]
    with (project / "p.yaml").open("a") as file:
        file.write(f"network: {json.dumps({'rules': rules})}\n")
    said = cli("policy", "check", "p.yaml", "--ceiling", "c.yaml", cwd=project).stderr
    assert "lowers process.limits: memory" in said
    assert [rule for rule in rules if f"refuses all that `{rule}`" in said] == [rules[1]]
    done = cli("policy", "explain", "p.yaml", "GET", "ask.test/", "--ceiling=c.yaml", cwd=project)
    assert "why: the policy allows it, but the ceiling asks" in done.stdout
    assert "only a ceiling can have a list" in cli("policy", "check", "c.yaml", cwd=project).stderr
