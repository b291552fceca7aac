"""One ordinary program in each language is built and run where any violation ends the run."""

import os
import shutil
from pathlib import Path

import pytest

from support.origin import Origin

CAP = 512 << 20
BUILD_RUST = "-C linker=/usr/bin/gcc ordinary.rs && ./ordinary"
long = pytest.mark.long
# The program on PATH, its arguments, and what it tells of the machine.
LANGUAGES = [
    pytest.param("/usr/bin/python3", "ordinary.py", {"cpus"}, id="python"),
    pytest.param("node24", "ordinary.mjs", {"memory"}, id="node24"),
    pytest.param("python314", "ordinary.py", {"cpus"}, id="python314", marks=long),
    pytest.param("/usr/bin/java", "Ordinary.java", {"cpus", "memory"}, id="java", marks=long),
    pytest.param("java-current", "Ordinary.java", {"cpus", "memory"}, id="new-java", marks=long),
    pytest.param("go-current", "run ordinary.go", {"cpus"}, id="go", marks=long),
    pytest.param("rustc-current", BUILD_RUST, {"cpus"}, id="rust", marks=long),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name, arguments, tells", LANGUAGES)
def test_it_makes_no_violation_and_sees_its_caps(user, name, arguments, tells):
    shutil.copytree(Path(__file__).with_name("programs"), user.work, dirs_exist_ok=True)
    program = Path(name if os.path.isabs(name) else os.readlink(shutil.which(name)))
    # Only root is sure of a cgroup, and without one there is no CPU cap to see.
    limits = {"memory": "512MiB", **({"cpu": 1} if user.name == "root" else {})}
    with Origin(user.base / "origin") as origin:
        policy = {
            "filesystem": {"read": ["/usr", str(program.parents[1])]},
            "network": {"rules": [f"GET {origin.url('/')} -> allow"], "private": ["127.0.0.0/8"]},
            "process": {"limits": limits},
            "on-violation": "quarantine",
        }
        done = user.sh(f"{program} {arguments}", policy=policy, env=origin.env, timeout=500)
    assert (done.returncode, user.violations()) == (0, []), done.stderr
    child, *lines = done.stdout.splitlines()
    told = dict(line.split() for line in lines)
    assert (child, told["resolved"]) == ("child", "true")
    if "memory" in tells:
        assert CAP // 8 < int(told["memory"]) < CAP
    if "cpus" in tells and "cpu" in limits:
        assert told["cpus"] == "1"
