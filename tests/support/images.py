"""A small container image, made from the host's static busybox."""

import shutil
import subprocess
import tarfile

from support.files import lay


def make_rootfs(top):
    lay(top, {"bin/": "", "etc/passwd": "root:x:0:0::/root:/bin/sh\n", "etc/edition": "one\n"})
    busybox = shutil.copy(shutil.which("busybox"), top / "bin")
    for name in subprocess.check_output([busybox, "--list"], text=True).split():
        if name != "busybox":
            (top / "bin" / name).symlink_to("busybox")
    return top


def make_image_with_users(top):
    """A reference to an image in which `app` (100, also in `staff`) owns /srv/app."""
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/sh\napp:x:100:101::/srv/app:/bin/sh\n",
        "etc/group": "root:x:0:\napp:x:101:\nstaff:x:50:other,app\n",
        "etc/hosts": "",
        "srv/app/data": "the app's\n",
        "bin/marked": "",
        "root/": "",
        "tmp/": "",
    }
    modes = {"srv/app": 0o700, "srv/app/data": 0o600, "bin/marked": 0o4755, "tmp": 0o1777}

    def owned(member):
        name = member.name.removeprefix("./")
        member.uid, member.gid = (100, 101) if name.startswith("srv/app") else (0, 0)
        member.mode = modes.get(name, member.mode)
        return member

    lay(make_rootfs(top / "users"), files)
    with tarfile.open(top / "users.tar", "w") as layer:
        layer.add(top / "users", ".", filter=owned)
        device = tarfile.TarInfo("srv/device")
        device.type, device.devmajor, device.devminor = tarfile.CHRTYPE, 1, 3
        layer.addfile(device)
    image = f"{top}/with-users:v1"
    for arguments in (
        ["init", "--layout", top / "with-users"],
        ["new", "--image", image],
        ["raw", "add-layer", "--image", image, top / "users.tar"],
    ):
        subprocess.run(["umoci", *arguments], check=True, capture_output=True)
    subprocess.run(["chmod", "-R", "a+rX", top / "with-users"], check=True)
    return image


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
