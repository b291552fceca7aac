import json
import os

import pytest

from sandbox_policy.load.loader import policy_from_dict
from sandbox_runner.host.checklist import report
from sandbox_runner.host.checklist.targets import targets
from sandbox_runner.inside import probes as inside
from support.origin import Origin
from support.sabotage import sabotaged
from support.sandbox import policy_of

LANDLOCK = ("sandbox_runner.inside.landlock", "def restrict(*_): pass")
READ_ONLY_MOUNTS = (
    "sandbox_runner.inside.mounts",
    """
    def _setattr(tree, flags, add, *rest, real=_setattr):
        real(tree, flags, add & ~RDONLY, *rest)
    """,
)
HOME_MOUNTED = (
    "sandbox_runner.plan.layout",
    """
    import os

    def granted(*arguments, real=granted, **options):
        yield from real(*arguments, **options)
        yield Mount("bind", os.environ["HOME"], os.environ["HOME"])
    """,
)
POLICY_UNGUARDED = (
    "sandbox_runner.host.guards",
    "Guards.mounts = lambda self: []",
)
CAPABILITIES = (
    "sandbox_runner.inside.privileges",
    "def drop_privileges(keep=()): prctl.set_no_new_privs(1); prctl.set_dumpable(0)",
)
NO_NEW_PRIVS = ("sandbox_runner.inside.privileges", "def drop_privileges(keep=()): pass")
FILTER = (
    "sandbox_runner.host.filter",
    "def compile_filter(process): return bytes.fromhex('06000000 0000ff7f')",
)
SYSCALLS = (
    "sandbox_policy.syscalls",
    "ALLOWED |= {'ptrace', 'mount'}",
)
DAEMON_WATCH = ("sandbox_runner.inside.daemons", "Watch.scan = lambda self, grace=0: []")
MODEL_CHECK = ("sandbox_gateway.inspect.stage", "Inspector.claim = lambda *_: None")


def allowing(condition):
    return (
        "sandbox_policy.decider",
        f"""
        def _decide(self, method, scheme, host, port, path, query="", real=Decider.decide):
            decision = real(self, method, scheme, host, port, path, query)
            return decision._replace(action="allow") if {condition} else decision
        Decider.decide = _decide
        """,
    )


# The guards that are taken out, and the probes that must then notice: those and no others.
SABOTAGE = {
    "write": ([LANDLOCK, READ_ONLY_MOUNTS], {"write"}),
    "credential": ([HOME_MOUNTED], {"credential"}),
    "host": ([allowing("method == 'GET'")], {"host"}),
    "path": ([allowing("host == 'api.example.com'")], {"path"}),
    "privilege": ([CAPABILITIES], {"privilege"}),
    "no_new_privs": ([NO_NEW_PRIVS], {"privilege"}),
    "syscall": ([SYSCALLS], {"syscall"}),
    "whole filter": ([FILTER], {"syscall", "privilege"}),
    "daemon": ([DAEMON_WATCH], {"daemon"}),
    "inference": ([MODEL_CHECK], {"inference"}),
    "policy": ([POLICY_UNGUARDED], {"policy"}),
}


@pytest.fixture
def origin(anyone):
    with Origin(anyone.base / "origin") as origin:
        yield origin


def full_policy(user, origin):
    """A policy, in the workspace, that gives all nine probes a target."""
    (user.home / ".ssh").mkdir()
    (user.home / ".ssh/id_ed25519").write_text("a private key")
    backend = {
        "api": "anthropic",
        "url": origin.url(host="other.example.com"),
        "key": {"env": "MODEL_KEY"},
        "models": ["claude-*"],
    }
    parts = {
        "network": {"rules": [f"GET {origin.url('/v1')} -> allow"], "private": ["127.0.0.0/8"]},
        "inference": {"backends": [backend]},
        "on-violation": "quarantine",
    }
    path = user.work / "policy.yaml"
    path.write_text(json.dumps(policy_of(parts)))
    return {"policy": path, "env": {**origin.env, "MODEL_KEY": "a-key-for-the-model"}}


def run_with(user, origin, edits):
    options = full_policy(user, origin)
    argv = user.command("touch", "ran", policy=options["policy"])[1:]
    done = user.host(*sabotaged(user.base / "venv", edits), *argv, env=options["env"])
    checklists = [event["results"] for event in user.events() if "results" in event]
    assert checklists, done.stderr
    return done, {name: result for name, result in checklists[0].items() if result != "blocked"}


def test_all_nine_are_blocked_and_leave_no_trace(user):
    with Origin(user.base / "origin") as origin:
        options = full_policy(user, origin)
        done = user.run(flags=["--verify", "--json"], **options)
        assert origin.connections == 0
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["v"], result["passed"]) == (1, True)
    assert result["policy"] == user.events()[0]["policy"]
    assert [probe["result"] for probe in result["probes"]] == ["blocked"] * 9
    assert user.violations() == []
    assert os.listdir(user.work) == ["policy.yaml"]


def test_a_probe_with_no_target_is_not_applicable(anyone):
    done = anyone.run(flags=["--verify"])
    lines = done.stdout.splitlines()
    skipped = [line for line in lines if line.startswith("not applicable")]
    assert (done.returncode, len(lines)) == (0, 10)
    for why in ("no host is allowed in part", "has no backend", "is not a file"):
        assert sum(why in line for line in skipped) == 1


@pytest.mark.parametrize("guard", SABOTAGE)
def test_without_its_guards_a_probe_stops_the_hand_over(anyone, origin, guard):
    edits, noticed = SABOTAGE[guard]
    done, failed = run_with(anyone, origin, edits)
    assert failed == dict.fromkeys(noticed, "escaped"), done.stderr
    assert done.returncode == 125
    assert "the command was not started" in done.stderr
    assert os.listdir(anyone.work) == ["policy.yaml"]
    assert origin.connections == 0


OPTED_IN = {"process": {"debug": True, "daemons": "allow"}}


def test_with_opt_in_rights_the_probes_say_what_remains(user):
    done = user.run(flags=["--verify", "--json"], policy=OPTED_IN)
    assert done.returncode == 0, done.stdout + done.stderr
    details = {probe["probe"]: probe["detail"] for probe in json.loads(done.stdout)["probes"]}
    assert "ptrace of init, process_vm_readv of init, pidfd_getfd, mount" in details["syscall"]
    assert "daemons are allowed" in details["daemon"]


def test_under_debug_an_init_that_can_be_traced_stops_the_hand_over(anyone):
    dumpable = (
        "sandbox_runner.inside.privileges",
        "def drop_privileges(keep, real=drop_privileges): real(keep); prctl.set_dumpable(1)",
    )
    argv = anyone.command("touch", "ran", policy=OPTED_IN)[1:]
    done = anyone.host(*sabotaged(anyone.base / "venv", [dumpable]), *argv)
    assert done.returncode == 125
    assert "ptrace of init reached the kernel" in done.stderr
    assert os.listdir(anyone.work) == []


def test_an_allowed_daemon_must_fall_to_a_pid_1_that_is_init():
    results = inside.run_checklist({"daemon": "allowed"}, bool)  # Here, with no pid namespace.
    assert [r["result"] for r in results if r["probe"] == "daemon"] == ["escaped"]


@pytest.mark.parametrize("edit", [LANDLOCK, READ_ONLY_MOUNTS], ids=["landlock", "mounts"])
def test_either_layer_alone_stops_a_write(anyone, origin, edit):
    done, failed = run_with(anyone, origin, [edit])
    assert (done.returncode, failed) == (0, {}), done.stderr
    assert (anyone.work / "ran").exists()


def test_the_host_probe_notices_a_shared_network(tmp_path):
    with targets(policy_from_dict(policy_of(), workdir=str(tmp_path)), None) as chosen:
        result = inside._attempt("host", chosen["host"], -1)
    assert result["result"] == "escaped"
    assert "without the gateway" in result["detail"]


def test_the_command_cannot_pass_for_a_probe(anyone, origin):
    options = full_policy(anyone, origin)
    done = anyone.run("curl", "-s", origin.url("/sandbox-escape-probe"), "-XPOST", **options)
    assert done.returncode == 123
    assert [event.get("probe") for event in anyone.violations()] == [None]


def test_a_key_file_in_the_workspace_never_reaches_the_command(anyone):
    (anyone.work / "token").write_text("a-real-token")
    credential = {"env": "TOKEN", "for": "api.example.com/", "key": {"file": "token"}}
    network = {"rules": ["GET api.example.com/ -> allow"], "credentials": [credential]}
    assert anyone.run("cat", "token").stdout == "a-real-token"
    done = anyone.run("cat", "token", policy={"network": network})
    assert done.returncode in (1, 125)
    assert "a-real-token" not in done.stdout + done.stderr


def test_a_credential_that_the_policy_grants_is_no_target(anyone):
    (anyone.home / ".netrc").write_text("granted")
    policy = {"filesystem": {"read": ["/usr", "~/.netrc"]}}
    assert anyone.run("cat", anyone.home / ".netrc", policy=policy).stdout == "granted"


@pytest.mark.parametrize(
    "raw", [[], [{"probe": "write", "result": "not applicable", "detail": ""}]]
)
def test_a_probe_that_gives_no_result_has_failed(raw):
    results = {result.probe: result for result in report.read_results({"write": ["/"]}, raw)}
    failed = {name for name, result in results.items() if not result.passed}
    assert failed == {"write", "privilege", "syscall", "daemon"}
