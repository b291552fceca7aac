"""machine.py FOLDER PROGRAM...: run PROGRAM with FOLDER as /etc/sandbox-gateway.

In a mount namespace that ends with PROGRAM, /etc is a tmpfs with the host's entries bound into it.
Nothing changes on the host. The test's user is root there, if it is not so already.
"""

import os
import sys
import tempfile

from sandbox_runner import linux

MS_BIND, MS_MOVE, MS_REC, MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000

if uid := os.geteuid():
    gid = os.getegid()
    linux.unshare(0x10000000)  # CLONE_NEWUSER
    for name, text in {
        "setgroups": "deny",
        "uid_map": f"0 {uid} 1",
        "gid_map": f"0 {gid} 1",
    }.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
linux.unshare(linux.CLONE_NEWNS)
linux.call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
stage = tempfile.mkdtemp(dir=os.path.dirname(sys.argv[1]))
linux.call("mount", "tmpfs", stage, "tmpfs", 0, "mode=755")
sources = {name: f"/etc/{name}" for name in os.listdir("/etc")} | {"sandbox-gateway": sys.argv[1]}
for name, source in sources.items():
    if os.path.islink(source):
        os.symlink(os.readlink(source), f"{stage}/{name}")
        continue
    (os.mkdir if os.path.isdir(source) else os.mknod)(f"{stage}/{name}")
    linux.call("mount", source, f"{stage}/{name}", None, MS_BIND | MS_REC, None)
linux.call("mount", stage, "/etc", None, MS_MOVE, None)
os.execvp(sys.argv[2], sys.argv[2:])
