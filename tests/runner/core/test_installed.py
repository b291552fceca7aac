"""The package, installed as a user would install it, with the checkout nowhere on its path."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.origin import Origin
from support.sandbox import CHECKOUT

PARTS = ("runner", "gateway", "certs", "config", "pyproject.toml", "README.md")


def call(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the files as they are now, committed or not."""
    copy = tmp_path / "source"
    copy.mkdir()
    for name in PARTS:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("*.pyc"))
        else:
            shutil.copy(CHECKOUT / name, copy)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -mx"):
        call("git", *step.split(), cwd=copy)
    return copy


@pytest.mark.parametrize("fresh", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_runs_when_installed(user, source, way, fresh):
    """`fresh` fetches every dependency too. Otherwise those of the tests are borrowed."""
    prefix = user.base / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    site = sysconfig.get_path("purelib", vars={"base": prefix})
    offline = [] if fresh else ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    if not fresh:
        with open(f"{site}/borrowed.pth", "w") as file:  # Its own .pth files are not read.
            file.write(sysconfig.get_path("purelib"))
    target = f"git+file://{source}"
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", *([] if fresh else ["-n"]), cwd=source)
        (target,) = source.glob("dist/*.whl")
    call(sys.executable, "-m", "pip", "--python", python, "install", "-I", *offline, target)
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
