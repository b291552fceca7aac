"""Debian's stock kernel, downloaded once with apt and unpacked, never installed."""

import fcntl
import os
import re
import subprocess
import tempfile
from pathlib import Path


def debian_kernel():
    """The path of ROOT/boot/vmlinuz-VERSION. Its modules are in ROOT/lib/modules/VERSION."""
    if chosen := os.environ.get("SANDBOX_MICROVM_KERNEL"):
        return Path(chosen)
    cache = Path(tempfile.gettempdir(), f"sandbox-gateway-test-kernel-{os.geteuid()}")
    cache.mkdir(0o755, exist_ok=True)
    assert cache.stat().st_uid == os.geteuid()
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (cache / "root").exists():
            depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"])
            package = re.search(r"Depends: (linux-image-\d\S+)", depends.decode())[1]
            with tempfile.TemporaryDirectory(dir=cache) as work:
                subprocess.run(["apt-get", "download", package], cwd=work, check=True)
                subprocess.run(
                    ["dpkg-deb", "-x", *Path(work).glob("*.deb"), "root"], cwd=work, check=True
                )
                os.rename(f"{work}/root", cache / "root")
    return next(cache.glob("root/boot/vmlinuz-*"))
