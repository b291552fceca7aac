import os
from pathlib import Path
from typing import NamedTuple

import pytest

from support.kernel import debian_kernel
from support.origin import Origin
from support.sandbox import SYSTEM_PATH, account

# A block image is a copy, so it gets only what the tests run.
PROGRAMS = "bash cat chmod curl dd git head ln mkdir mv perl rm setsid sh sleep stty uname".split()


class Runtime(NamedTuple):
    name: str  # As in a policy.
    env: dict
    shares: bool = True  # Whether the host sees a write at once.

    def policy(self, **parts):
        system = {} if self.shares else {"read": [], "programs": PROGRAMS}
        limits = {"memory": "256MiB", "scratch": "16MiB", **parts.pop("limits", {})}
        return {
            "runtime": self.name,
            "filesystem": {**system, **parts.pop("filesystem", {})},
            "process": {"limits": limits, **parts.pop("process", {})},
            **parts,
        }


@pytest.fixture(scope="session")
def vm_env():
    return {"SANDBOX_MICROVM_ACCEL": "tcg", "SANDBOX_MICROVM_KERNEL": str(debian_kernel())}


@pytest.fixture(scope="session")
def shared_state():
    """One state directory for every VM, so that the kernel is unpacked once."""
    with account() as user:
        yield user.base / "state"


@pytest.fixture(scope="module", params=["namespaces", "gvisor", "qemu", "firecracker-images"])
def runtime(request):
    if request.param in ("namespaces", "gvisor"):
        yield Runtime(request.param, {"PATH": os.environ["PATH"]})  # For the runsc under test.
        return
    env = {**request.getfixturevalue("vm_env")}
    env["XDG_STATE_HOME"] = str(request.getfixturevalue("shared_state"))
    if request.param == "qemu":
        yield Runtime("microvm", env)
        return
    with account() as owner:
        stand_in = owner.base / "firecracker"
        source = Path(__file__).with_name("firecracker_stand_in.py").read_text()
        stand_in.write_text(f"#!/usr/bin/python3 -I\n{source}")
        stand_in.chmod(0o755)
        env |= {"SANDBOX_MICROVM_VMM": "firecracker", "PATH": f"{owner.base}:{SYSTEM_PATH}"}
        yield Runtime("microvm", env, shares=False)


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture
def origin(user):
    with Origin(user.base / "origin") as origin:
        yield origin
