"""`process.debug`: debuggers work on the command's processes, and on nothing else."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from sandbox_runner.host.syscall_names import number

DEBUG = {"process": {"debug": True}}
LEAKY = """
#include <stdlib.h>
void leak(void) { for (int n = 0; n < 10; n++) { char *volatile lost = malloc(77); lost = 0; } }
int main(void) { leak(); return 0; }
"""
GDB = "gdb -q -batch -ex 'break main' -ex run ./plain"


@pytest.mark.parametrize(
    ("script", "works"),
    [
        ("strace -f -e trace=openat sh -c 'cat leaky.c; true'", 'openat(AT_FDCWD, "leaky.c"'),
        (GDB, "Breakpoint 1, main ("),
        ("./sanitized", "detected memory leaks"),
    ],
    ids=["strace", "gdb", "LeakSanitizer"],
)
def test_a_tool_works_with_the_key_and_is_refused_without(anyone, script, works):
    (anyone.work / "leaky.c").write_text(LEAKY)
    for name, flags in (("plain", []), ("sanitized", ["-fsanitize=leak"])):
        if name in script:
            subprocess.run(
                ["gcc", "-g", *flags, "-o", name, "leaky.c"], cwd=anyone.work, check=True
            )
    script = f"exec 2>&1; {script}"
    assert works in anyone.sh(script, policy=DEBUG).stdout
    assert anyone.violations() == []
    assert works not in anyone.sh(script).stdout
    assert {event["hint"] for event in anyone.violations()} == {"process.debug: true"}


def test_a_tracer_reaches_its_child_and_neither_init_nor_the_host(user):
    program = Path(__file__).with_name("tracer.py").read_text()
    outsider = user.popen(["sleep", "60"])

    def attempts(**options):
        return json.loads(user.run("python3", "-c", program, outsider.pid, **options).stdout)

    found = attempts(policy=DEBUG)
    assert found["child"] == {"read": "ok", "write": "ok", "mem": "ok", "seize": "ok"}
    assert found["init"] == {"read": "EPERM", "write": "EPERM", "mem": "EACCES", "seize": "EPERM"}
    assert found["host"] == {"read": "ESRCH", "write": "ESRCH", "mem": "ENOENT", "seize": "ESRCH"}
    assert (found["pidfd_getfd"], found["suspend the filter"]) == ("EPERM", "EPERM")
    assert [event["syscall"] for event in user.violations()] == ["pidfd_getfd"]
    assert attempts()["child"].items() >= dict.fromkeys(("read", "write", "seize"), "EPERM").items()


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names registers of x86-64")
def test_a_call_that_a_tracer_swaps_in_still_meets_the_filter(anyone):
    """At the entry of `sync`, which is allowed, gdb changes the call's number."""

    def swapped_for(name):
        steps = ["catch syscall sync", "run", f"set $orig_rax = {number(name)}", "catch syscall"]
        words = [word for step in (*steps, "continue", "print $rax") for word in ("-ex", step)]
        return anyone.run("gdb", "-q", "-batch", *words, "sync", policy=DEBUG).stdout

    assert re.search(r"\$1 = [1-9]", swapped_for("getpid"))
    assert anyone.violations() == []
    assert "$1 = -1" in swapped_for("setns")
    assert [event["syscall"] for event in anyone.violations()] == ["setns"]


def test_the_policys_own_denial_outranks_the_key(anyone):
    policy = {"process": {"debug": True, "syscalls": {"deny": ["ptrace"]}}}
    assert anyone.run("strace", "true", policy=policy).returncode == 1
    assert "process.syscalls.deny" in anyone.violations()[0]["reason"]


@pytest.mark.parametrize("runtime", ["gvisor", "microvm"])
def test_a_guest_refuses_the_key_by_name(anyone, runtime):
    done = anyone.run("true", policy={**DEBUG, "runtime": runtime})
    assert done.returncode == 125
    assert "process.debug" in done.stderr
