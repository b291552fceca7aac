"""From no policy to one that refuses nothing, with the real commands, sandbox and clients."""

import base64
import io
import json
import subprocess
import tarfile
import zipfile

import pytest

from sandbox_policy.load.loader import load_policy
from sandbox_tools.authoring.diff import widenings
from support.origin import Origin
from support.registries import Registries
from support.sandbox import CHECKOUT, SANDBOX_GATEWAY, account


@pytest.fixture
def user():
    with account() as user:
        yield user


def python_project(work, packages):
    with zipfile.ZipFile(packages / "answer-1.0-py3-none-any.whl", "w") as wheel:
        info = "answer-1.0.dist-info"
        wheel.writestr("answer.py", "VALUE = 42\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    (work / "requirements.txt").write_text("answer\n")
    install = "python3 -m pip install --target deps -r requirements.txt"
    return f"{install} && PYTHONPATH=deps python3 -c 'import answer; print(answer.VALUE)'"


def node_project(work, packages):
    files = {"package.json": '{"name": "answer", "version": "1.0.0"}', "index.js": "exports.v = 42"}
    with tarfile.open(packages / "answer-1.0.0.tgz", "w:gz") as tarball:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            tarball.addfile(member, io.BytesIO(text.encode()))
    scripts = {"test": "node -p 'require(\"answer\").v'"}
    manifest = {"dependencies": {"answer": "1.0.0"}, "scripts": scripts}
    (work / "package.json").write_text(json.dumps(manifest))
    return "npm install && npm test"


@pytest.mark.parametrize("make", [python_project, node_project])
def test_init_run_suggest_diff_and_run_again(user, tmp_path, make):
    script = make(user.work, tmp_path)
    first, second = user.work / "sandbox-policy.yaml", user.work / "next.yaml"
    with Registries(tmp_path) as registries:
        user.env |= registries.env
        assert user.host(SANDBOX_GATEWAY, "init").returncode == 0

        done = user.sh(script, policy=first)
        assert done.returncode != 0
        advice = done.stderr.partition("for rules to review, run: sandbox-gateway ")[2]
        words = advice.splitlines()[0].split()
        assert user.host(SANDBOX_GATEWAY, *words, "-o", second).returncode == 0

        diff = user.host(SANDBOX_GATEWAY, "policy", "diff", first, second)
        assert diff.returncode == 1 and "/*/*$ -> allow" in diff.stdout and "1 way" in diff.stdout
        assert widenings(load_policy(second), load_policy(first)) == []

        user.log.unlink()
        done = user.sh(script, policy=second)
        assert (done.returncode, done.stdout.split()[-1]) == (0, "42"), done.stderr
        assert user.violations() == [] and "refused" not in done.stderr


@pytest.fixture
def forge(tmp_path):
    """A git server with one repository, /o/r.git, that takes anyone's push."""
    make = "git init -qb main seed; git -C seed commit -q --allow-empty -m x"
    author = {f"GIT_{w}_{p}": "t" for w in ("AUTHOR", "COMMITTER") for p in ("NAME", "EMAIL")}
    env = {"PATH": "/usr/bin:/bin", "GIT_PROJECT_ROOT": str(tmp_path), "REMOTE_USER": "t", **author}
    command = ["sh", "-ec", f"{make}; git clone -q --bare seed o/r.git"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True)

    def backend(seen):
        path, _, query = seen.path.partition("?")
        request = {"REQUEST_METHOD": seen.method, "PATH_INFO": path, "QUERY_STRING": query}
        request |= {
            "CONTENT_TYPE": seen.headers.get("content-type", ""),
            "GIT_HTTP_EXPORT_ALL": "1",
        }
        reply = subprocess.check_output(["git", "http-backend"], input=seen.body, env=env | request)
        head, _, body = reply.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), body

    with Origin(tmp_path / "origin", ["git.example.com", "github.com"], handler=backend) as origin:
        yield origin


def network(*rules):
    return {"network": {"rules": list(rules), "private": ["127.0.0.0/8"]}}


def test_a_refused_clone_names_the_missing_rule(user, forge):
    user.env |= forge.env
    clone = ("git", "clone", "-q", forge.url("/o/r.git"))
    policy = user.write_policy(network(f"GET,HEAD {forge.url('/o/r')} -> allow"))
    done = user.run(*clone, policy=policy)
    assert done.returncode != 0
    assert f"to allow: GET git.example.com:{forge.port}/o/r.git/info/refs" in done.stderr
    suggested = user.host(SANDBOX_GATEWAY, "policy", "suggest", user.log, "--policy", policy)
    assert user.run(*clone, policy=suggested.stdout).returncode == 0


def test_the_read_only_example_fetches_and_cannot_push(user, forge):
    user.env |= forge.env
    example = (CHECKOUT / "config/examples/git-read-only.yaml").read_text()
    example = example.replace("git.example.com", f"git.example.com:{forge.port}")
    example = example.replace("network:\n", "network:\n  private: [127.0.0.0/8]\n")
    assert user.run("git", "clone", "-q", forge.url("/o/r.git"), policy=example).returncode == 0
    push = ("git", "-C", "r", "push", "-q", "origin", "HEAD:refs/heads/new")
    assert user.run(*push, policy=example).returncode != 0
    assert not any("receive-pack" in seen.path for seen in forge.seen)
    assert user.run(*push, policy=network(f"ANY {forge.url('/')} -> allow")).returncode == 0


def test_the_github_preset_pushes_to_agent_branches_with_a_token_it_never_sees(user, forge):
    made = user.host(SANDBOX_GATEWAY, "init", "--repo", "o/r", "-o", "-").stdout
    # The test's own server, on its own port, stands for the forge.
    policy = made.replace("github.com/", f"github.com:{forge.port}/")
    policy = policy.replace("network:\n", "network:\n  private: [127.0.0.0/8]\n")
    script = f"""git clone -q {forge.url("/o/r.git", "github.com")} && cd r && env &&
        git -c user.name=t -c user.email=t@example.invalid commit -q --allow-empty -m y &&
        git push -q origin HEAD:refs/heads/agent/x && ! git push -q origin main"""
    done = user.sh(script, policy=policy, env=forge.env | {"GH_TOKEN": "real-token"})
    assert done.returncode == 0, done.stderr
    assert "real-token" not in done.stdout
    basic = "Basic " + base64.b64encode(b"x-access-token:real-token").decode()
    assert {seen.headers["authorization"] for seen in forge.seen} == {basic}
    (push,) = (seen for seen in forge.seen if seen.path.endswith("/git-receive-pack"))
    assert b"refs/heads/agent/x" in push.body


@pytest.mark.parametrize(("order", "statuses"), [(1, ["403", "200"]), (-1, ["200", "200"])])
def test_explain_agrees_with_live_requests_in_either_order(user, tmp_path, order, statuses):
    with Origin(tmp_path) as origin:
        rules = [f"GET {origin.url('/org/x')} -> deny", f"GET {origin.url('/org/*')} -> allow"]
        policy = user.write_policy(network(*rules[::order]))
        urls = [origin.url("/org/x"), origin.url("/org/y")]
        curl = ["curl", "-s", "-w", "%{http_code} ", *["-o", "/dev/null"] * 2, *urls]
        assert user.run(*curl, policy=policy, env=origin.env).stdout.split() == statuses
    for url, status in zip(urls, statuses, strict=True):
        explained = user.host(SANDBOX_GATEWAY, "policy", "explain", policy, "GET", url)
        assert explained.returncode == {"200": 0, "403": 1}[status]
    warned = "can never match" in user.host(SANDBOX_GATEWAY, "policy", "check", policy).stderr
    assert warned == (order == -1)


def test_the_warning_about_a_single_file_is_true_and_so_is_its_fix(user):
    (user.work / "conf").mkdir()
    (user.work / "conf/a.json").write_text("{}")
    save = "echo 1 > conf/a.tmp && mv conf/a.tmp conf/a.json"
    policy = user.write_policy({"filesystem": {"read": ["/usr", "."], "write": ["conf/a.json"]}})
    assert "single file" in user.host(SANDBOX_GATEWAY, "policy", "check", policy).stderr
    done = user.sh(f"{save} || (cd ~ && mkdir conf && {save} && echo at home)", policy=policy)
    assert done.stdout == "at home\n"
