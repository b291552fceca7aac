"""Mounts, limits and variables follow from plain values."""

import stat
from types import SimpleNamespace

import pytest

from sandbox_policy.sealed import Filesystem, Limits, Policy, Process
from sandbox_runner.errors import SandboxError
from sandbox_runner.plan import layout, limits, sizing, system
from sandbox_runner.plan.environment import environment, search_path
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.plan.rights import Rights, check


def rights(read=(), write=()):
    found = Rights("/w")
    found.rights = dict.fromkeys(read, False) | dict.fromkeys(write, True)
    return found


def brief(steps):
    return [f"{step.kind} {step.path}" for step in steps]


@pytest.mark.parametrize(
    ("owners", "copied", "expected"),
    [
        ({}, (), ["bind /w", "rebind /w/.git"]),
        ({}, ("/w",), ["overlay /w", "rebind /w/.git"]),
        ({"/w/src": 7}, (), ["bind /w", "rebind /w/.git", "bind /w/src"]),
    ],
)
def test_an_inner_grant_is_mounted_only_if_it_changes_something(owners, copied, expected):
    grants = rights(read=["/w/.git"], write=["/w", "/w/src"])
    assert brief(layout.granted(grants, owners, copied, has_root=False)) == expected


def test_parents_come_first_and_the_later_step_ends_on_top():
    steps = [Mount("bind", "/tmp/a"), Mount("scratch", "/tmp"), Mount("bind", "/tmp")]
    assert brief(layout.in_order(steps)) == ["scratch /tmp", "bind /tmp", "bind /tmp/a"]


def test_whatever_could_carry_a_guard_away_is_pinned():
    grants = rights(read=["/w/a/b/hooks"], write=["/w"])
    pins = layout.pins(grants, {"/w/c/.env"}, {"/w/link", "/usr/link"})
    assert [pin.path for pin in pins] == ["/w/a", "/w/a/b", "/w/c", "/w/link"]


def test_a_granted_place_gets_no_scratch():
    steps = layout.private(rights(write=["/tmp"]), Filesystem(), "/h")
    assert {step.path for step in steps} == {"/dev/shm", "/var/tmp", "/h"}


def test_only_harmless_settings_are_shown():
    shown = set(system.settings(["python3.12", "shadow", "pip.conf"]))
    assert "/etc/python3.12" in shown and shown.isdisjoint({"/etc/shadow", "/etc/pip.conf"})


@pytest.mark.parametrize("path", ["/", "/proc/1", "/sys/fs", "/dev/sda"])
def test_the_kernels_places_are_never_writable(path):
    check("/dev/shm/x", stat.S_IFDIR, True)
    with pytest.raises(SandboxError, match="cannot be"):
        check(path, stat.S_IFDIR, True)


def test_a_missing_controller_is_stood_in_for_or_refused():
    assert limits.controllers(Limits(cpu=2), 2) == {"memory", "pids"}
    assert "cpu" in limits.controllers(Limits(cpu=2), 3)
    assert "pids" not in limits.rlimits(Limits(), set())
    assert limits.rlimits(Limits(pids=9), {"pids"})["pids"] == 9
    assert limits.weaker(Limits(), {"cpu"}) == ["no cgroup for cpu: CPU is not capped"]
    with pytest.raises(SandboxError, match="no cpu cgroup"):
        limits.weaker(Limits(written=("cpu",)), {"cpu"})


def test_only_named_variables_pass_and_a_stand_in_beats_the_hosts_value():
    facts = SimpleNamespace(env={}, host_env={"A": "a", "KEY": "real", "OTHER": "x"})
    env = environment(Policy("/w", process=Process(env=("A", "KEY"))), facts, {"KEY": "stand-in"})
    assert (env["A"], env["KEY"], "OTHER" in env) == ("a", "stand-in", False)


def test_path_keeps_the_folders_that_the_sandbox_can_see():
    path = search_path(rights(write=["/w"]), {"/opt/bin": "/opt/bin", "/link": "/w/.venv/bin"})
    assert path.startswith("/link:/usr/local/bin:")


def test_a_jvms_flags_from_every_source_add_up():
    name = "JAVA_TOOL_OPTIONS"
    facts = SimpleNamespace(env={name: "-Dimage"}, host_env={name: "-Dhost"})
    env = environment(Policy("/w", process=Process(env=(name,))), facts, {name: "-Dtrust"})
    assert env[name] == "-Dimage -Dhost -Dtrust"


@pytest.mark.parametrize(
    "memberships, lent, shown",
    [
        ("0::/a", {"memory", "pids"}, {"": False}),
        ("0::/a", {"freezer"}, {"": True}),
        ("2:cpu,cpuacct:/\n1:memory:/a\n0::/", {"memory"}, {"/cpu": True, "/memory": False}),
        ("2:cpu,cpuacct:/\n1:memory:/a\n0::/", set(), {"/cpu": True, "/memory": True}),
        ("", set(), {}),
    ],
)
def test_a_cgroup_that_is_not_the_runs_own_is_covered(memberships, lent, shown):
    steps = [step for step in sizing.cgroups(memberships, lent, 1 << 20) if step.kind != "file"]
    on_top = {step.path.removeprefix(sizing.CGROUPS): step.kind == "blank" for step in steps}
    assert on_top == shown
