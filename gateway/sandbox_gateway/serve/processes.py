"""Fork `serve`'s processes, replace those that die, and stop them in order.

Their parent runs no event loop and no thread, so that it can fork safely at any time.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Collection, Coroutine
from typing import Any, NamedTuple, NoReturn

import uvloop

from sandbox_gateway.link.wire import LinkError

STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT})
_WATCHED = STOP_SIGNALS | {signal.SIGCHLD, signal.SIGHUP}
_HURRY = signal.SIGUSR1
_MIN_LIFE = 1.0  # One that dies younger is replaced only after a pause.


class Job(NamedTuple):
    name: str
    # Takes two events: stop, and stop without waiting for anything.
    main: Callable[[asyncio.Event, asyncio.Event], Coroutine[Any, Any, None]]
    ended: Callable[[str | None], None]  # Takes the cause, or None for a clean stop.
    unused: Collection[socket.socket]  # Others' listeners, which it must not keep open.
    # Runs before there is a loop, and may return what to do with that.
    confine: Callable[[], Callable[[asyncio.AbstractEventLoop], object] | None]


class Processes:
    def __init__(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED | {_HURRY})
        self._lifeline, self._held = os.pipe()
        self._children: dict[int, tuple[Job, float]] = {}

    def start(self, job: Job) -> None:
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            self._become(job)
        self._children[pid] = job, time.monotonic()

    def run(self, on_hangup: Callable[[], None]) -> None:
        """Keep every job running until a signal says to stop."""
        while (number := signal.sigwait(_WATCHED)) not in STOP_SIGNALS:
            if number == signal.SIGHUP:
                on_hangup()
            for job, born, cause in self._reap():
                job.ended(cause or "stopped")
                time.sleep(max(0.0, born + _MIN_LIFE - time.monotonic()))
                self.start(job)

    def stop(self, names: Callable[[str], bool], patience: float) -> None:
        """Stop the jobs whose names pass. A second signal ends their wait for open requests."""

        def send(number: int) -> int:
            pids = [pid for pid, (job, _) in self._children.items() if names(job.name)]
            for pid in pids:
                os.kill(pid, number)
            return len(pids)

        deadline = time.monotonic() + patience
        send(signal.SIGTERM)
        while send(0 if time.monotonic() < deadline else signal.SIGKILL):
            caught = signal.sigtimedwait(_WATCHED, 1)
            if caught and caught.si_signo in STOP_SIGNALS:
                send(_HURRY)
            for job, _, cause in self._reap():
                job.ended(cause)

    def _reap(self) -> list[tuple[Job, float, str | None]]:
        ended = []
        while self._children and (found := os.waitpid(-1, os.WNOHANG))[0]:
            if found[0] in self._children:  # As a container's pid 1, we also get orphans.
                code = os.waitstatus_to_exitcode(found[1])
                cause = f"killed by signal {-code}" if code < 0 else f"exited with {code}"
                ended.append((*self._children.pop(found[0]), cause if code else None))
        return ended

    def _become(self, job: Job) -> NoReturn:
        async def main() -> None:
            loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

            def orphaned() -> None:
                loop.remove_reader(self._lifeline)
                stop.set()
                hurry.set()

            for number in STOP_SIGNALS:
                loop.add_signal_handler(number, stop.set)
            loop.add_signal_handler(signal.SIGHUP, lambda: None)
            loop.add_signal_handler(_HURRY, hurry.set)
            loop.add_reader(self._lifeline, orphaned)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            await job.main(stop, hurry)

        code = 1
        try:
            os.close(self._held)
            for sock in job.unused:
                sock.close()
            on_loop, loop = job.confine(), uvloop.new_event_loop()
            if on_loop:
                on_loop(loop)
            loop.run_until_complete(main())
            code = 0
        except (OSError, LinkError) as error:
            say(f"{job.name}: {error}")
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def say(text: str) -> None:
    """Tell the operator, if one is still listening."""
    with contextlib.suppress(OSError):
        print(f"sandbox-gateway: {text}\n", end="", file=sys.stderr, flush=True)
