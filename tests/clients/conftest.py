"""Real clients in a real sandbox. Programs come from PATH; a missing one fails its test."""

import shutil
import sys
from pathlib import Path

import pytest

from support.origin import Origin
from support.sandbox import USERS, account


class Lab:
    """An unprivileged user, an HTTPS origin, and a policy that grows as a test allows things."""

    def __init__(self, user, origin):
        self.user, self.origin, self.work = user, origin, user.work
        self.read, self.network = ["/usr"], {"rules": [], "private": ["127.0.0.0/8"]}
        self.process = {}
        user.env |= origin.env

    def allow(self, methods, url):
        self.network["rules"].append(f"{methods} {url} -> allow")

    def program(self, name):
        """Its real path, with its installation readable inside."""
        found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
        assert found, f"{name} is not on PATH; docs/clients.md lists what these tests need"
        path = Path(found).resolve()
        self._grant(path.parents[1])
        return str(path)

    def python(self):
        """The interpreter that has the tests' packages."""
        self._grant(Path(sys.prefix), Path(sys.base_prefix))
        return sys.executable

    def options(self):
        parts = {"filesystem": {"read": self.read}, "network": self.network}
        return {"policy": parts | {"process": self.process}}

    def run(self, *command, **options):
        return self.user.run(*command, **self.options(), **options)

    def output(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refused(self):
        return [event.get("url") or event.get("host") or event for event in self.user.violations()]

    def _grant(self, *paths):
        self.read += [str(p) for p in paths if not any(map(p.is_relative_to, self.read))]


@pytest.fixture
def lab():
    with account(USERS[-1]) as user, Origin(user.base / "origin") as origin:
        yield Lab(user, origin)
