"""One matcher says what an entry covers, for the run, the gateway and the authoring tools."""

import os

import pytest

from sandbox_gateway.inspect import key_command
from sandbox_policy import PolicyError, policy_from_dict
from sandbox_policy.paths import Pattern
from sandbox_policy.protected import is_protected
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.lint import findings


def sealed(workdir, **filesystem):
    data = {"filesystem": filesystem, "network": {}, "process": {}, "inference": {}}
    return policy_from_dict(data, workdir=workdir)


@pytest.mark.parametrize("project", ["p", "[p]", "p?*"])
@pytest.mark.parametrize(
    "entry", [".venv", "**/.venv", "**/.venv/**", ".venv/**/bin", ".v*", "**/**/b?n", "link/*"]
)
def test_a_key_command_is_refused_under_every_spelling_of_a_grant(tmp_path, project, entry):
    top = tmp_path / project
    (top / ".venv/bin").mkdir(parents=True)
    (top / "link").symlink_to(".venv")
    write, environ = sealed(top, write=[entry]).filesystem.write, {"PATH": os.defpath}
    key_command.check(("sh", f"{top}/tools/key"), environ, write)
    with pytest.raises(PolicyError, match="which the sandbox can write"):
        key_command.check(("sh", f"{top}/.venv/bin/key"), environ, write)


@pytest.mark.parametrize("name", ["a?c", "a*", "a[b]c"])
@pytest.mark.parametrize(
    ("entry", "path"),
    [(".", "w/{}/p"), ("*/x", "w/{}/p/q/x"), ("../lib", "w/{}/lib"), ("~/.c*", "h/{}/.cache")],
)
def test_the_names_of_the_project_and_the_home_are_no_pattern(monkeypatch, name, entry, path):
    monkeypatch.setenv("HOME", f"/h/{name}")
    (pattern,) = map(Pattern, sealed(f"/w/{name}/p", read=[entry]).filesystem.read)
    assert pattern.covers("/" + path.format(name))
    assert not pattern.covers("/" + path.format("abc"))


def test_other_entries_are_sealed_as_they_are_written(monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    policy = sealed("/w/[p]", read=["**/./x", "~/a?/b"])
    assert policy.filesystem.read == ("/h/a?/b", "/w/[p]/**/x")


def test_diff_reads_the_projects_name_as_plain():
    own, other = sealed("/w/a?c", write=["."]), sealed("/w/a?c", write=["/w/abc"])
    assert [found.example for found in widenings(own, other)] == ["write /w/abc"]


@pytest.mark.parametrize("project", ["/w/p", "/w/a?c", "/w/.cache/p", "/w/.claude/p"])
def test_diff_sees_a_protection_lifted_wherever_the_project_lies(project):
    old, new = sealed(project, write=["."]), sealed(project, write=[".", ".envrc", "src"])
    assert [found.example for found in widenings(old, new)] == [f"write {project}/.envrc"]


def test_review_knows_the_homes_own_files_when_the_home_is_the_project(monkeypatch):
    monkeypatch.setenv("HOME", "/h")
    assert is_protected("/h/.ssh/config", "/h") and not is_protected("/h/.sshx", "/h")


@pytest.mark.parametrize(("entry", "warns"), [("/h/*", True), ("~/**", True), ("/h/x*", False)])
def test_check_sees_the_whole_home_in_a_pattern(monkeypatch, entry, warns):
    monkeypatch.setenv("HOME", "/h/me")
    assert any("whole home" in f.cause for f in findings(sealed("/w", read=[entry]))) == warns


@pytest.mark.parametrize(("piece", "name"), [("*a", "a"), ("**/a/", "a/")])
def test_no_name_makes_a_pattern_backtrack_without_end(piece, name):
    pattern = Pattern(f"/{piece * 20}*b")
    assert pattern.covers(f"/{name * 200}b") and not pattern.covers(f"/{name * 200}c")
