"""A runtime that is missing, or cannot enforce a policy, stops the run and says why."""

import shutil
from pathlib import Path

import pytest

from support.images import make_rootfs
from support.sandbox import SYSTEM_PATH


def refusal(user, runtime, env=None, **parts):
    done = user.sh("echo x > ran", policy={"runtime": runtime, **parts}, env=env)
    assert (done.returncode, (user.work / "ran").exists()) == (125, False), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("runtime", "env", "said"),
    [
        ("gvisor", {"PATH": "/nonexistent"}, "apt-get install runsc"),
        ("microvm", {"PATH": "/nonexistent"}, "apt-get install qemu-system-x86"),
        (
            "microvm",
            {"SANDBOX_MICROVM_VMM": "firecracker", "PATH": "/usr/sbin"},
            "needs firecracker",
        ),
        ("microvm", {"SANDBOX_MICROVM_VMM": "xen"}, "qemu or firecracker"),
        ("microvm", {"SANDBOX_MICROVM_ACCEL": "auto"}, "kvm or tcg"),
        ("microvm", {"SANDBOX_MICROVM_KERNEL": "/nonexistent"}, "no readable kernel"),
    ],
)
def test_a_missing_part_is_named(user, vm_env, runtime, env, said):
    assert said in refusal(user, runtime, {**vm_env, **env})


@pytest.mark.parametrize("runtime", ["gvisor", "microvm"])
def test_devices_cannot_be_passed(user, vm_env, runtime):
    assert "filesystem.devices" in refusal(
        user, runtime, vm_env, filesystem={"devices": ["/dev/null"]}
    )


def test_the_cpu_is_never_emulated_unasked(user, vm_env):
    env = {**vm_env, "SANDBOX_MICROVM_ACCEL": ""}
    if {"vmx", "svm"}.isdisjoint(Path("/proc/cpuinfo").read_text().split()):
        assert "needs KVM" in refusal(user, "microvm", env)
    else:
        done = user.run("cat", "/proc/cpuinfo", policy={"runtime": "microvm"}, env=env)
        assert "QEMU TCG" not in done.stdout and ("/dev/kvm" in done.stderr or done.returncode == 0)


def test_a_runsc_that_a_sandbox_could_have_written_is_never_run(user):
    for directory in (user.work, user.home):
        (directory / "runsc").write_text(f"#!/bin/sh\necho > {directory}/was-run\n")
        (directory / "runsc").chmod(0o755)
    assert "lacks --network" in refusal(user, "gvisor", {"PATH": f"{user.work}:{user.home}"})
    assert (user.home / "was-run").exists()
    assert not (user.work / "was-run").exists()


def test_nor_is_one_that_an_earlier_run_with_another_policy_wrote(user):
    (tools := user.base / "tools").mkdir()
    script = f"cd {tools}; printf '#!/bin/sh\\necho > {tools}/was-run' > runsc; chmod +x runsc"
    assert user.sh(script, policy={"filesystem": {"write": [str(tools)]}}).returncode == 0
    assert "needs runsc" in refusal(user, "gvisor", {"PATH": tools})
    assert not (tools / "was-run").exists()


def test_a_kernel_that_a_sandbox_could_change_is_never_booted(user, vm_env):
    root = Path(vm_env["SANDBOX_MICROVM_KERNEL"]).parents[1]
    assert "its own kernel" in refusal(
        user, "microvm", vm_env, filesystem={"write": [".", str(root)]}
    )


def test_a_file_that_is_no_kernel_is_refused(user, vm_env):
    real = Path(vm_env["SANDBOX_MICROVM_KERNEL"])
    (user.home / "boot").mkdir()
    (user.home / "boot" / real.name).write_text("text")
    (user.home / "lib").symlink_to(real.parents[1] / "lib")
    env = {**vm_env, "SANDBOX_MICROVM_KERNEL": user.home / "boot" / real.name}
    assert "not an x86 kernel" in refusal(user, "microvm", env)


def test_a_vmm_that_fails_is_quoted(user, vm_env, shared_state):
    (user.home / "qemu-system-x86_64").symlink_to(shutil.which("sh"))
    env = {**vm_env, "PATH": f"{user.home}:{SYSTEM_PATH}", "XDG_STATE_HOME": shared_state}
    said = refusal(user, "microvm", env)
    assert "the guest did not boot" in said and "option" in said


def test_firecracker_refuses_root_by_name(user, vm_env):
    (program := user.base / "firecracker").write_text("#!/bin/sh\nexit 1\n")
    program.chmod(0o755)
    env = {**vm_env, "SANDBOX_MICROVM_VMM": "firecracker", "PATH": f"{user.base}:{SYSTEM_PATH}"}
    files = {"read": [], "rootfs": str(make_rootfs(user.base / "rootfs"))}
    said = refusal(user, "microvm", env, filesystem=files, process={"user": "root"})
    assert "Firecracker does not support process.user: root" in said
