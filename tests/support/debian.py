"""A Debian image, and a mirror of the packages that tests install in it.

`python tests/support/debian.py`, as root, builds both once; `.ci/tools --long` does that.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TOP = Path("/opt/sandbox-gateway-test-tools/debian")
IMAGE = f"{TOP}/layout:base"  # For `filesystem.image`. It has no apt sources.
MIRROR = TOP / "mirror"  # A flat repository: `deb [trusted=yes] URL ./`.
PACKAGES = "postgresql nginx-light openssh-server sudo tmux curl procps git python3 make".split()
_SUITE = "bookworm"


def _run(*argv, **options):
    subprocess.run([str(word) for word in argv], check=True, **options)


def build():
    if (TOP / ".done").exists():
        return
    shutil.rmtree(TOP, ignore_errors=True)
    root = TOP / "rootfs"
    root.mkdir(parents=True)
    # In a mount namespace of its own, so that its /proc is never left mounted.
    _run("unshare", "--mount", "debootstrap", "--variant=minbase", _SUITE, root)
    archives = root / "var/cache/apt/archives"
    _run("chroot", root, "apt-get", "-qq", "update")
    _run("chroot", root, "apt-get", "clean")
    _run("chroot", root, "apt-get", "-qqd", "--no-install-recommends", "install", *PACKAGES)
    MIRROR.mkdir()
    for package in archives.glob("*.deb"):
        package.rename(MIRROR / package.name.replace("%3a", "-"))
    with (MIRROR / "Packages").open("wb") as index:
        _run("dpkg-scanpackages", ".", cwd=MIRROR, stdout=index)

    (root / "etc/apt/sources.list").write_text("")
    for folder in ("var/lib/apt/lists", "var/cache/apt"):
        for path in (root / folder).rglob("*"):
            if path.is_file():
                path.unlink()
    _run("umoci", "init", "--layout", TOP / "layout")
    _run("umoci", "new", "--image", IMAGE)
    _run("umoci", "insert", "--image", IMAGE, root, "/")
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    _run("umoci", "config", "--image", IMAGE, f"--config.env=PATH={path}")
    shutil.rmtree(root)
    _run("chmod", "-R", "a+rX", TOP)
    (TOP / ".done").touch()


if __name__ == "__main__":
    if os.geteuid():
        sys.exit("debootstrap needs root")
    build()
