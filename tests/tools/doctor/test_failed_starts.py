"""A host that cannot hold a sandbox is told what to change. bubblewrap plays those hosts."""

import errno
import json
import os
import subprocess
import sys

import pyseccomp
import pytest

from sandbox_runner.run.diagnosis import advice, apparmor
from sandbox_runner.runtimes.namespaces import program
from support.sandbox import CHECKOUT, account

NAMESPACE_FLAGS = (0x10000000, 0x40000000, 0x20000)


@pytest.fixture
def guest():
    with account("unprivileged") as user:
        yield user


def on_host(user, options, *, filtered=False, flags=()):
    """Run `sandbox-run` on a root of its own, as bubblewrap's `options` shape it."""
    shown = ("/usr", "/etc", "/bin", "/lib", "/lib64", CHECKOUT, sys.prefix, sys.base_prefix)
    argv = ["bwrap", "--unshare-user", "--unshare-pid", "--proc", "/proc", "--dev", "/dev"]
    argv += [word for path in shown for word in ("--ro-bind-try", path, path)]
    argv += ["--tmpfs", "/run", "--bind", user.base, user.base, *options]
    program = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for flag in NAMESPACE_FLAGS:
        match = pyseccomp.Arg(0, pyseccomp.MASKED_EQ, flag, flag)
        program.add_rule(pyseccomp.ERRNO(errno.EPERM), "unshare", match)
    with open(os.memfd_create("filter"), "rb") as file:
        program.export_bpf(file)
        file.seek(0)
        argv += ["--seccomp", file.fileno()] if filtered else []
        command = user.command(*(() if flags else ("touch", "ran")), flags=flags, log=False)
        return user.host(*argv, *command, pass_fds=[file.fileno()])


DOCKER = ["--dir", "/.dockerenv"]
MASKED = ["--ro-bind", "/dev/null", "/proc/keys", "--ro-bind", "/proc/sys", "/proc/sys"]


def test_a_default_container_is_told_each_option_that_it_lacks(guest):
    default = on_host(guest, DOCKER + MASKED, filtered=True)
    assert default.returncode == 125
    assert "cannot create a user namespace" in default.stderr
    both = "--security-opt seccomp=unconfined --security-opt systempaths=unconfined"
    assert f"start the container with {both}\n" in default.stderr

    relaxed = on_host(guest, DOCKER + MASKED)
    assert relaxed.returncode == 125
    assert "/proc" in relaxed.stderr.splitlines()[0]
    assert "start the container with --security-opt systempaths=unconfined\n" in relaxed.stderr
    assert not (guest.work / "ran").exists()

    advised = on_host(guest, DOCKER)
    assert advised.returncode == 0, advised.stderr
    assert (guest.work / "ran").exists()


def test_a_host_with_no_user_namespaces_left_is_told_the_sysctl(guest):
    done = on_host(guest, ["--disable-userns"])
    assert (done.returncode, "user.max_user_namespaces" in done.stderr) == (125, True), done.stderr


def test_apparmor_is_named_and_the_profile_is_for_our_keeper_alone(guest):
    # The kernel's part is played by a filter that gives the same error. tests/kernel has AppArmor.
    (guest.base / "kernel").mkdir()
    (guest.base / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    for name in ("overflowuid", "overflowgid"):
        (guest.base / "kernel" / name).write_text("65534\n")
    ubuntu = ["--ro-bind", guest.base / "kernel", "/proc/sys/kernel"]
    run = on_host(guest, ubuntu, filtered=True)
    doctor = on_host(guest, ubuntu, filtered=True, flags=["--doctor"])
    assert (run.returncode, doctor.returncode) == (125, 125)
    for text in (run.stderr, doctor.stdout):
        assert "AppArmor" in text and "sysctl" not in text
        assert f"<<'EOF'\n{apparmor.profile(program.script_path())}EOF\n" in text
        assert f"{program.script_path()} <<'EOF'\n{program.script()}EOF\n" in text


def test_the_api_starts_through_the_installed_keeper(guest):
    script = guest.base / "libexec" / os.path.basename(program.script_path())
    script.parent.mkdir()
    code = f"""if True:
        from sandbox_runner import Sandbox
        from sandbox_runner.runtimes.namespaces import program
        program.INSTALLED = {str(script.parent)!r}
        with Sandbox() as sandbox:
            print(program.command()[0], sandbox.run(["true"]).returncode)
    """
    for text, used in ((program.script(), script), ("#!/bin/false\n", sys.executable)):
        script.write_text(text)
        script.chmod(0o755)
        done = guest.host(sys.executable, "-c", code)
        assert done.stdout == f"{used} 0\n", done.stderr


def test_no_argument_variable_or_folder_chooses_what_the_keeper_runs(guest):
    script = guest.base / "keeper"
    script.write_text(program.script())
    script.chmod(0o755)
    for name in ("own", "sitecustomize", "sandbox_runner"):
        (guest.work / f"{name}.py").write_text("print('own code')")
    env = {"PYTHONPATH": guest.work, "PYTHONHOME": guest.work}
    assert "user namespace\t0" in guest.host(script, "trial", env=env).stdout
    for arguments in (["own", "1"], ["-c", "print('own code')"], ["this"], ["own.py"]):
        done = guest.host(script, *arguments, env=env)
        assert (done.stdout, "KeyError" in done.stderr) == ("", True), done.stderr


@pytest.mark.long
def test_apparmors_parser_takes_the_profile():
    text = apparmor.profile(program.script_path())
    if not os.path.exists("/etc/apparmor.d/abi/4.0"):  # An older parser has no `userns` rule.
        text = text.replace("abi <abi/4.0>,", "").replace("userns,", "")
    parse = ["/sbin/apparmor_parser", "--skip-kernel-load", "--skip-cache", "--names"]
    names = subprocess.check_output(parse, input=text, text=True)
    assert names.split() == [os.path.basename(program.script_path())]


def test_a_launcher_s_path_is_no_pattern_in_the_profile():
    assert '"/no where/\\x2a\\x7ba,b\\x7d\\x22/run"' in apparmor.profile('/no where/*{a,b}"/run')


def test_an_old_kernel_is_named(monkeypatch):
    monkeypatch.setattr(advice, "kernel", lambda: (5, 4))
    assert advice.explain("mounts", errno.ENOSYS)[1] == "use Linux 5.15 or later"


def test_the_doctor_ends_by_building_a_sandbox(user):
    done = user.run(flags=["--doctor", "--json"], log=False)
    result = json.loads(done.stdout)
    assert (done.returncode, result["usable"]) == (0, True), done.stdout
    assert result["findings"][-1]["control"] == "escape checklist"
    assert all(finding["fix"] for finding in result["findings"] if finding["status"] != "ok")
    assert list(user.tmp.glob("*/*")) == []
