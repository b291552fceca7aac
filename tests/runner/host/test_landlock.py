"""Landlock holds by itself, under every version of it that a supported kernel has."""

import json
import sys

import pytest

from sandbox_runner.inside import landlock
from support.files import lay, with_landlock

# No mounts here, so Landlock alone decides.
ALONE = """
import json, os, sys
from sandbox_runner import linux
from sandbox_runner.inside import landlock
linux.prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
landlock.restrict({"landlock": int(sys.argv[1]), "writable": [os.getcwd()]})
steps = {
    "write": lambda: open("a/file", "w"),
    "move": lambda: os.rename("a/file", "b/file"),
    "write outside": lambda: open("../outside", "a"),
    "create outside": lambda: open("../new", "w"),
    "truncate outside": lambda: os.truncate("../outside", 0),
}
done = []
for name, step in steps.items():
    try:
        step()
        done.append(name)
    except OSError:
        pass
print(json.dumps(done))
"""
VERSIONS = range(landlock.abi() + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_version_refuses_what_it_can(user, version):
    lay(user.base, {"outside": "x", "work/a/": "", "work/b/": ""})
    expected = ["write", "move"]
    expected += ["write outside", "create outside"] * (version < 2)
    expected += ["truncate outside"] * (version < 3)
    done = user.host(sys.executable, "-I", "-c", ALONE, version)
    assert json.loads(done.stdout) == expected, done.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_a_sandbox_works_under_each_version_and_says_when_it_has_none(user, version):
    code = "import os; os.mkdir('a'); open('f', 'w'); os.rename('f', 'a/f'); os.openpty()"
    script = f'python3 -c "{code}" && ! touch ../x 2>/dev/null && echo > /dev/null'
    done = user.host(*with_landlock(version), "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert ("mounts alone" in done.stderr) == (version < 2)
