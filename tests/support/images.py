"""A small container image, made from the host's static busybox."""

import shutil
import subprocess

from support.files import lay


def make_rootfs(top):
    lay(top, {"bin/": "", "etc/passwd": "root:x:0:0::/root:/bin/sh\n", "etc/edition": "one\n"})
    busybox = shutil.copy(shutil.which("busybox"), top / "bin")
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            (top / "bin" / name).symlink_to("busybox")
    return top


def make_image(top):
    """An OCI layout at `top`/layout with the tag `v1`, whose later layers add and remove files."""
    image = f"{top}/layout:v1"

    def umoci(*arguments):
        subprocess.run(["umoci", *map(str, arguments)], check=True, capture_output=True)

    lay(make_rootfs(top / "first"), {"app/removed": "", "app/data/kept": "kept\n"})
    umoci("init", "--layout", top / "layout")
    umoci("new", "--image", image)
    umoci("insert", "--rootless", "--image", image, top / "first", "/")
    umoci("insert", "--rootless", "--image", image, "--whiteout", "/app/removed")
    settings = ["--config.env=EDITION=one", "--config.env=PATH=/bin", "--config.workingdir=/app"]
    umoci("config", "--image", image, *settings)
    subprocess.run(["chmod", "-R", "a+rX", top / "layout"], check=True)
    return top / "layout"
