"""Pid 1 of the outer sandbox: write the bundle, start runsc on it, and carry its traffic."""

import json
import marshal
import os
import socket
import struct
from collections.abc import Mapping

from sandbox_runner import linux
from sandbox_runner.inside.confine import confine
from sandbox_runner.inside.mounts import RDONLY, attach, create
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.guest.layout import ROOT, layout
from sandbox_runner.runtimes.guest.outer import Outer
from sandbox_runner.runtimes.gvisor.bundle import BUNDLE, ROOTFS, configuration

_PR_CAP_AMBIENT, _RAISE, _CAPABILITY_VERSION = 47, 2, 0x20080522
# Older builds call these two for even a single id, which a process may map for itself.
_MAPPERS = {
    f"/tools/new{kind}idmap": f'#!/bin/sh\necho "$2 $3 $4" > "/proc/$1/{kind}id_map"\n'.encode()
    for kind in "ug"
}


def main(channel: socket.socket) -> None:
    outer = Outer(channel)
    runsc, log = outer.plan["runsc"], outer.fds["log"]
    outer.build_root(ROOTFS + ROOT, outer.plan["programs"])
    with step("write the OCI bundle"), open(outer.fds["boot"], "rb") as packed:
        _write({ROOTFS + path: data for path, data in marshal.load(packed).items()})
        config = configuration(layout(ROOTFS + ROOT, outer.plan["scratch"]))
        _write({f"{BUNDLE}/config.json": json.dumps(config).encode(), **_MAPPERS})
        for path in ("/tmp", f"{ROOTFS}/cgroup"):
            os.mkdir(path)

    with step("pass the capabilities on to runsc"):
        _keep_capabilities()
    argv = [runsc, *outer.plan["flags"], "--root=/state", f"--debug-log=/proc/self/fd/{log}"]
    ours, theirs = socket.socketpair()
    with theirs:
        outer.run([*argv, "create", f"--bundle={BUNDLE}", "sandbox"], theirs.fileno(), [log])
    with step("start runsc"):
        # Older builds take a file here, which newer kernels show in every namespace, as a sign
        # that they are on the host's network, and refuse to start.
        attach(create("tmpfs", RDONLY), "/proc/sys/net/core")
    outer.run([*argv, "start", "sandbox"], keep=[log])
    os.close(log)

    confine(outer.plan["controls"])  # From here on, we have what a command would have, and no more.
    unused, changes = socket.socketpair()
    with unused:
        outer.carry(ours.fileno(), changes)


def _write(files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            file.write(data)
            os.fchmod(file.fileno(), 0o755)


def _keep_capabilities() -> None:
    """Make ours, which count only in our user namespace, last through an exec."""
    count = int(linux.read("/proc/sys/kernel/cap_last_cap")) + 1
    high, low = divmod((1 << count) - 1, 1 << 32)
    sets = struct.pack("6I", low, low, low, high, high, high)
    linux.call("capset", struct.pack("II", _CAPABILITY_VERSION, 0), sets)
    for capability in range(count):
        linux.call("prctl", _PR_CAP_AMBIENT, _RAISE, capability, 0, 0)
