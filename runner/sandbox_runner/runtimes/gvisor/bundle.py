"""The configuration of the OCI bundle.

The container's root holds the boot module, and below it the sandbox's finished root. That module
applies the process domain, because runsc would give up the privileges before init's root is made.
"""

import os
from collections.abc import Iterable
from typing import Any

from sandbox_runner.runtimes.guest.layout import ROOT, Part

BUNDLE = "/bundle"
ROOTFS = f"{BUNDLE}/rootfs"

_CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER MKNOD SETFCAP SETGID SETUID SYS_ADMIN SYS_RESOURCE"
_FOR_ROOT = "FSETID KILL NET_BIND_SERVICE SETPCAP SYS_CHROOT"  # The last two go before init starts.


def configuration(parts: Iterable[Part]) -> dict[str, Any]:
    mounts: list[dict[str, Any]] = [
        {"destination": ROOT + path, "type": kind, "source": kind}
        for path, kind in (("/dev", "tmpfs"), ("/dev/pts", "devpts"))
    ]
    mounts += [
        {
            "destination": os.path.normpath(ROOT + part.path),
            "type": "bind",
            "source": os.path.normpath(ROOTFS + ROOT + part.path),
            "options": ["rbind", "rw" if part.writable else "ro"],
        }
        for part in parts
        if part[:2] != ("/", "cached")  # That comes with the container's root, which runsc caches.
    ]
    root = os.getuid() == 0
    capabilities = [f"CAP_{name}" for name in f"{_CAPABILITIES} {_FOR_ROOT * root}".split()]
    others = [{"containerID": 1, "hostID": 1, "size": 65535}] if root else []
    return {
        "ociVersion": "1.0.2",
        "root": {"path": ROOTFS, "readonly": True},
        "mounts": mounts,
        "process": {
            "args": ["/init"],
            "cwd": "/",
            "env": [],
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": True,
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "linux": {
            "namespaces": [
                *({"type": kind} for kind in ("user", "pid", "mount", "ipc", "uts")),
                {"type": "network", "path": "/proc/self/ns/net"},  # Its one link is the veth.
            ],
            "uidMappings": [{"containerID": 0, "hostID": os.getuid(), "size": 1}, *others],
            "gidMappings": [{"containerID": 0, "hostID": os.getgid(), "size": 1}, *others],
        },
    }
