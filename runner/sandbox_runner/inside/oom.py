"""At the memory cap, have the kernel kill a command and not init.

It picks the process with the most mapped memory, and a command that fills a tmpfs or a memfd has
less of that than init. A child inherits its parent's score, so init raises its own to spawn.
"""

import os

from sandbox_runner import linux

_score: tuple[int, bytes] | None = None  # Init's descriptor for it, and its usual value.


def prepare() -> None:
    """Call this before `drop_privileges`, after which init cannot open its own /proc entries."""
    global _score
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    try:
        fd = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        _score = fd, os.read(fd, 16)
    except OSError:
        pass  # The cap holds all the same. Reaching it may then end the whole sandbox.
    finally:
        linux.prctl(linux.PR_SET_DUMPABLE, 0)


class expendable:
    """What is started within this block is killed first."""

    def __enter__(self) -> None:
        if _score:
            os.write(_score[0], b"1000")

    def __exit__(self, *_: object) -> None:
        if _score:
            os.write(*_score)
