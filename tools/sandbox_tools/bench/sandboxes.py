"""What a sandbox costs: to start, for each command, and in memory while it lives."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import BenchError, Figures, percentile

BUILT_IN, FROM_FILE, LIVE = "sandbox-run true", "sandbox-run --policy F true", "Sandbox.run(true)"
EDITED = "the same, F just edited"
POLICY = """\
filesystem: {read: [/usr], write: [.]}
network: {rules: ["GET api.example.com/v1 -> allow"]}
process: {}
inference: {}
"""
_SRT_SETTINGS = {
    "network": {"allowedDomains": ["api.example.com"], "deniedDomains": []},
    "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
}
BWRAP = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev true".split()
# A process of its own, so that its memory can be counted.
_HARNESS = """\
import contextlib, sys
from sandbox_runner import Sandbox
policy, gateway, count = sys.argv[1:]
with contextlib.ExitStack() as stack:
    boxes = [stack.enter_context(Sandbox(policy, gateway=gateway)) for _ in range(int(count))]
    print(max(box.run(["true"]).returncode for box in boxes), flush=True)
    for _ in sys.stdin:
        print(boxes[0].run(["true"]).returncode, flush=True)
"""


def measure_sandboxes(figures: Figures, rounds: int, count: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        (work := folder / "work").mkdir()
        (policy := folder / "policy.yaml").write_text(POLICY)
        (folder / "srt.json").write_text(json.dumps(_SRT_SETTINGS))
        address = stack.enter_context(shared_gateway(folder))
        env = {**os.environ, "XDG_STATE_HOME": str(folder / "state")}  # Not the user's seals.

        run = str(Path(sys.executable).with_name("sandbox-run"))
        commands = {
            BUILT_IN: [run, "true"],
            FROM_FILE: [run, f"--policy={policy}", "true"],
            EDITED: [run, f"--policy={folder}/edited.yaml", "true"],
            "sandbox-run --gateway A true": [run, f"--gateway={address}", "true"],
            "bwrap true": BWRAP,
            "srt true": ["srt", "--settings", f"{folder}/srt.json", "true"],
        }
        runs: dict[str, Callable[[], None]] = {}
        for name, argv in commands.items():
            if lab.find_program(argv[0]):
                runs[name] = partial(run_to_end, name, argv, work, env)
            else:
                figures.skipped[name] = f"{argv[0]} is not on PATH"
        runs[EDITED] = partial(_after_an_edit, folder / "edited.yaml", runs[EDITED])
        with _harness(work, policy, address, 1) as runs[LIVE]:
            for _ in range(rounds):
                for name, once in runs.items():
                    figures.add("start", name, {"wall time, ms": wall_time(once)})
        if count:
            _measure_fleet(figures, count, partial(_harness, work, policy, address))


@contextlib.contextmanager
def shared_gateway(folder: Path, env: dict[str, str] | None = None) -> Iterator[str]:
    """Serve the `policy.yaml` in `folder`. Yields the address."""
    address, port = str(folder / "gateway.sock"), lab.free_port()
    serve = [sys.executable, "-I", "-m", "sandbox_gateway", "serve", "--policy=../policy.yaml"]
    serve += [f"--socket={address}", f"--listen=127.0.0.1:{port}", "--audit-log=audit.jsonl"]
    (served := folder / "gateway").mkdir()
    with lab.server(serve, served, port, os.sched_getaffinity(0), env):
        yield address


def _after_an_edit(policy: Path, once: Callable[[], None]) -> None:
    policy.write_text(f"{POLICY}# {time.time_ns()}\n")
    once()


def _measure_fleet(
    figures: Figures,
    count: int,
    harness: Callable[[int], contextlib.AbstractContextManager[object]],
) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    name, before, available = f"{count} live sandboxes", lab.memory_mib(os.getpid()), _available()
    with harness(count):
        measures = {"whole machine, MiB each": (available - _available()) / count}
        try:
            measures["processes, MiB each"] = (lab.memory_mib(os.getpid()) - before) / count
        except PermissionError:
            figures.skipped["process memory"] = "only root can read that of a sandbox's init"
        figures.add("fleet", name, measures)


def _available() -> float:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable")) / 1024


def wall_time(once: Callable[[], None]) -> float:
    return median_of(partial(timeit.timeit, once, number=1))


def median_of(seconds: Callable[[], float], times: int = 5) -> float:
    """In milliseconds, after one call that is not counted."""
    seconds()
    return percentile([seconds() * 1000 for _ in range(times)], 0.5)


def run_to_end(name: str, argv: list[str], work: Path, env: dict[str, str] | None = None) -> None:
    # No timeout: with one, `subprocess` polls for the exit and adds its sleeps to the figure.
    done = subprocess.run(argv, cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise BenchError(f"`{name}` failed: {done.stderr.decode(errors='replace').strip()[-400:]}")


@contextlib.contextmanager
def _harness(work: Path, policy: Path, gateway: str, count: int) -> Iterator[Callable[[], None]]:
    """Hold `count` sandboxes open. Yields a function that runs `true` in the first."""
    argv = [sys.executable, "-I", "-c", _HARNESS, str(policy), gateway, str(count)]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, cwd=work, stdin=pipe, stdout=pipe, bufsize=0) as process:

        def once(line: bytes = b"\n") -> None:
            assert process.stdin and process.stdout
            if line:
                process.stdin.write(line)
            if process.stdout.readline() != b"0\n":
                raise BenchError("`true` failed in a Sandbox; try `sandbox-run --doctor`")

        once(b"")
        yield once
