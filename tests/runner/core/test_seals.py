"""The seals that `sandbox-run` keeps are used only where sealing again would give the same."""

import ast
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import sandbox_policy
from sandbox_policy import load_policy
from sandbox_runner.cli import seals
from support.sandbox import policy_of


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name in ("home", "other", "tmp", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path / "work")
    (file := tmp_path / "policy.yaml").write_text(text({"filesystem": {"read": ["~/a"]}}))
    return file


def text(parts):
    return json.dumps(policy_of(parts))


def kept(file):
    return seals.Source(str(file)).kept()


def entries(file):
    return list(file.parent.glob("state/*/seals-v1/*"))


def test_what_is_kept_is_what_the_loader_gives(file):
    assert kept(file) is None
    assert seals.Source(str(file)).seal() == kept(file) == load_policy(file)


def edit_unseen(file, _):
    before = file.stat()
    file.write_text(file.read_text().replace("~/a", "~/b"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def spoil(change):
    return lambda file, _: (entry := entries(file)[0]).write_text(change(entry.read_text()))


def link_in_its_place(file, _):
    (entry,) = entries(file)
    entry.symlink_to(entry.rename(file.parent / "moved"))


def plant(file, patch):
    """By someone who can write the state directory, and knows all but the secret."""
    with patch.context() as theirs:
        theirs.setenv("TMPDIR", str(file.parent / "other"))
        seals.Source(str(file)).seal()
        assert kept(file)


CHANGES = {
    "text": edit_unseen,
    "folder": lambda file, patch: patch.chdir(file.parent / "other"),
    "home": lambda file, patch: patch.setenv("HOME", str(file.parent / "other")),
    "worktree": lambda _, patch: patch.setattr(seals, "believed", lambda _: ("/a", "/b/.git")),
    "python": lambda _, patch: patch.setattr(sys, "version", "3.99"),
    "planted": plant,
    "link": link_in_its_place,
    "altered": spoil(lambda entry: entry.replace("/home/a", "/home")),
    "cut short": spoil(lambda entry: entry[:-9]),
    "empty": spoil(lambda entry: ""),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_entry_is_used_after_a_change(file, monkeypatch, change):
    seals.Source(str(file)).seal()
    assert kept(file)
    CHANGES[change](file, monkeypatch)
    assert kept(file) is None


def test_no_entry_outlives_the_code_that_sealed_it(file, monkeypatch):
    copy = shutil.copytree(sandbox_policy.__path__[0], file.parent / "sandbox_policy")
    monkeypatch.setattr(sandbox_policy, "__path__", [str(copy)])
    seals.Source(str(file)).seal()
    assert kept(file)
    shutil.copy2(copy / "load/model.py", copy / "new")
    (copy / "new").rename(copy / "load/model.py")
    assert kept(file) is None


@pytest.mark.parametrize(
    "parts",
    [
        {"filesystem": {"read": ["~root/a"]}},
        {"network": {"rules": ["GET files.example.com lock=requirements.txt -> allow"]}},
    ],
)
def test_a_policy_that_depends_on_more_is_not_kept(file, parts):
    Path("requirements.txt").write_text(f"six==1.16.0 --hash=sha256:{'0' * 64}\n")
    file.write_text(text(parts))
    assert seals.Source(str(file)).seal() == load_policy(file)
    assert entries(file) == []


def test_sealing_asks_the_host_nothing_that_the_key_leaves_out():
    """If this fails, put the new fact in `Source._inputs`, or keep no policy that uses it."""
    top, asked = Path(sandbox_policy.__path__[0]), set()
    todo, seen = ["load.loader"], set()
    while todo:
        path = top / f"{todo.pop().replace('.', '/')}.py"
        if path in seen or not path.exists() or path.stem in ("source", "locks", "bases"):
            continue
        seen.add(path)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
                todo += [name.removeprefix("sandbox_policy.") for name in names]
            elif isinstance(node, ast.Attribute | ast.Name):
                asked.add(ast.unparse(node).partition("(")[0])
    outside = ("os.", "sys.", "time.", "pwd.", "socket.", "platform.", "glob.")
    on_text = {"os.path", "os.PathLike", "os.fspath"}
    on_text |= {f"os.path.{name}" for name in ("abspath", "isabs", "join", "normpath")}
    found = {name for name in asked if name.startswith(outside) or name in ("open", "Path")}
    assert found - on_text == {"os.getcwd", "os.path.expanduser", "os.path.realpath"}


def test_old_entries_make_room(file, monkeypatch):
    monkeypatch.setattr(seals, "_MOST", 3)
    for number in range(5):
        seals.Source(str(last := shutil.copy(file, file.with_name(f"{number}.yaml")))).seal()
    assert len(entries(file)) == 3
    assert kept(last)


def test_a_second_run_loads_no_yaml_and_its_command_cannot_reach_the_entry(user):
    policy = user.write_policy({"filesystem": {"write": [".", "~"]}})
    folder = user.home / ".local/state/sandbox-gateway/seals-v1"
    script = f"touch {user.home}/made; mkdir -p {folder} && touch {folder}/planted"
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    first, second = (user.run("sh", "-c", script, policy=policy, env=env) for _ in range(2))
    assert ("pydantic" in first.stderr, "pydantic" in second.stderr) == (True, False)
    assert (first.returncode, second.returncode) == (1, 1)
    assert (user.home / "made").exists()
    assert [len(entry.name) for entry in folder.iterdir()] == [64]


def test_a_run_with_another_state_directory_cannot_read_the_secret(user):
    assert user.run("true", policy={}).returncode == 0
    (runs,) = user.tmp.iterdir()
    look = ["python3", "-c", f"import os; print(len(os.getxattr('{runs}', '{seals._SECRET}')))"]
    wide = {"filesystem": {"write": [".", "~", str(user.tmp)]}}
    inside = user.run(*look, policy=wide, env={"XDG_STATE_HOME": user.base / "state"})
    assert (user.host(*look).stdout, inside.stdout) == ("32\n", "")
    assert "Errno" in inside.stderr
