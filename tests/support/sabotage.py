"""An installation of our packages with guards taken out, for tests of what then notices.

The product has no switch that weakens it. So this copies the packages, appends code to some of
their modules, and makes a virtual environment that finds the copies first. Each interpreter that a
run starts loads them too.
"""

import importlib.util
import shutil
import sysconfig
import textwrap
import venv
from pathlib import Path

PACKAGES = ("sandbox_tools", "sandbox_runner", "sandbox_gateway", "sandbox_policy")


def sabotaged(folder, edits):
    """The arguments that stand for `sandbox-run`. `edits` holds (module, code to append) pairs."""
    venv.create(folder, symlinks=True)
    site = next(Path(folder).glob("lib/python*/site-packages"))
    for name in PACKAGES:
        shutil.copytree(_directory(name), site / name)
    others = (_directory("sandbox_certs").parent, sysconfig.get_path("purelib"))
    (site / "others.pth").write_text("".join(f"{path}\n" for path in others))
    for module, code in edits:
        source = site / f"{module.replace('.', '/')}.py"
        source.write_text(f"{source.read_text()}\n{textwrap.dedent(code)}\n")
    return [f"{folder}/bin/python", "-I", "-c", "from sandbox_runner.cli import main; main()"]


def _directory(package):
    return Path(importlib.util.find_spec(package).origin).parent
