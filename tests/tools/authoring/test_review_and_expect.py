"""`policy diff` for a reviewer, `policy explain` for paths, and `policy test`."""

import json

import pytest

from support.authoring import EMPTY, cli

POLICY = """\
filesystem:
  read: [/usr, vendor]
  write: [.]
  absent: ["**/.env"]
network:
  rules:
    - GET a.test/ -> allow
    - post B.test/in -> allow
process:
  limits: {memory: 8GiB}
  env:
    - A=`x|<b>
    - AWS_KEY
inference: {}
"""


@pytest.fixture
def run(tmp_path):
    for folder in ("work/vendor", "work/.github", "home"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "work/.env").touch()
    (tmp_path / "work/out").symlink_to("../home")
    (tmp_path / "new").write_text(POLICY)
    (tmp_path / "old").write_text(json.dumps(EMPTY))
    env = {"HOME": str(tmp_path / "home"), "PATH": "/usr/bin:/bin"}
    return lambda *words: cli("policy", *words, cwd=tmp_path / "work", env=env)


def test_diff_puts_the_riskiest_first_with_its_line(run):
    found = json.loads(run("diff", "../old", "../new", "--json").stdout)["widenings"]
    assert [(it["risk"], it["line"]) for it in found] == [
        *[("high", 8), ("high", 13), ("medium", 3), ("medium", 7)],
        *[("low", 2), ("low", 2), ("low", 12), ("low", 10)],
    ]
    table = run("diff", "../old", "../new", "--markdown").stdout.split("\n\n")[1].splitlines()
    assert table[2].startswith(
        "| **high** | `../new:8` | `network.rules` | `POST https://b.test/in"
    )
    assert "| `` start with A=`x\\x7c<b> `` |" in table[-2]
    assert {row.count("|") for row in table} == {7}


def test_explain_names_the_line_behind_a_path(run):
    done = run("explain", "../new", "write", "vendor/a")
    assert done.returncode == 1 and "vendor is read-only" in done.stdout
    assert "new:2: read: [/usr, vendor]" in done.stdout


def test_expected_decisions_are_checked_under_a_ceiling_too(run, tmp_path):
    expected = [
        "GET a.test/x -> allow",
        "POST https://b.test/in -> allow",
        "PUT a.test/ -> deny",
        "write src/new file -> allow",
        "read vendor/a -> allow",
        "read .env -> deny",
        "write .github/ci.yml -> deny",
        "read out/x -> deny",
        "read ~/.ssh -> deny",
        "env AWS_KEY -> allow",
        "env OTHER -> deny",
        "call mkdir -> allow",
        "call ptrace -> deny",
    ]
    (tmp_path / "cases").write_text("expect:\n" + "".join(f"  - {it}\n" for it in expected))
    done = run("test", "../new", "../cases")
    assert (done.returncode, done.stdout) == (0, "13 of 13 decisions are as expected.\n")
    (tmp_path / "above").write_text(POLICY.replace("/in -> allow", "/in -> ask"))
    done = run("test", "../new", "../cases", "--ceiling", "../above")
    assert done.returncode == 1
    assert done.stdout.startswith("../cases:3: POST https://b.test/in: ask, not allow\n")
    (tmp_path / "above").write_text(POLICY.replace("write: [.]", "write: []"))
    done = run("check", "../new", "--ceiling", "../above")
    assert done.returncode == 2 and "new:3: filesystem.write: writing" in done.stderr


@pytest.mark.parametrize("text", ["expect: [raed .env -> deny]", "expect: []"])
def test_a_file_that_would_test_nothing_is_refused(run, tmp_path, text):
    (tmp_path / "cases").write_text(text)
    done = run("test", "../new", "../cases")
    assert done.returncode == 2 and "../cases:1: " in done.stderr
