"""What a harness waits for: a new `Sandbox` on a shared gateway, alone and among many."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from sandbox_runner import Sandbox
from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import BenchError, Figures, percentile
from sandbox_tools.bench.sandboxes import BWRAP, POLICY, median_of, run_to_end, shared_gateway

NEW, ON_A_COPY, PEER = "Sandbox()", "Sandbox(copy_on_write=True)", "bwrap true"
FROM_SNAPSHOT = "Sandbox(base=100 MiB in 5,000 files)"
AT_ONCE, FILES = 50, 5000
_FILL = "for to in . /tmp; do head -c {size} /dev/urandom | split -b 20972 -a 4 - $to/f; done"

# Its argument is called once the result is there. Closing the sandbox is not timed.
Start = Callable[[Callable[[], object]], None]


def measure_harness(figures: Figures, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        (work := folder / "work").mkdir()
        (policy := folder / "policy.yaml").write_text(POLICY)
        address = stack.enter_context(shared_gateway(folder))
        new = partial(Sandbox, policy, workdir=work, gateway=address)
        with new(copy_on_write=True) as filled:
            if filled.run(["sh", "-ec", _FILL.format(size=FILES // 2 * 20972)]).returncode:
                raise BenchError("cannot write 100 MiB in a sandbox, for a snapshot")
            snapshot = stack.enter_context(contextlib.closing(filled.snapshot()))
        starts: dict[str, Start] = {
            NEW: partial(_first_result, new),
            ON_A_COPY: partial(_first_result, partial(new, copy_on_write=True)),
            FROM_SNAPSHOT: partial(_first_result, partial(new, base=snapshot)),
        }
        if lab.find_program("bwrap"):
            starts[PEER] = partial(_bwrap, work)
        else:
            figures.skipped[PEER] = "bwrap is not on PATH"
        for _ in range(rounds):
            for name, start in starts.items():
                figures.add("new", name, {"wall time, ms": median_of(partial(_alone, start))})
            for name in filter(starts.__contains__, (NEW, PEER)):
                figures.add("burst", name, _together(starts[name]))


def _first_result(new: Callable[[], Sandbox], done: Callable[[], object]) -> None:
    with new() as sandbox:
        if sandbox.run(["true"]).returncode:
            raise BenchError("`true` failed in a Sandbox; try `sandbox-run --doctor`")
        done()


def _bwrap(work: Path, done: Callable[[], object]) -> None:
    run_to_end(PEER, BWRAP, work)
    done()


def _alone(start: Start) -> float:
    times = [time.perf_counter()]
    start(lambda: times.append(time.perf_counter()))
    return times[1] - times[0]


def _together(start: Start) -> dict[str, float]:
    """Each is timed from one moment, and stays open until all have their result."""
    times: list[float] = []
    ready = threading.Barrier(AT_ONCE, lambda: times.append(time.perf_counter()))
    finished = threading.Barrier(AT_ONCE)

    def done() -> None:
        times.append(time.perf_counter())
        with contextlib.suppress(threading.BrokenBarrierError):
            finished.wait()

    def one(_: int) -> None:
        ready.wait()
        try:
            start(done)
        finally:
            finished.abort()  # After a failure, the others would wait for ever.

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(one, range(AT_ONCE)))
    waits = [(each - times[0]) * 1000 for each in times[1:]]
    return {"p50, ms": percentile(waits, 0.5), "p99, ms": percentile(waits, 0.99)}
