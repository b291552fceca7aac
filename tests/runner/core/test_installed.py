"""The package runs when it is installed outside the checkout."""

import shutil
import sys

import pytest

from support.install import build_wheel, copy_source, install
from support.origin import Origin


@pytest.mark.parametrize(
    ("fresh", "base"),
    [
        pytest.param(False, sys.executable, id="borrowed"),
        pytest.param(True, sys.executable, id="fresh", marks=pytest.mark.long),
        pytest.param(True, "python313", id="conda_3_13", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_it_runs_when_installed(anyone, tmp_path, way, fresh, base):
    user = anyone
    source, prefix = copy_source(tmp_path / "source"), user.base / "venv"
    target = build_wheel(source, fresh) if way == "wheel" else f"git+file://{source}"
    site, python = install(target, prefix, fresh, base), prefix / "bin/python"
    shutil.rmtree(source)

    where = "import sandbox_runner as r; print(r.__file__)"
    assert user.host(python, "-c", where).stdout.startswith(site)
    with Origin(user.base / "origin") as origin:
        rules = {"rules": [f"GET {origin.url('/yes')} -> allow"], "private": ["127.0.0.0/8"]}
        script = (
            f"curl -s -o /dev/null -o /dev/null -w '%{{http_code}} ' {origin.url('/{yes,no}')!r}"
        )
        policy = user.write_policy({"network": rules})
        argv = (prefix / "bin/sandbox-run", "--policy", policy, "sh", "-c", script)
        assert user.host(*argv, env=origin.env).stdout == "200 403 "
    assert user.host(prefix / "bin/sandbox-gateway", "policy", "check", policy).returncode == 0
