"""What a command came to."""

import json
from typing import NamedTuple

from sandbox_gateway.link.events import Event

_VERSION = 1


class _Fields(NamedTuple):
    returncode: int  # As `sandbox-run` would exit: 128+N for a signal, and 124, 126 or 127.
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool  # A stream passed `max_output`, and only part of it was kept.
    events: list[Event]  # What the sandbox logged while the command ran.


class Result(_Fields):
    """The measures are attributes only, so that a result still unpacks into six names."""

    seconds = 0.0
    cpu_seconds = 0.0  # Of the command, and of the descendants that it waited for.
    peak_memory = 0  # Bytes resident in the largest of those processes.

    def to_json(self) -> str:
        """One line of JSON. Output that is not UTF-8 has U+FFFD in those places."""
        return json.dumps(
            {
                "version": _VERSION,
                **self._asdict(),
                "stdout": self.stdout.decode(errors="replace"),
                "stderr": self.stderr.decode(errors="replace"),
                "seconds": self.seconds,
                "cpu_seconds": self.cpu_seconds,
                "peak_memory": self.peak_memory,
            }
        )


class NotPermitted(Result):
    """The result for a program that the sandbox's user has no right to execute."""
