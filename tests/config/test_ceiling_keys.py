"""What becomes of each key of a policy under a ceiling."""

import pytest

from sandbox_policy import policy_from_dict, sealed
from sandbox_policy.ceiling_keys import BOUNDS, Beyond, Ceiling, under

EMPTY = {"filesystem": {}, "network": {}, "process": {}, "inference": {}}
TOKEN = {"env": "TOKEN", "for": "a.test/"}
BACKEND = {"api": "openai", "models": ["m"]}
IMAGE = {"filesystem": {"image": "docker://r.test/team/a:1"}}


def policy(parts):
    return policy_from_dict(EMPTY | parts, workdir="/project")


def ceiling(parts, images=("docker://r.test/team/*",), homes=("agent*",)):
    return Ceiling("c.yaml", policy(parts), images, homes)


def network(**keys):
    return {"network": keys}


def process(**keys):
    return {"process": keys}


def backend(**keys):
    return {"inference": {"backends": [BACKEND | keys]}}


def test_a_new_key_cannot_be_added_without_a_bound():
    def fields(kind, prefix=""):
        for name, annotation in kind.__annotations__.items():
            nested = hasattr(annotation, "_fields")
            yield from fields(annotation, f"{prefix}{name}.") if nested else [prefix + name]

    no_rights = {"workdir", "digest", "source", "bases", "ceilings"}
    assert set(fields(sealed.Policy)) == {*BOUNDS, *no_rights}
    # Each of these is bounded as a part of its record, here or by the gateway.
    assert sealed.Mount._fields == ("source", "at", "write")
    assert sealed.KeySource._fields == ("env", "file", "command", "ttl", "cloud")
    assert sealed.Credential._fields == ("env", "key", "scopes", "header", "user", "pass_own")
    assert sealed.Leaks._fields == ("find", "action", "canaries")
    assert sealed.Backend._fields[6:] == ("key", "models", "allow", "routes", "headers")
    options = ("tools", "refs", "graphql", "lasts", "send", "marks", "ask_after", "age", "lock")
    assert sealed.Rule._fields[8:] == (*options, "args", "listed")


@pytest.mark.parametrize(
    ("key", "wanted", "above"),
    [
        ("filesystem.devices", {"filesystem": {"devices": ["/dev/kvm"]}}, {}),
        (
            "filesystem.devices",
            {"filesystem": {"devices": ["/dev/n*"]}},
            {"filesystem": {"devices": ["/dev/nvidia*"]}},
        ),
        ("network.proxy", network(proxy="/run/g.sock"), {}),
        ("network.tunnels", network(tunnels=["db.test:22"]), network(tunnels=["db.test:5432"])),
        ("network.publish", network(publish=[3000]), network(publish=["0:3000"])),
        ("network.publish", network(publish=["8080:3000"]), network(publish=[3000])),
        ("network.credentials", network(credentials=[TOKEN]), {}),
        *(
            ("network.credentials", network(credentials=[TOKEN | it]), network(credentials=[TOKEN]))
            for it in (
                {"key": {"env": "OTHER"}},
                {"key": {"file": "/home/me/.ssh/id"}},
                {"key": {"command": "touch /tmp/x"}},
                {"key": {"env": "TOKEN", "cloud": "google"}},
                {"header": "x-echo"},
                {"user": "me"},
                {"pass-own": True},
            )
        ),
        ("inference.backends", backend(), {}),
        ("inference.backends", backend(url="https://other.test/v1"), backend()),
        ("inference.backends", backend(key={"command": "a b"}), backend(key={"command": "a"})),
        ("inference.backends", backend(key={"env": "K"}), backend()),
        ("process.daemons", process(daemons={"allow": ["tmux"]}), {}),
        ("process.daemons", process(daemons="allow"), process(daemons={"allow": ["tmux"]})),
        ("process.debug", process(debug=True), {}),
        ("process.clipboard", process(clipboard=True), {}),
        ("process.user", IMAGE | process(user="root"), {}),
        ("process.env", process(env=["AWS_KEY"]), process(env=["TERM"])),
        ("process.env", process(env=["CI=0"]), process(env=["CI=1"])),
        ("process.env", process(env=["CI"]), process(env=["CI=1"])),
        ("process.syscalls.allow", process(syscalls={"allow": ["mbind"]}), {}),
        ("process.limits.disk", process(limits={"disk": "1GiB"}), {}),
    ],
)
def test_a_right_stops_the_run_unless_the_ceiling_has_it_too(key, wanted, above):
    with pytest.raises(Beyond) as refused:
        under(policy(wanted), ceiling(above))
    assert (refused.value.key, refused.value.ceiling) == (key, "c.yaml")
    held = under(policy(wanted), ceiling(wanted))
    files = held.filesystem._replace(absent=())  # It has the ceiling's key file.
    assert sealed.seal(held._replace(ceilings=(), filesystem=files)) == policy(wanted)


@pytest.mark.parametrize(
    ("key", "fits", "beyond"),
    [
        ("image", "docker://r.test/team/a:1", "docker://r.test/other/a:1"),
        ("image", "docker://r.test/team/b/a", "docker://r.test/team/../other"),
        ("home", "agent-2", "other"),
    ],
)
def test_images_and_homes_are_listed_with_stars(key, fits, beyond):
    assert under(policy({"filesystem": {key: fits}}), ceiling({})).ceilings
    with pytest.raises(Beyond):
        under(policy({"filesystem": {key: beyond}}), ceiling({}))


def test_the_ceilings_restrictions_are_added():
    own = {
        "filesystem": {"absent": ["a"]},
        "network": {"leaks": {"find": ["patterns"], "action": "log"}},
        "process": {"limits": {"memory": "8GiB", "pids": 50, "disk": "9GiB"}, "env": ["A=1"]},
        "on-violation": {"network": "quarantine", "process": "rebuild"},
    }
    above = {
        "runtime": "gvisor",
        "require": ["log"],
        "filesystem": {"absent": ["b"], "mounts": [{"from": "x", "at": "c"}]},
        "network": {
            "leaks": {"find": ["hidden"]},
            "credentials": [TOKEN | {"key": {"file": "d"}}],
            "proxy": "/run/g.sock",
        },
        "process": {
            "limits": {"memory": "1GiB", "cpu": 2, "disk": "2GiB"},
            "syscalls": {"deny": ["mkdir"]},
            "env": ["B=2"],
        },
        "on-violation": {"filesystem": "rebuild", "process": "rebuild"},
    }
    held = under(policy(own), ceiling(above))
    limits = held.process.limits
    assert (held.runtime, held.require, held.network.proxy) == ("gvisor", ("log",), "/run/g.sock")
    assert held.filesystem.absent == tuple(f"/project/{name}" for name in "abcd")
    assert held.network.leaks == sealed.Leaks(("hidden", "patterns"), "deny")
    assert (limits.memory >> 30, limits.pids, limits.cpu, limits.disk >> 30) == (1, 50, 2, 2)
    assert limits.scratch < limits.memory and "cpu" in limits.written
    assert (held.process.deny_syscalls, held.process.values) == (
        ("mkdir",),
        (("A", "1"), ("B", "2")),
    )
    assert held.on_violation == ("quarantine", "quarantine", "rebuild", "log")
    assert sealed.from_json(sealed.to_json(held)) == held
    assert under(held, ceiling(above)) == held


def test_a_canary_tests_guesses_at_no_variable_that_the_ceiling_keeps_back():
    wanted = network(leaks={"canaries": [{"env": "DB_PASSWORD"}]})
    for above in (wanted, process(env=["DB_PASSWORD"])):
        assert under(policy(wanted), ceiling(above)).network.leaks.canaries
    for above in ({}, network(leaks={"find": ["hidden"]})):
        with pytest.raises(Beyond) as refused:
            under(policy(wanted), ceiling(above))
        assert "DB_PASSWORD" in refused.value.what and refused.value.key == "network.leaks"
