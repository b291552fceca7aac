import json

import pytest

from sandbox_policy.load.loader import load_policy
from sandbox_runner.cli.arguments import parse
from sandbox_tools.cli import build_parser, main
from support.sandbox import SANDBOX_GATEWAY, SANDBOX_RUN

REFUSED = "curl -s https://unlisted.example.com/a >/dev/null"


@pytest.mark.parametrize(
    "words",
    [[], ["--json", "true"], ["--verify", "true"], ["--pol", "x", "true"], ["--policy=", "true"]],
)
def test_a_mistaken_command_line_runs_nothing(user, words):
    done = user.host(SANDBOX_RUN, *words)
    assert done.returncode == 125
    assert "fix: see `sandbox-run --help`" in done.stderr


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--policy a --policy b true", "with `extends`, or hold one under the other"),
        ("--policy a --ceiling b --audit-log b true", "would write over the file of --ceiling"),
        *((f"--{flag} a --{flag}=b true", "given twice") for flag in ("gateway", "audit-log")),
        ("--doctor --policy a", "--policy does nothing"),
        ("--check-evidence a --result-json b", "--result-json does nothing"),
        ("--policy a --result-json ./a true", "would write over the file of --policy"),
        ("--audit-log a --patch-out a true", "would write over the file of --audit-log"),
    ],
)
def test_no_flag_of_a_run_is_ignored(anyone, line, said):
    done = anyone.host(SANDBOX_RUN, *line.split())
    assert (done.returncode, said in done.stderr) == (125, True), done.stderr
    assert not any(anyone.work.iterdir())


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("serve --policy a --policy b", "with `extends`"),
        ("audit show log --kind dns --kind request", "--kind: given twice"),
        ("init -o a --output b", "given twice"),
        ("init --list -p git", "--preset does nothing"),
        ("policy import a --force", "--force does nothing"),
        ("approvals list 12", "an ID does nothing"),
        ("approvals approve 12 --sandbox a", "--sandbox does nothing"),
        ("bench --only rules --sandboxes 3", "--sandboxes does nothing"),
        ("--version init", "takes no command"),
    ],
)
def test_no_flag_of_a_tool_is_ignored(line, said, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert said in capsys.readouterr().err


def test_a_flag_may_be_repeated_where_nothing_is_lost():
    assert parse(["--policy", "a", "--policy", "a", "true"]).policy == "a"
    words = ["init", "-p", "git", "-p", "node"]
    assert build_parser(words).parse_args(words).preset == ["git", "node"]


def test_an_entry_that_does_nothing_is_named_at_the_start(anyone):
    done = anyone.run("true", policy={"filesystem": {"read": ["/usr", "/a:/b"]}})
    assert (done.returncode, "`/a:/b` is read as one path" in done.stderr) == (0, True)
    done = anyone.run(
        "true", policy={"filesystem": {"read": ["/usr", "."], "write": []}}, cwd=anyone.home
    )
    assert (done.returncode, "is read as" in done.stderr) == (0, False), done.stderr


def test_help_has_examples(user):
    assert "sandbox-run --policy policy.yaml --verify" in user.host(SANDBOX_RUN, "--help").stdout


def test_completion_lists_flags_and_runs_nothing(user):
    line, answer = "sandbox-run --re", user.base / "answer"
    env = {"_ARGCOMPLETE": 1, "COMP_LINE": line, "COMP_POINT": len(line)}
    user.host(SANDBOX_RUN, "touch", "ran", env={**env, "_ARGCOMPLETE_STDOUT_FILENAME": answer})
    assert set(answer.read_text().split()) == {"--result-json", "--review"}
    assert not (user.work / "ran").exists()


def test_a_bad_policy_gives_its_line_and_a_result(user):
    policy = user.write_policy("filesystem: {}\nnetwork: {}\nprocess: {}\ninferense: {}\n")
    result = user.base / "result.json"
    done = user.run("echo", "ran", policy=policy, flags=["--result-json", result])
    assert (done.returncode, done.stdout) == (125, "")
    assert f"{policy}:4:" in done.stderr
    assert "Traceback" not in done.stderr
    assert json.loads(result.read_text())["reason"] == "failed"


def test_a_policy_in_the_working_directory_is_not_picked_up(user):
    wide = user.write_policy({"filesystem": {"read": ["/usr", str(user.home)]}})
    for name in ("policy.yaml", "sandbox.yaml", ".sandbox.yaml"):
        (user.work / name).write_text(wide.read_text())
    assert user.run("test", "-d", user.home).returncode == 1
    assert user.run("test", "-d", user.home, policy=wide).returncode == 0


def test_verify_prints_the_checklist_as_json(anyone):
    done = anyone.run(policy={}, flags=["--verify", "--json"])
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["passed"], len(verdict["probes"])) == (0, True, 9)
    assert anyone.violations() == []


def test_a_log_is_kept_only_if_something_was_refused(user):
    logs = user.home / ".local/state/sandbox-gateway/logs"
    assert user.run("true", log=False).stderr == ""
    assert not logs.exists()
    done = user.sh(REFUSED, log=False)
    (log,) = logs.iterdir()
    assert f"policy suggest {log}" in done.stderr
    assert log.stat().st_mode & 0o077 == 0
    assert user.host(SANDBOX_GATEWAY, "audit", "verify", log).returncode == 0


def test_each_kind_of_refusal_gets_a_line_and_a_flood_does_not(user):
    script = """
        curl -s 'https://unlisted.example.com/[1-40]' >/dev/null
        getent hosts other.example.com
        unshare -U true 2>/dev/null
    """
    stderr = user.sh(script).stderr
    lines = [x for x in stderr.splitlines() if x.startswith("sandbox-run: refused:")]
    assert sum("unlisted.example.com" in line for line in lines) == 5
    assert any("other.example.com" in line for line in lines)
    assert any("unshare" in line for line in lines)


def test_text_from_the_sandbox_stays_text_on_stderr(user):
    name = "x\x1b[2J\nforged"
    (user.work / name).symlink_to("/usr/bin/sleep")
    user.env["NAME"] = name
    script = 'setsid -f "./$NAME" 600 | cat'
    done = user.sh(script, policy={"process": {"env": ["NAME"]}})
    assert "daemon" in done.stderr
    assert "\x1b" not in done.stderr
    assert "\nforged" not in done.stderr


def test_a_log_that_cannot_be_written_stops_the_run(user):
    for log in ("/dev/full", user.base / "no/such/folder"):
        done = user.run("echo", "ran", flags=["--audit-log", log], log=False)
        assert (done.returncode, done.stdout) == (125, "")
        assert "audit log" in done.stderr


def test_a_policy_has_one_seal_from_a_file_or_a_pipe(user):
    path = user.write_policy({"network": {"rules": ["GET api.example.com/v1$ -> allow"]}})
    for name, text in ((path, None), ("/dev/stdin", path.read_text())):
        done = user.host(SANDBOX_RUN, "--policy", name, "--verify", "--json", input=text)
        assert json.loads(done.stdout)["policy"] == load_policy(path, workdir=user.work).digest
