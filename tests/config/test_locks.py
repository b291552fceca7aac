"""Lock files in the seal, and what the authoring tools say of `lock=` and `age=`."""

import base64
import json

import pytest

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.rules import parse_rule
from sandbox_policy.sealed import from_json, to_json
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.cli import main
from support.gateway import policy

HASH = "sha256:" + "ab" * 32
URL = "https://files.example.com/a/demo-1.0+cpu-py3-none-any.whl"
SRI = f"sha1-{'A' * 27}= sha256-{base64.b64encode(bytes.fromhex(HASH[7:])).decode()}"
NPM = {
    "": {"name": "app"},
    "node_modules/own": {"resolved": "packages/own", "link": True},
    "node_modules/git": {"version": "1.0.0", "resolved": "git+ssh://git@example.com/a.git#0"},
    "node_modules/a/node_modules/alias": {"name": "@s/b", "version": "2.0.0", "integrity": SRI},
    "node_modules/a": {"resolved": "https://example.com/npm/a/-/a-1.0.0-1.tgz", "integrity": SRI},
}
LOCKS = {
    "uv.lock": (
        'version = 1\nrequires-python = ">=3"\n'
        '[[package]]\nname = "app"\nsource = {virtual = "."}\n'
        f'[[package]]\nname = "demo"\nwheels = [{{url = "{URL.replace("+", "%2B")}", '
        f'hash = "{HASH}"}}]\n',
        [URL],
    ),
    "pylock.toml": (
        'lock-version = "1.0"\n[[packages]]\nname = "demo"\n[packages.archive]\n'
        f'url = "{URL.replace("//", "//me:secret@")}?secret"\nhashes = {{sha256 = "{HASH[7:]}"}}\n',
        [URL],
    ),
    "pins.txt": (
        "--index-url https://example.com/simple\n-e .\n\n"
        f"My.Demo[x]==1.0 ; os_name == 'posix' \\\n    --hash={HASH}\n    # via app\n",
        ["python my-demo 1"],
    ),
    "package-lock.json": (
        json.dumps({"lockfileVersion": 3, "packages": NPM}, indent=1),
        ["npm @s/b 2.0.0", "npm a 1.0.0-1"],
    ),
    "Cargo.lock": (
        'version = 4\n[[package]]\nname = "app"\nversion = "0.1.0"\n[[package]]\nname = "a"\n'
        f'version = "1.0.0"\nsource = "registry+https://example.com"\nchecksum = "{HASH[7:]}"\n',
        ["cargo a 1.0.0"],
    ),
}


def sealed(folder, option):
    return parse_policy(policy([f"GET files.example.com/ {option} -> allow"]), workdir=folder)


@pytest.mark.parametrize("name", LOCKS)
@pytest.mark.parametrize(
    "encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\n")]
)
def test_each_format_is_sealed(tmp_path, name, encoding, end):
    text, keys = LOCKS[name]
    (tmp_path / name).write_text(text, encoding, newline=end)
    found = sealed(tmp_path, f"lock={name}")
    assert found.network.locked == tuple((name, key, HASH) for key in keys)
    assert from_json(to_json(found)) == found and "secret" not in to_json(found)


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.txt", None, "no such lock file"),
        ("a.txt", "\ndemo==1.0\n", "a.txt:2: demo has no --hash"),
        ("a.txt", f"demo>=1 --hash={HASH}", "not pinned"),
        ("a.txt", "demo==1 --hash=sha256:12", "not a sha256 hash"),
        ("uv.lock", "\n", "it is empty"),
        ("LOCK.JSON", "{}", "lockfileVersion. is missing"),
        ("a.txt", "-r b.txt", "includes another file"),
        ("poetry.lock", "[[package]]\n[metadata]\n", "not known"),
        ("yarn.lock", 'a@^1:\n  version "1"\n', "not a requirement"),
        ("pylock.toml", 'lock-version = "2.0"', "version 2 of this format"),
        ("uv.lock", "[[package]]\n<<<<<<< HEAD\n", "line 2"),
        ("package-lock.json", '{"lockfileVersion": 1}', "version 1 of this format"),
        ("package-lock.json", "[]", "cannot be read"),
    ],
)
def test_a_bad_lock_is_named_with_its_rule(tmp_path, name, text, cause):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(PolicyError, match=cause) as caught:
        sealed(tmp_path, f"lock={name}")
    assert f"lock={name}" in caught.value.text


@pytest.mark.parametrize("text", ["GET a.b/ age=7", "GET a.b/ age=0d", "WS a.b/ age=7d"])
def test_a_doubtful_age_is_refused(text):
    with pytest.raises(PolicyError, match="age="):
        parse_rule(f"{text} -> allow")


def test_the_digest_and_the_diff_follow_the_file(tmp_path):
    def examples(old, new):
        return {found.example.rpartition(", ")[2] for found in widenings(old, new)}

    def locked(text):
        (tmp_path / "a.txt").write_text(text)
        return sealed(tmp_path, "lock=a.txt")

    one = locked(f"a==1 --hash={HASH}")
    two = locked(f"a==1 --hash={HASH} --hash={HASH[:-1]}0\nb==2 --hash={HASH}")
    assert one.digest != two.digest and one.digest == locked(f"# x\nA==1.0 --hash={HASH}").digest
    assert examples(one, two) == {"download python b 2", "download other content for python a 1"}
    week, day, free = (sealed(tmp_path, option) for option in ("age=168h", "age=1d", ""))
    assert str(week.network.rules[0]).endswith(" age=7d -> allow") and "locked" not in to_json(week)
    assert examples(week, day) == {"with a release only 1d old"}
    assert examples(week, free) | examples(one, free) == {
        "with no age= check",
        "with no lock= check",
    }
    assert not examples(two, one) | examples(day, week) | examples(free, one)


def test_the_commands_know_both(tmp_path, monkeypatch, capsys):
    def said(*words):
        return main(["policy", *words]), "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/uv.lock").write_text(LOCKS["uv.lock"][0].replace("1.0", "0.9"))
    (tmp_path / "uv.lock").write_text(LOCKS["uv.lock"][0])
    rules = ["GET files.example.com/ lock=uv.lock -> allow", "GET example.com/ age=7d -> allow"]
    (tmp_path / "p").write_text(policy(rules))
    assert said("explain", "p", "GET", URL)[0] == 0
    assert said("explain", "p", "GET", URL.replace("1.0", "2.0"))[0] == 1
    assert "under 7d old is refused" in said("explain", "p", "GET", "example.com/a")[1]
    assert "uv.lock is sealed with 1 download, each with a hash" in said("check", "p")[1]
    assert said("diff", "p", "p")[0] == 0
    assert f"download {URL}" in said("diff", "--old-locks", "old", "p", "p")[1]
    (tmp_path / "p").write_text(policy(["GET example.com/simple age=7d -> allow"]))
    assert "covers their downloads" in said("check", "p")[1]
