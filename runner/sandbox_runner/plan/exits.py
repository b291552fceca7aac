"""The exit status for each way in which a run can end."""

import errno
from collections.abc import Mapping
from typing import Any

QUARANTINED, TIMED_OUT, FAILED, NOT_EXECUTABLE, NOT_FOUND = 123, 124, 125, 126, 127
STOPPED = 143  # As after SIGTERM.


def exit_code(answer: Mapping[str, Any]) -> int:
    """What a shell would make of init's answer, whose `status` is negative for a signal."""
    if "errno" not in answer:
        status = int(answer["status"])
        return 128 - status if status < 0 else status
    if answer["stage"] not in ("exec", "user"):
        return FAILED
    return NOT_FOUND if answer["errno"] == errno.ENOENT else NOT_EXECUTABLE
