"""Count the lines of ours that a run imports, over all of its processes.

    .venv/bin/python .ci/trusted_lines.py [--files] [-- ARGUMENTS OF sandbox-run]

The run uses a copy of the packages that has no bytecode. Whichever process imports a module then
leaves that module's bytecode behind, so the product needs no hook for this.
"""

import argparse
import re
import shutil
import subprocess
import sysconfig
import tempfile
import venv
from collections.abc import Iterable, Sequence
from importlib.util import source_from_cache
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = {path.parent.name: path.parent for path in CHECKOUT.glob("*/sandbox_*/__init__.py")}


def source() -> list[Path]:
    return [file for package in PACKAGES.values() for file in package.rglob("*.py")]


def imported(arguments: Sequence[str]) -> list[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        prefix, work = Path(scratch, "venv"), Path(scratch, "work")
        work.mkdir()
        venv.create(prefix, symlinks=True)
        (site,) = prefix.glob("lib/python*/site-packages")
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        for name, package in PACKAGES.items():
            shutil.copytree(package, site / name, ignore=shutil.ignore_patterns("__pycache__"))
        # A confined gateway could write no bytecode, and the one before it would write all.
        for module, function in (("proxy/box", "confine"), ("serve/bytecode", "ensure")):
            with open(site / f"sandbox_gateway/{module}.py", "a") as file:
                file.write(f"\n{function} = lambda *_: None\n")
        main = "from sandbox_runner.cli import main; main()"
        subprocess.run([prefix / "bin/python", "-I", "-c", main, *arguments], cwd=work, check=True)
        files = [Path(source_from_cache(each)).relative_to(site) for each in site.rglob("*.pyc")]
    return [PACKAGES[file.parts[0]].parent / file for file in files]


def reading_list(table: int = 0) -> list[Path]:
    """The files that one table in the last section of docs/architecture.md links to."""
    section = (CHECKOUT / "docs/architecture.md").read_text().partition("## Reading list")[2]
    names = re.findall(r"\]\(\.\./([^)]+\.py)\)", section.split("\n### ")[table])
    return [CHECKOUT / name for name in set(names)]


def lines(files: Iterable[Path]) -> int:
    return sum(file.read_bytes().count(b"\n") for file in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--files", action="store_true", help="list what the run imported")
    parser.add_argument("arguments", nargs="*", default=["true"], help="use absolute paths")
    args = parser.parse_args()
    files = imported(args.arguments)
    for file in sorted(files) if args.files else ():
        print(f"{lines([file]):6}  {file.relative_to(CHECKOUT)}")
    print(f"{lines(files):6}  imported by `sandbox-run {' '.join(args.arguments)}`")
    print(f"{lines(reading_list()):6}  in the reading list")
    print(f"{lines(reading_list(1)):6}  more there, with every feature in use")
    print(f"{lines(source()):6}  in all the source")


if __name__ == "__main__":
    main()
