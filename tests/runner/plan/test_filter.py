"""The allowlist's rules, read as plain values."""

import os
import socket
import termios

import pytest

from sandbox_policy.sealed import Process
from sandbox_runner.plan.filter import Rule, allows_arguments, asks_for_setgid, rules


def calls(**fields):
    return {rule.call for rule in rules(Process(**fields))}


def test_a_policy_adds_and_removes_only_what_it_names():
    assert Rule("allow", "read") in rules(Process())
    assert calls(allow_syscalls=("kcmp",)) - calls() == {"kcmp"}
    assert calls() - calls(deny_syscalls=("socket", "mkdirat")) == {"socket", "mkdirat"}
    assert not calls() & {"ptrace", "mount"}


def test_clone3_is_absent_because_its_flags_cannot_be_read():
    assert [rule.action for rule in rules(Process()) if rule.call == "clone3"] == ["absent"]


@pytest.mark.parametrize(
    ("call", "allowed", "refused"),
    [
        ("unshare", [0x400], [0x10000400]),
        ("fchmod", [3, 0o755], [3, 0o4755]),
        ("openat", [3, 0, os.O_RDONLY, 0o4755], [3, 0, os.O_CREAT, 0o4755]),
        ("ioctl", [0, termios.TIOCGWINSZ], [0, 1 << 32 | termios.TIOCSTI]),
        ("socket", [socket.AF_INET, socket.SOCK_STREAM, 0], [socket.AF_INET, socket.SOCK_RAW, 0]),
        ("seccomp", [1, 0], [1, 8]),
    ],
)
def test_a_checked_call_depends_on_its_arguments(call, allowed, refused):
    assert allows_arguments(call, allowed)
    assert not allows_arguments(call, refused)


def test_only_a_plain_setgid_chmod_is_made_for_the_caller():
    assert asks_for_setgid("fchmod", [3, 0o2755])
    assert not asks_for_setgid("fchmod", [3, 0o6755])
    assert not asks_for_setgid("mkdirat", [3, 0, 0o2755])
