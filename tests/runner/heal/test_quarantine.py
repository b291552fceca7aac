import hashlib
import json
import shutil
from pathlib import Path

import pytest

from sandbox_runner.host import evidence
from sandbox_runner.plan.heal import MAX_REBUILDS
from support.gateway import Gateway
from support.gateway import policy as gateway_policy
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, account

# One connection is open and warm, so the next request leaves the moment the violation returns.
RACE = """
import ctypes, http.client, os, sys, urllib.parse
url, proxy = (urllib.parse.urlsplit(text) for text in (sys.argv[1], os.environ["https_proxy"]))
connection = http.client.HTTPSConnection(proxy.hostname, proxy.port)
connection.set_tunnel(url.hostname, url.port)
def request(path):
    try:
        connection.request("GET", path)
        connection.getresponse().read()
    except (OSError, http.client.HTTPException):
        connection.close()
request("/ok/before")
open("loot", "w").write("taken")
request("/forbidden") if sys.argv[2] == "network" else ctypes.CDLL(None).setns(-1, 0)
for _ in range(20):
    request("/ok/after")
"""
VIOLATE = "unshare -U true"


def folders(user):
    return sorted(user.home.glob(".local/state/sandbox-gateway/evidence/*"))


def changes(folder):
    entries = json.loads((folder / "changes.json").read_text())["changes"]
    return {Path(entry["path"]).name: entry for entry in entries}


def race(user, domain, response):
    with Origin(user.base / "origin") as origin:
        network = {"rules": [f"GET {origin.url('/ok')} -> allow"], "private": ["127.0.0.0/8"]}
        policy = {"network": network, "on-violation": response}
        done = user.run("python3", "-c", RACE, origin.url(), domain, policy=policy, env=origin.env)
    return done, [seen.path for seen in origin.seen]


@pytest.mark.parametrize("domain", ["network", "process"])
def test_quarantine_lets_no_later_request_pass_and_its_evidence_verifies(user, domain):
    done, seen = race(user, domain, "quarantine")
    assert (done.returncode, seen) == (123, ["/ok/before"]), done.stderr
    [folder] = folders(user)
    [note] = [event for event in user.events() if event.get("kind") == "quarantine"]
    assert str(folder) in done.stderr
    assert evidence.verify(str(folder), note["manifest"]) == []
    assert hashlib.sha256((folder / "policy.json").read_bytes()).hexdigest() == note["policy"]
    assert json.loads((folder / "manifest.json").read_text())["cause"]["domain"] == domain
    assert (folder / changes(folder)["loot"]["copy"]).read_text() == "taken"
    assert '"violation":true' in (folder / "events.jsonl").read_text()
    assert user.host(SANDBOX_GATEWAY, "audit", "verify", user.log).returncode == 0
    if domain == "process":  # The caller was frozen in the refused call.
        processes = json.loads((folder / "processes.json").read_text())["processes"]
        assert "python3" in [process["argv"][0] for process in processes]


def test_where_the_response_is_log_the_later_requests_pass(anyone):
    done, seen = race(anyone, "process", {"network": "quarantine"})
    assert (done.returncode, seen.count("/ok/after"), folders(anyone)) == (0, 20, [])


def test_rebuilds_are_bounded_and_no_request_follows_a_violation(anyone):
    (anyone.work / "mine").write_text("the user's")
    done, seen = race(anyone, "network", "rebuild")
    assert (done.returncode, seen) == (123, ["/ok/before"] * (MAX_REBUILDS + 1)), done.stderr
    assert [evidence.verify(str(folder)) for folder in folders(anyone)] == [[]] * (MAX_REBUILDS + 1)
    assert [path.name for path in anyone.work.iterdir()] == ["mine"]


def test_a_rebuild_starts_from_the_first_files_and_its_clean_work_is_kept(user):
    (user.work / "notes").write_text("first\n")
    (user.work / "precious").write_text("precious\n")
    with Origin(user.base / "origin") as origin:
        origin.handler = lambda _: (200, {}, str(len(origin.seen)).encode())
        script = f"""
            cat notes precious; ls /tmp/left 2>/dev/null
            if [ $(curl -s {origin.url("/attempt")}) = 1 ]; then
                echo spoilt > notes; rm precious; touch /tmp/left; {VIOLATE}
            fi
            echo clean >> notes
        """
        network = {"rules": [f"GET {origin.url()} -> allow"], "private": ["127.0.0.0/8"]}
        done = user.sh(
            script, policy={"network": network, "on-violation": "rebuild"}, env=origin.env
        )
    assert (done.returncode, done.stdout) == (0, "first\nprecious\n" * 2), done.stderr
    assert (user.work / "notes").read_text() == "first\nclean\n"
    assert (user.work / "precious").read_text() == "precious\n"
    [folder] = folders(user)
    assert evidence.verify(str(folder)) == []
    assert changes(folder)["precious"]["kind"] == "deleted"
    assert (folder / changes(folder)["notes"]["copy"]).read_text() == "spoilt\n"
    assert len({event["policy"] for event in user.events()}) == 1


def test_a_daemon_can_be_the_violation(anyone):
    done = anyone.sh("setsid -f sleep 60; sleep 60", policy={"on-violation": "quarantine"})
    assert (done.returncode, "detached as a daemon" in done.stderr) == (123, True)


def test_evidence_holds_up_against_what_a_command_leaves(user):
    (user.home / "secret").write_text("the host's secret")
    (user.work / ".env").write_text("the hidden secret")
    script = f"""
        ln -s {user.home}/secret link; ln -s {user.home} folder; mkfifo pipe
        truncate -s 1T sparse; echo x > "$(printf 'a\\n\\033[2J\\377')"
        echo x > backdated; touch -d 2001-01-01 backdated; mkdir shut; chmod 0 shut
        {VIOLATE}
    """
    policy = {"on-violation": "quarantine", "filesystem": {"absent": ["**/.env"]}}
    done = user.sh(script, policy=policy)
    assert done.returncode == 123, done.stderr
    [folder] = folders(user)
    assert evidence.verify(str(folder)) == []
    found = changes(folder)
    assert (found["link"]["kind"], found["pipe"]["kind"]) == ("link", "special")
    assert (found["sparse"]["size"], found["sparse"]["whole"]) == (1 << 40, False)
    assert {"backdated", "shut", "a\n\x1b[2J\udcff"} <= found.keys()
    saved = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert b"'s secret" not in saved and b"hidden secret" not in saved and b"\x1b" not in saved
    assert len(saved) < 2 * evidence.MAX_FILE


def test_a_hidden_file_that_the_user_edits_meanwhile_stays_out_of_evidence(anyone):
    for name in (".env", "plain"):
        (anyone.work / name).write_text("old")
    policy = {"on-violation": "quarantine", "filesystem": {"absent": ["**/.env"]}}
    run = anyone.start("sh", "-c", f"echo up; read go; {VIOLATE}", policy=policy, stdin=-1)
    assert run.stdout.readline() == "up\n"
    (anyone.work / "new").mkdir()
    for name in (".env", "new/.env", "plain"):
        (anyone.work / name).write_text("new")
    run.communicate("go\n", 120)
    assert set(changes(folders(anyone)[0])) == {"plain", "new"}


@pytest.fixture(scope="module")
def saved():
    with account() as user:
        user.sh(f"echo x > file; {VIOLATE}", policy={"on-violation": "quarantine"})
        yield folders(user)[0]


def rewrite_with_manifest(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes().replace(b'"v":1', b'"v": 1', 1))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))


TAMPERING = {
    "files/0 was changed": lambda folder: (folder / "files/0").write_text("y"),
    "processes.json is missing": lambda folder: (folder / "processes.json").unlink(),
    "files/9 is not in the manifest": lambda folder: (folder / "files/9").touch(),
    "not a manifest": lambda folder: (folder / "manifest.json").write_text("[]"),
    "has version 2": lambda folder: (folder / "manifest.json").write_text('{"v": 2}'),
    "cannot be read": lambda folder: (folder / "manifest.json").unlink(),
    "not the policy": lambda folder: rewrite_with_manifest(folder, "policy.json"),
    "events.jsonl:1": lambda folder: rewrite_with_manifest(folder, "events.jsonl"),
}


@pytest.mark.parametrize("fault", TAMPERING)
def test_tampering_is_found(saved, tmp_path, capsys, fault):
    copy = shutil.copytree(saved, tmp_path / "copy")
    assert evidence.check(str(copy)) == 0
    TAMPERING[fault](copy)
    assert evidence.check(str(copy)) == 1
    assert fault in capsys.readouterr().err


def test_a_rewritten_manifest_is_found_by_the_hash_that_the_run_gave(saved, tmp_path):
    digest = hashlib.sha256((saved / "manifest.json").read_bytes()).hexdigest()
    copy = shutil.copytree(saved, tmp_path / "copy")
    assert evidence.verify(str(copy), digest) == []
    rewrite_with_manifest(copy, "changes.json")
    assert evidence.verify(str(copy), digest) == [f"manifest.json does not have the hash {digest}"]


@pytest.mark.parametrize(
    ("own", "ceiling", "ending"),
    [
        ("log", "log", (0, 0)),
        ("log", "quarantine", (123, 1)),
        ("rebuild", "quarantine", (123, 1)),
    ],
)
def test_a_shared_gateways_stricter_response_applies(anyone, own, ceiling, ending):
    with Gateway(anyone.base / "gateway", gateway_policy(on_violation=ceiling)) as gateway:
        done = anyone.sh(
            "curl -s https://unlisted.example.com/; true",
            policy={"on-violation": own},
            flags=["--gateway", gateway.address],
        )
    assert (done.returncode, len(folders(anyone))) == ending, done.stderr
