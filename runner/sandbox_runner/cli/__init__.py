"""The entry point of `sandbox-run`. It imports nothing before it has to: see `launch`."""

from __future__ import annotations

import gc
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# With one of these, an embedded gateway is unlikely to be wanted.
_NO_HEAD_START = ("--gateway", "--doctor", "--check-evidence", "--help")


def main() -> NoReturn:
    gc.disable()  # Until the sandbox is up: imports make no garbage.
    _open_standard_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, _unwind)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, _unwind)
    try:
        status = _dispatch()
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        from sandbox_runner.cli.interrupt import die_of_interrupt  # noqa: PLC0415

        status = die_of_interrupt()
    except BrokenPipeError:
        status = 128 + signal.SIGPIPE
    os._exit(status)  # All is cleaned up, and unloading modules would only keep the user waiting.


def _dispatch() -> int:
    from sandbox_gateway.link.fork import fork_embedded  # noqa: PLC0415
    from sandbox_runner.run.launch import Launch  # noqa: PLC0415

    likely = sys.argv[1:] and not any(word.startswith(_NO_HEAD_START) for word in sys.argv[1:])
    launch = Launch(embed=fork_embedded) if likely and "_ARGCOMPLETE" not in os.environ else None
    from sandbox_runner.cli.arguments import parse  # noqa: PLC0415

    try:
        args = parse()
    except SystemExit:
        if launch:
            launch.close()
        raise
    if args.check_evidence:
        from sandbox_runner.host import evidence  # noqa: PLC0415

        return evidence.check(args.check_evidence)
    if args.doctor:
        from sandbox_tools.doctor import findings  # noqa: PLC0415

        return findings.report(for_programs=args.json)
    launch = launch or Launch(args.gateway)
    from sandbox_runner.host import store  # noqa: PLC0415

    wait_for_policy = None
    if args.policy or store.names("policies-v1"):
        from sandbox_runner.cli.loading import start_loading  # noqa: PLC0415

        wait_for_policy = start_loading(args)
    from sandbox_runner.cli.invocation import Invocation  # noqa: PLC0415

    return Invocation(args).run(launch, wait_for_policy)


def _unwind(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def _open_standard_streams() -> None:
    """If the caller closed one, the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
