"""Compile the gateway's data path with mypyc, if HATCH_BUILD_HOOK_ENABLE_CUSTOM=true asks for it.

The source is the same either way, and goes into the wheel too.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGES = ("gateway/sandbox_gateway", "certs/sandbox_certs", "config/sandbox_policy")
# Other packages' types are left out, so that the result does not depend on what is installed.
_SETUP = """\
import json, sys
from mypyc.build import mypycify
from setuptools import setup

flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
groups = [tuple(group) for group in json.loads(sys.argv[1])]
files = [file for members, _ in groups for file in members]
modules = mypycify(flags + files, opt_level="2", debug_level="0", separate=groups)
setup(ext_modules=modules, packages=[], script_args=["-q", "build_ext", "--build-lib=out"])
"""


class CompileDataPath(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # Compiled modules would hide every edit.
            return
        folder = Path(self._scratch.name)
        for package in map(Path, _PACKAGES):
            shutil.copytree(self.root / package, folder / package.name)
        listed = {Path(path).name: names for path, names in self.config["modules"].items()}
        groups = [  # One library for each package, so that imports still point down.
            ([f"{package}/{name}.py" for name in names], f"{package}.data_path")
            for package, names in listed.items()
        ]
        if subprocess.run(
            [sys.executable, "-c", _SETUP, json.dumps(groups)], cwd=folder
        ).returncode:
            self.app.abort("The gateway did not compile. `install.sh --no-compile` does without.")
        built = folder / "out"
        for file in built.rglob("*.so"):
            build_data["force_include"][str(file)] = str(file.relative_to(built))
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
