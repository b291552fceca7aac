"""Run `sandbox-run`, or any program, as the user who runs the tests or as an unprivileged one.

@pytest.fixture(params=USERS)
def user(request):
    with account(request.param) as user:
        yield user

def test_x(user):
    done = user.run("cat", "a.txt", policy={"filesystem": {"read": ["/usr", "."]}})
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox_runner.host.rundir import remove_tree

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).resolve().parents[2]
SANDBOX_RUN = str(BIN / "sandbox-run")
SANDBOX_GATEWAY = str(BIN / "sandbox-gateway")
UNPRIVILEGED = 54321  # Needs no account.
RANGE = 0x6000_0000  # Where its ids start, after `give_range`.
USERS = ["root", "unprivileged"] if os.geteuid() == 0 else ["unprivileged"]
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def policy_of(parts=None):
    """A whole policy: /usr readable and the workspace writable, then `parts` merged by domain."""
    policy = {
        "version": 1,
        "filesystem": {"read": ["/usr"], "write": ["."]},
        "network": {},
        "process": {},
        "inference": {},
    }
    for key, value in (parts or {}).items():
        merge = isinstance(value, dict) and key in policy
        policy[key] = {**policy[key], **value} if merge else value
    return policy


def wait_for(condition, what="a condition", seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Account:
    """A user with a home, a workspace (`work`), a TMPDIR and an audit log, all under `base`."""

    def __init__(self, name, base):
        self.name, self.base = name, base
        self.switch = name == "unprivileged" and os.geteuid() == 0
        self.uid = UNPRIVILEGED if self.switch else os.geteuid()
        self.home, self.work, self.tmp = base / "home", base / "work", base / "tmp"
        self.log = base / "audit.jsonl"
        for directory in (self.home, self.work, self.tmp):
            directory.mkdir()
        self.env = {
            "PATH": SYSTEM_PATH,
            "HOME": str(self.home),
            "TMPDIR": str(self.tmp),
            "LANG": "C.UTF-8",
            "TERM": "xterm",
        }
        self._children = []
        self._stand_ins = {}

    def give_range(self, entry=f"tester:{RANGE}:65536"):
        """For `process.user: root`. Only this user's programs see the account and its ids."""
        if self.switch:
            account = f"tester:x:{self.uid}:{self.uid}::{self.home}:/bin/sh"
            passwd = Path("/etc/passwd").read_text() + account
            for name, text in {"passwd": passwd, "subuid": entry, "subgid": entry}.items():
                (self.base / name).write_text(text + "\n")
                self._stand_ins[f"/etc/{name}"] = str(self.base / name)
        return self

    def own(self):
        """Give the user whatever the test has made under `base`. Every start does this."""
        if self.switch:
            # What runs made keeps its owner, and its time of change, by which links are judged.
            argv = ["chown", "-hR", "--from=0", f"{self.uid}:{self.uid}", self.base]
            subprocess.run(argv, check=False)

    def write_policy(self, policy):
        """`policy` is YAML text, or the parts to merge into `policy_of`."""
        fd, path = tempfile.mkstemp(".yaml", "policy-", self.base)
        with open(fd, "w") as file:
            file.write(policy if isinstance(policy, str) else json.dumps(policy_of(policy)))
        return Path(path)

    def command(self, *command, policy=None, flags=(), log=True):
        """The arguments of a `sandbox-run`. With no policy, it uses the built-in one."""
        argv = [SANDBOX_RUN, *flags]
        if policy is not None:
            argv += ["--policy", policy if isinstance(policy, Path) else self.write_policy(policy)]
        if log:
            argv += ["--audit-log", self.log]
        return [str(word) for word in ([*argv, "--", *command] if command else argv)]

    def _as_user(self, argv, cwd, options):
        if self.switch and (_CLOSED or self._stand_ins):
            settings = map(json.dumps, ([self.uid], _CLOSED, self._stand_ins))
            return [sys.executable, "-I", _BECOME, *settings, *argv]
        if self.switch:
            options.update(user=self.uid, group=self.uid, extra_groups=[])
        return argv

    def popen(self, argv, *, env=None, cwd=None, **options):
        """Start any program on the host as this user. Its pid is that of the program."""
        self.own()
        argv = self._as_user([str(word) for word in argv], cwd or self.work, options)
        options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("stdout", subprocess.PIPE)
        options.setdefault("stderr", subprocess.PIPE)
        options.setdefault("text", True)
        env = {**self.env, **{name: str(value) for name, value in (env or {}).items()}}
        child = subprocess.Popen(argv, env=env, cwd=cwd or self.work, **options)
        self._children.append(child)
        return child

    def host(self, *argv, input=None, timeout=120, **options):
        """Run any program on the host as this user, to its end."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        child = self.popen(argv, **options)
        stdout, stderr = child.communicate(input, timeout)
        return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)

    def start(self, *command, policy=None, flags=(), log=True, **options):
        return self.popen(self.command(*command, policy=policy, flags=flags, log=log), **options)

    def run(self, *command, policy=None, flags=(), log=True, **options):
        return self.host(*self.command(*command, policy=policy, flags=flags, log=log), **options)

    def sh(self, script, **options):
        return self.run("sh", "-c", script, **options)

    def events(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    def violations(self):
        return [event for event in self.events() if event.get("violation")]

    def close(self):
        for child in self._children:
            if child.poll() is None:
                child.kill()
            with child:
                pass
        if any(self.tmp.glob("sandbox-gateway-runs-*/*")):
            self.run("true", log=False)  # Sweeps the cgroups of runs that were killed.


@contextlib.contextmanager
def account(name=USERS[0]):
    # Not pytest's tmp_path, whose parents only their owner may enter.
    base = Path(tempfile.mkdtemp(prefix="sandbox-test-")).resolve()
    base.chmod(0o755)
    user = Account(name, base)
    try:
        yield user
    finally:
        user.close()
        remove_tree(str(base))


def _closed_directories():
    """Directories that others may not enter, each with what we need from beneath it."""
    closed = {}
    for needed in {Path(path).resolve() for path in (CHECKOUT, sys.prefix, sys.base_prefix)}:
        for parent in [*reversed(needed.parents), needed]:
            if not parent.stat().st_mode & 0o001:
                closed.setdefault(str(parent), []).append(str(needed))
                break
    return closed


_BECOME = str(Path(__file__).with_name("become.py"))
_CLOSED = _closed_directories()
