"""What a named workspace costs on a large repository: its first start, and each later one."""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import Figures
from sandbox_tools.bench.sandboxes import run_to_end, wall_time

FILES = 100_000
FIRST, LATER, HIDING = "the first time", "later", "later, with `**/.env` hidden"
_PER_FOLDER = 10
_POLICY = """\
filesystem: {read: [/usr], write: [.], absent: ["**/.env"]}
network: {}
process: {}
inference: {}
"""


def measure_workspaces(figures: Figures, rounds: int) -> None:
    if not lab.find_program("git"):
        figures.skipped["workspaces"] = "git is not on PATH"
        return
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        (policy := folder / "policy.yaml").write_text(_POLICY)
        # The user's own workspaces and git settings stay out of it.
        own = {"HOME": str(folder / "home"), "XDG_STATE_HOME": str(folder / "state")}
        (folder / "home").mkdir()
        env = {"PATH": os.environ.get("PATH", os.defpath), **own}
        work = _repository(folder / "work", env)
        run = [str(Path(sys.executable).with_name("sandbox-run")), "--workspace=bench"]
        plain = partial(run_to_end, LATER, [*run, "true"], work, env)
        hiding = partial(run_to_end, HIDING, [*run, f"--policy={policy}", "true"], work, env)
        start = time.perf_counter()
        hiding()
        figures.add("workspace", FIRST, {"wall time, ms": (time.perf_counter() - start) * 1000})
        for _ in range(rounds):
            for case, once in ((LATER, plain), (HIDING, hiding)):
                figures.add("workspace", case, {"wall time, ms": wall_time(once)})


def _repository(work: Path, env: dict[str, str]) -> Path:
    for number in range(FILES // _PER_FOLDER):
        (leaf := work / f"package{number // 100}/src/module{number % 100}").mkdir(parents=True)
        for each in range(_PER_FOLDER):
            (leaf / f"file{each}.txt").write_text(f"{each}\n")
    who = ["-c", "user.name=bench", "-c", "user.email=bench@localhost", "-c", "gc.auto=0"]
    for words in (["init"], ["add", "-A"], [*who, "commit", "-qm", "first"]):
        run_to_end("git", ["git", *words], work, env)
    (work / ".env").write_text("KEY=made-up\n")
    return work
