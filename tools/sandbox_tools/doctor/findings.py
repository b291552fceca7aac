"""Each control that a sandbox relies on, as this host provides it to this user."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from sandbox_policy.errors import printable
from sandbox_policy.sealed import Limits
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import limits, ranges, rundir, syscall_names
from sandbox_runner.inside import landlock
from sandbox_runner.run.diagnosis import advice

VERSION = 1

_STEPS = {
    "user namespace": "a sandbox needs no root",
    "namespaces": "mount, pid, network, ipc and uts",
    "veth": "the link to the gateway",
    "seccomp": "the allowlist, with an event for each refusal",
    "mounts": "a root of the policy's paths alone",
    "proc": "a /proc of the sandbox's own",
    "overlay": "--review, rebuild and images",
    "pivot_root": "the host's root is out of reach",
}


class Finding(NamedTuple):
    control: str
    status: Literal["ok", "weaker", "missing", "unset"]  # The last is needed by few policies.
    detail: str
    fix: str = ""


def examine() -> list[Finding]:
    found = [_kernel(), _libseccomp(), *_steps(), _landlock(), _caps()]
    if usable(found):
        found += [_root(), _checklist()]
    return found


def usable(found: Sequence[Finding]) -> bool:
    return all(finding.status != "missing" for finding in found)


def as_text(found: Sequence[Finding]) -> str:
    lines = []
    for control, status, detail, fix in found:
        mark = status if status == "ok" else status.upper()
        lines += f"{mark:<8} {control:<17} {detail}".split("\n")
        # The later lines of a fix are for pasting, so they keep their margin.
        lines += f"{'':<9}fix: {fix}".split("\n") if fix else []
    verdict = "A sandbox can start here." if usable(found) else "No sandbox can start here."
    return "\n".join(map(printable, (*lines, "", verdict)))


def as_json(found: Sequence[Finding]) -> str:
    findings = [finding._asdict() for finding in found]
    return json.dumps({"v": VERSION, "usable": usable(found), "findings": findings}, indent=2)


def _kernel() -> Finding:
    detail = f"Linux {os.uname().release}, {os.uname().machine}"
    if advice.kernel() < advice.MINIMUM_KERNEL:
        return Finding("kernel", "missing", detail, "use Linux 5.15 or later")
    return Finding("kernel", "ok", detail)


def _libseccomp() -> Finding:
    try:
        syscall_names.libseccomp()
    except SandboxError as error:
        return Finding("libseccomp", "missing", error.cause, error.fix)
    return Finding("libseccomp", "ok", "compiles the filter")


def _steps() -> Iterator[Finding]:
    tried = advice.try_host()
    if not tried:
        yield Finding("namespaces", "missing", "the trial did not run", "reinstall sandbox-gateway")
    for step, code in tried.items():
        if not code:
            yield Finding(step, "ok", _STEPS[step])
        elif step in advice.OPTIONAL_STEPS:
            detail = f"{os.strerror(code)}, so {_STEPS[step]} will refuse to start"
            yield Finding(step, "weaker", detail, "run `sudo modprobe overlay`")
        else:
            yield Finding(step, "missing", *advice.explain(step, code))


def _landlock() -> Finding:
    if (version := landlock.abi()) >= landlock.OLDEST:
        return Finding("landlock", "ok", f"ABI {version}, a second layer under the mounts")
    return Finding(
        "landlock",
        "weaker",
        f"{f'ABI {version} is too old' if version else 'not enabled'}: only mounts guard files",
        "use Linux 5.19 or later, with landlock in the lsm= list of its command line",
    )


def _caps() -> Finding:
    """Cap a real process, since a cgroup that looks writable may still refuse one."""
    try:
        rundir.sweep(limits.release)
        run = rundir.RunDir()
    except SandboxError as error:
        return Finding("limits", "missing", error.cause, error.fix)
    caps = limits.Caps(Limits(cpu=0.5), run.id, run.path)
    with subprocess.Popen(
        [sys.executable, "-ISc", "open(0).read()"], stdin=subprocess.PIPE
    ) as idle:
        try:
            caps.add(idle.pid)
        except SandboxError as error:
            return Finding("limits", "missing", error.cause, error.fix)
        finally:
            idle.kill()
            caps.remove()
            run.remove()
    if not caps.weaker:
        return Finding("limits", "ok", f"cpu, memory and pids, by {caps.kind}")
    detail = f"{'; '.join(caps.weaker)}. A policy that sets a cpu limit will refuse to start"
    return Finding("limits", "weaker", detail, limits.CGROUP_FIX)


def _root() -> Finding:
    try:
        ranges.run(["true"], "use a range of ids")
    except SandboxError as error:
        return Finding("root in an image", "unset", error.cause, error.fix)
    return Finding("root in an image", "ok", f"its users are {ranges.find().first_uid} and up here")


def _checklist() -> Finding:
    """The proof: a whole sandbox, on the built-in policy and an empty workspace."""
    launch = "import sys; from sandbox_runner.cli import main; sys.exit(main())"
    with tempfile.TemporaryDirectory() as workspace:
        done = subprocess.run(
            [sys.executable, "-I", "-c", launch, "--verify"],
            cwd=workspace,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        return Finding("escape checklist", "missing", (done.stderr + done.stdout).strip())
    return Finding("escape checklist", "ok", done.stdout.splitlines()[-1])


def report(*, for_programs: bool) -> int:
    """Exit 0 if a sandbox can start here, and 125 if none can."""
    found = examine()
    print(as_json(found) if for_programs else as_text(found))
    return 0 if usable(found) else 125
