"""Install the package as a user would, with the checkout nowhere on its path."""

import os
import shutil
import subprocess
import sys
import sysconfig

from support.sandbox import CHECKOUT

_PARTS = (
    "tools",
    "runner",
    "gateway",
    "certs",
    "config",
    "hatch_build.py",
    "pyproject.toml",
    "README.md",
)


def call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def copy_source(copy):
    """A repository of the files as they are now, committed or not."""
    copy.mkdir()
    for name in _PARTS:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("*.pyc"))
        else:
            shutil.copy(CHECKOUT / name, copy)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -mx"):
        call("git", *step.split(), cwd=copy)
    return copy


def build_wheel(source, fresh=False, compiled=False):
    env = os.environ | {"HATCH_BUILD_HOOK_ENABLE_CUSTOM": str(compiled).lower()}
    call(sys.executable, "-m", "build", "--wheel", *([] if fresh else ["-n"]), cwd=source, env=env)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def install(target, prefix, fresh=False, base=sys.executable):
    """Into a new environment, whose site-packages it returns.

    `fresh` fetches every dependency too. Otherwise those of the tests are borrowed.
    """
    call(base, "-m", "venv", *([] if fresh else ["--without-pip"]), prefix)
    (site,) = map(str, prefix.glob("lib/python*/site-packages"))
    offline = [] if fresh else ["--no-deps", "--no-build-isolation", "--no-index"]
    if not fresh:
        with open(f"{site}/borrowed.pth", "w") as file:  # Its own .pth files are not read.
            file.write(sysconfig.get_path("purelib"))
    python = prefix / "bin/python"
    pip = [python, "-m", "pip"] if fresh else [sys.executable, "-m", "pip", "--python", python]
    call(*pip, "install", "-I", *offline, target)
    return site
