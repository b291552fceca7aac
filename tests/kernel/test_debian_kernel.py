"""Boot Debian's stock kernel with systemd and cgroup v2 in QEMU, and run `guest.py` there.

    pytest -m long -s tests/kernel

The guest has no network device. It sees the host's /usr, this checkout and Python, read-only.
"""

import compileall
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from sandbox_policy.paths import outermost
from sandbox_runner.runtimes.microvm.initramfs import write_initramfs
from sandbox_runner.runtimes.microvm.kernel import Kernel, modules
from support.kernel import debian_kernel
from support.sandbox import CHECKOUT, UNPRIVILEGED

HERE = Path(__file__).parent
SECONDS = 3600
AT_BOOT = ("virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay")
# Not the usual targets: they would wait for devices and log-ins that this guest does not have.
UNITS = {
    "default.target": "[Unit]\nWants=tests.service\n",
    "sysinit.target": "[Unit]\nDefaultDependencies=no\n",
    f"user@{UNPRIVILEGED}.service.d/no-login.conf": (
        f"[Service]\nPAMName=\nEnvironment=XDG_RUNTIME_DIR=/run/user/{UNPRIVILEGED}\n"
        "TimeoutStartSec=infinity\n"
    ),
    "tests.service": f"""[Unit]
Requires=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
WorkingDirectory={CHECKOUT}
Environment=PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
ExecStart={sys.executable} -m pytest -v --color=no --tb=short -p no:cacheprovider \
  --noconftest -W ignore {HERE}/guest.py $SELECT
StandardOutput=tty
""",
}
ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\nmessagebus:x:100:100::/:/bin/false\n"
    f"user:x:{UNPRIVILEGED}:{UNPRIVILEGED}::/:/bin/sh\n",
    "group": f"root:x:0:\nmessagebus:x:100:\nuser:x:{UNPRIVILEGED}:\n",
    "shadow": "root:*:::::::\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    "os-release": "ID=debian\n",
    "systemd/system.conf": "[Manager]\nDefaultTimeoutStartSec=infinity\n",
    **{f"systemd/system/{name}": text for name, text in UNITS.items()},
}


def make_disk(folder, kernel):
    root = folder / "root"
    for name in ("proc", "sys", "dev", "run", "root", "var/tmp", "tmp"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name, text in ETC.items():
        (root / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "etc" / name).write_text(text)
    shutil.copy("/etc/ld.so.cache", root / "etc")
    shutil.copytree("/etc/alternatives", root / "etc/alternatives", symlinks=True)
    for settings in Path("/etc").glob("java-*"):
        shutil.copytree(settings, root / "etc" / settings.name, symlinks=True)
    (root / "veth.ko").write_bytes(modules(kernel, ["veth"])["veth"])
    subprocess.run(["/sbin/mkfs.ext4", "-q", "-d", root, folder / "disk", "1G"], check=True)
    return folder / "disk"


def make_initramfs(folder, kernel, shares):
    drivers = modules(kernel, AT_BOOT)
    files = {
        "/init": (HERE / "init.sh").read_bytes(),
        "/bin/busybox": Path(shutil.which("busybox")).read_bytes(),
        "/shares": "".join(f"{tag} {path}\n" for tag, path in shares.items()).encode(),
        **{f"/modules/{n:02}.ko": code for n, code in enumerate(drivers.values())},
    }
    with open(folder / "initramfs", "wb") as output:
        write_initramfs(output, files)
    return folder / "initramfs"


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
def test_the_checklist_and_the_caps_hold_on_debian_s_kernel(tmp_path):
    image = debian_kernel()
    version = image.name.removeprefix("vmlinuz-")
    kernel = Kernel(str(image), f"{image.parents[1]}/lib/modules/{version}")
    needed = map(os.path.realpath, ("/usr", CHECKOUT, sys.prefix, sys.base_prefix))
    shares = {f"share{n}": path for n, path in enumerate(outermost(needed))}
    for package in (
        "tools",
        "runner",
        "gateway",
        "certs",
        "config",
    ):  # The guest cannot cache bytecode.
        compileall.compile_dir(CHECKOUT / package, quiet=1)

    line = "console=ttyS0 loglevel=1 panic=-1 cryptomgr.notests systemd.show_status=no"
    if select := os.environ.get("SANDBOX_GUEST_TESTS"):  # As pytest's -k, with no spaces.
        line += f" systemd.setenv=SELECT=-k{select}"
    argv = ["qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none"]
    argv += ["-accel", "tcg", "-smp", "2", "-m", "1536", "-serial", "stdio", "-append", line]
    argv += ["-kernel", image, "-initrd", make_initramfs(tmp_path, kernel, shares)]
    argv += ["-drive", f"file={make_disk(tmp_path, kernel)},format=raw,if=virtio,cache=unsafe"]
    for tag, path in shares.items():
        share = f"local,path={path},mount_tag={tag},security_model=none,readonly=on"
        argv += ["-virtfs", f"{share},multidevs=remap"]

    console = []
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(argv, **streams) as qemu:
        watchdog = threading.Timer(SECONDS, qemu.kill)
        watchdog.start()
        try:
            for text in qemu.stdout:
                print(text, end="", flush=True)
                console.append(text)
        finally:
            watchdog.cancel()
            qemu.kill()
    passed = re.search(r"^=+ \d+ passed(, \d+ deselected)? in ", "".join(console), re.MULTILINE)
    assert passed, "see the guest's console, above"
