"""Why the host refused a step of building a sandbox, and the least change that lets it through."""

import errno
import os
import re
import subprocess

from sandbox_runner import linux
from sandbox_runner.run.diagnosis import apparmor
from sandbox_runner.runtimes.namespaces import program

MINIMUM_KERNEL = (5, 15)
OPTIONAL_STEPS = ("overlay",)

_CAP_SYS_ADMIN = 21
_DENIED = (errno.EPERM, errno.EACCES, errno.ENOSYS)  # The last is what some filters answer.
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")


def try_host() -> dict[str, int]:
    """Each step of the trial that was reached, with 0 or its errno."""
    argv = [*program.command(), "trial"]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    except (OSError, subprocess.TimeoutExpired):
        return {}
    lines = (line.split("\t") for line in done.stdout.decode().splitlines())
    return {name: int(code) for name, code in lines}


def first_failure(steps: dict[str, int]) -> str | None:
    return next((name for name, code in steps.items() if code and name not in OPTIONAL_STEPS), None)


def kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def explain(step: str, code: int) -> tuple[str, str]:
    """The cause of a failed step, and its fix."""
    failed = f"the step '{step}' fails here ({os.strerror(code)})"
    if step == "veth" and code == errno.EOPNOTSUPP:
        return (
            "the kernel's veth module is not loaded",
            "run `sudo modprobe veth` on the host, and add veth to /etc/modules-load.d/ to keep it",
        )
    if kernel() < MINIMUM_KERNEL:
        return f"{failed}, on Linux {os.uname().release}", "use Linux 5.15 or later"
    if code == errno.ENOSPC:
        return (
            f"{failed}: a limit on the number of namespaces is 0 or is used up",
            "raise the one that `sysctl user` shows, as in "
            "`sudo sysctl -w user.max_user_namespaces=15000`",
        )
    if step == "seccomp":
        return (
            f"{failed}: the kernel lacks seccomp filters, or an outer sandbox holds the listener",
            "run outside that sandbox, on a kernel with CONFIG_SECCOMP_FILTER",
        )
    if code in _DENIED and (found := _who_denies(step)):
        return f"{failed}: {found[0]}", found[1]
    if step == "pivot_root":
        return f"{failed}: / is an initramfs or a chroot", "run from a mounted root filesystem"
    return failed, "look for a denial in `sudo dmesg`; a chroot also rules out user namespaces"


def _who_denies(step: str) -> tuple[str, str] | None:
    label = linux.read("/proc/self/attr/apparmor/current")
    confined = bool(label) and not label.endswith(("unconfined", "(unconfined)", "(complain)"))
    filtered = _status("Seccomp") == "2"
    if any(map(os.path.exists, _CONTAINER_FILES)) and (found := _container(filtered, confined)):
        return found
    if linux.read("/proc/sys/kernel/unprivileged_userns_clone") == "0" and not _is_admin():
        return (
            "this host has unprivileged user namespaces turned off",
            "run as root, or `sudo sysctl -w kernel.unprivileged_userns_clone=1`",
        )
    restricted = linux.read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
    has_profile = program.installed() and os.path.exists(apparmor.profile_path())
    if restricted and not _is_admin() and not has_profile:
        return (
            "AppArmor lets only programs with a profile use user namespaces (Ubuntu 23.10 and on)",
            f"install a profile for our keeper alone:\n{apparmor.install_commands()}",
        )
    if confined:
        return (
            f"the AppArmor profile {label} confines this process",
            "run sandbox-run outside that profile, or allow userns, mount and pivot_root in it",
        )
    if step == "proc" and _proc_is_masked():
        return (
            "parts of /proc are hidden under other mounts, so the kernel grants no new one",
            "run where /proc is whole; in a systemd unit, drop ProtectKernelTunables and its like",
        )
    if filtered:
        return (
            "a seccomp filter is on this process, from an outer sandbox or a systemd unit",
            "run sandbox-run outside it; sandboxes do not nest",
        )
    return None


def _container(filtered: bool, confined: bool) -> tuple[str, str] | None:
    """Every option that this container still lacks, so that one retry is enough."""
    podman = os.path.exists("/run/.containerenv")
    unmask = "unmask=/proc/*" if podman else "systempaths=unconfined"
    obstacles = (
        (filtered, "its seccomp filter", "--security-opt seccomp=unconfined"),
        (confined, "its AppArmor profile", "--security-opt apparmor=unconfined"),
        (_proc_is_masked(), "its masked /proc", f"--security-opt {unmask}"),
        # Root hands the command to another uid over idmapped mounts, which needs CAP_SYS_ADMIN.
        (os.geteuid() == 0 and not _is_admin(), "root without CAP_SYS_ADMIN", "--user 1000:1000"),
    )
    if not (met := [(what, option) for present, what, option in obstacles if present]):
        return None
    fix = f"start the container with {' '.join(option for _, option in met)}"
    if os.path.exists(_CONTAINER_FILES[2]):
        fix = "run the command as a pod of its own: see `sandbox-gateway kube --help`"
    return f"this container stops it, with {', '.join(what for what, _ in met)}", fix


def _proc_is_masked() -> bool:
    points = (line.split()[4] for line in linux.read("/proc/self/mountinfo").splitlines())
    return any(p.startswith("/proc/") and not p.startswith("/proc/sys/fs/binfmt") for p in points)


def _is_admin() -> bool:
    return bool(int(_status("CapEff") or "0", 16) >> _CAP_SYS_ADMIN & 1)


def _status(field: str) -> str:
    found = re.search(rf"^{field}:\s*(\S+)", linux.read("/proc/self/status"), re.MULTILINE)
    return found[1] if found else ""
