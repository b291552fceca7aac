"""A machine with several users: a mount namespace with its own /etc, /run, /var and /usr/local/bin.

with Machine() as machine:
    ana = machine.user(54401, groups=[54400])     # An `Account`, whose programs run in there.
    machine.root.host("mkdir", "/run/x")

It needs root. Nothing changes on the host.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandbox_runner.host.rundir import remove_tree
from support.sandbox import _BECOME, _CLOSED, SYSTEM_PATH, Account, account

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be several users")

_SET_UP = """
mount -t tmpfs tmpfs "$0"
mkdir "$0/upper" "$0/work"
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$0/upper,workdir=$0/work" /etc
for folder in /run /var/lib /var/log /usr/local/bin; do
    mount -t tmpfs -o mode=755 tmpfs $folder
done
echo ready
exec cat
"""


class _Resident(Account):
    def __init__(self, base, holder, uid, groups):
        super().__init__("unprivileged" if uid else "root", base)
        self.uid = uid
        self.env["PATH"] = f"{SYSTEM_PATH}:/usr/sbin"
        self._enter = ["nsenter", f"--mount=/proc/{holder}/ns/mnt", sys.executable, "-I", _BECOME]
        self._enter += map(json.dumps, ([uid, *groups], _CLOSED, {}))

    def _as_user(self, argv, cwd, options):
        return [*self._enter, "env", "-C", str(cwd), *argv]


class Machine(contextlib.ExitStack):
    def __enter__(self):
        host = self.enter_context(account("root"))
        argv = ["unshare", "--mount", "--propagation=private", "sh", "-ec", _SET_UP, host.work]
        self._holder = host.popen(argv, stdin=subprocess.PIPE)
        assert self._holder.stdout.readline() == "ready\n", self._holder.stderr.read()
        self.root = self.user(0)
        return self

    def user(self, uid, groups=()):
        base = Path(tempfile.mkdtemp(prefix="sandbox-test-")).resolve()
        base.chmod(0o755)
        self.callback(remove_tree, str(base))
        return self.enter_context(
            contextlib.closing(_Resident(base, self._holder.pid, uid, groups))
        )

    def path(self, path):
        """One of its paths, as the test reaches it."""
        return Path(f"/proc/{self._holder.pid}/root{path}")
