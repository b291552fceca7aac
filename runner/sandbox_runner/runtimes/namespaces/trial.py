"""Take each step of building a sandbox, in namespaces that end with this process.

The keeper runs this. It prints a line for each step: its name, and 0 or its errno.
"""

import errno
import os
import socket
from collections.abc import Callable

from sandbox_runner import linux
from sandbox_runner.inside import mounts

_ROOT = "/dev"  # Any directory will do to mount on, and this one holds nothing that we import.


def _user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    linux.unshare(linux.CLONE_NEWUSER)
    for name, text in ("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1"):
        linux.write(f"/proc/self/{name}", text)


def _namespaces() -> None:
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS)
    linux.unshare(linux.CLONE_NEWPID)
    if pid := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _veth() -> None:
    from sandbox_runner.errors import SandboxError  # noqa: PLC0415
    from sandbox_runner.runtimes.namespaces.network import connect  # noqa: PLC0415

    edge = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    linux.unshare(linux.CLONE_NEWNET)
    inner = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    try:
        connect(edge, inner, os.open("/proc/self/ns/net", os.O_RDONLY))
    except SandboxError:
        raise OSError(errno.EOPNOTSUPP, "veth") from None


def _mounts() -> None:
    linux.call("mount", None, "/", None, mounts.MS_REC | mounts.MS_PRIVATE, None)
    linux.call("mount", "tmpfs", _ROOT, "tmpfs", 0, None)
    os.close(mounts.clone(_ROOT))


def _proc() -> None:
    os.mkdir(f"{_ROOT}/proc")
    linux.call("mount", "proc", f"{_ROOT}/proc", "proc", 0xE, None)


def _pivot_root() -> None:
    os.chdir(_ROOT)
    linux.call("pivot_root", ".", ".")


def _seccomp() -> None:
    from sandbox_gateway.link.kernel import install_filter  # noqa: PLC0415

    linux.prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    install_filter(bytes.fromhex("06000000 0000ff7f"))  # One instruction: allow.


def _overlay() -> None:
    parts = {name: f"{_ROOT}/{name}" for name in ("lowerdir", "upperdir", "workdir")}
    for path in parts.values():
        os.mkdir(path)
    options = ",".join(f"{name}={path}" for name, path in parts.items())
    linux.call("mount", "overlay", parts["lowerdir"], "overlay", 0, f"{options},userxattr")


# Each step, and whether those after it depend on it.
STEPS: dict[str, tuple[Callable[[], None], bool]] = {
    "user namespace": (_user_namespace, True),
    "namespaces": (_namespaces, True),
    "veth": (_veth, False),
    "seccomp": (_seccomp, False),
    "mounts": (_mounts, True),
    "proc": (_proc, False),
    "overlay": (_overlay, False),
    "pivot_root": (_pivot_root, False),
}


def main() -> None:
    for name, (step, needed) in STEPS.items():
        try:
            step()
            code = 0
        except OSError as error:
            code = error.errno or errno.EINVAL
        print(name, code, sep="\t", flush=True)
        if code and needed:
            return
