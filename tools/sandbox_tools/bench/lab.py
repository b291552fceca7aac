"""The processes of a benchmark: started in a scratch folder, measured, and always stopped."""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sandbox_tools.bench.figures import BenchError

_PR_SET_PDEATHSIG = 1
_NOBODY = 65534


def find_program(name: str) -> str | None:
    """Debian keeps servers in /usr/sbin, which is not on a user's PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def split_cores() -> tuple[set[int], set[int]]:
    """One core for the proxy under test, and the others for the origin and the load."""
    cores = os.sched_getaffinity(0)
    return {max(cores)}, cores - {max(cores)} or cores


@contextlib.contextmanager
def server(
    argv: Sequence[str | Path],
    folder: Path,
    port: int,
    cores: set[int],
    env: Mapping[str, str] | None = None,
    *,
    drop_root: bool = False,
) -> Iterator[int]:
    """Run a server until the block ends. Yields its process id, once `port` accepts."""
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        os.sched_setaffinity(0, cores)
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    user = _NOBODY if drop_root and os.geteuid() == 0 else None
    if user:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, user, user)
    with open(folder / "output", "wb") as output:
        process = subprocess.Popen(
            argv,
            cwd=folder,
            # Above all, no proxy variable of the user's may send this traffic elsewhere.
            env={"PATH": os.environ.get("PATH", os.defpath), "HOME": str(folder), **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=prepare,
            user=user,
            group=user,
        )
    try:
        deadline = time.monotonic() + 120
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                said = (folder / "output").read_text(errors="replace").strip()[-400:]
                raise BenchError(f"{folder.name} did not start: {said}")
            time.sleep(0.05)
        yield process.pid
    finally:
        if process.poll() is None:  # Not reaped, so the group's id is still its own.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _accepts(port: int) -> bool:
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    found = [pid]
    for parent in found:
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{parent}/task").glob("*/children"):
                found += map(int, children.read_text().split())
    return found


def cpu_seconds(pid: int) -> float:
    """User and kernel time of a process and its descendants, from each one's CPU clock."""
    total = 0.0
    for member in family(pid):
        with contextlib.suppress(OSError):
            total += time.clock_gettime(~member << 3 | 2)  # What clock_getcpuclockid(3) gives.
    return total


def memory_mib(pid: int) -> float:
    """The proportional set size of a process and its descendants: shared pages count once."""
    total = 0
    for member in family(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = Path(f"/proc/{member}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total / 1024
