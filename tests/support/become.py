"""become.py IDS CLOSED FILES PROGRAM...: run PROGRAM as IDS, with the checkout and Python in reach.

They may lie under a directory such as /root. In a mount namespace that ends with PROGRAM, each such
directory is replaced by an open one that holds just those paths. FILES are stand-ins for files of
the host's, by path. IDS is a uid, then any further groups. Nothing changes on the host.
"""

import json
import os
import signal
import sys

from sandbox_runner import linux

MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000

(uid, *groups), closed, stand_ins = map(json.loads, sys.argv[1:4])
program = sys.argv[4:]
linux.unshare(linux.CLONE_NEWNS)
linux.call("mount", None, "/", None, MS_REC | MS_SLAVE, None)
umask = os.umask(0o022)
for directory, needed in closed.items():
    if directory in needed:
        needed = [os.path.join(directory, name) for name in os.listdir(directory)]
    sources = {path: os.open(path, os.O_PATH) for path in sorted(needed) if os.path.isdir(path)}
    linux.call("mount", "tmpfs", directory, "tmpfs", 0, "mode=755")
    for path, fd in sources.items():
        os.makedirs(path, exist_ok=True)
        linux.call("mount", f"/proc/self/fd/{fd}", path, None, MS_BIND | MS_REC, None)
for path, stand_in in stand_ins.items():
    linux.call("mount", stand_in, path, None, MS_BIND, None)
os.umask(umask)
os.setgroups(groups)
os.setresgid(uid, uid, uid)
os.setresuid(uid, uid, uid)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(program[0], program)
