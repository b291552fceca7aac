"""A live run's side of `sandbox-gateway ps`, `exec` and `stop`.

The socket is abstract, so it exists only in the host's network namespace, where no sandbox is.
The run speaks first. So a client that gives up on a paused run leaves no order behind it.

The run sends         the client sends                 the run answers
  hello                 nothing
                        exec, then signal and resize     started (with a pty's master), exit
                        stop                             stopped
`ended` or `error` may come in place of the last answer.
"""

import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from sandbox_gateway.link import wire
from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.peers import is_this_user
from sandbox_runner.host.streams import closed, ready
from sandbox_runner.plan.exits import exit_code
from sandbox_runner.run.commands import Init, Request
from sandbox_runner.run.monitor import Ending, Monitor
from sandbox_runner.run.unstarted import cannot_start
from sandbox_runner.runtimes.interface import Plan

_LOOK_AGAIN = 0.02


class Run(NamedTuple):
    plan: Plan
    monitor: Monitor
    init: Init
    spawn: Callable[..., Request]
    ports: Sequence[tuple[int, int]]
    workspace: str | None


def accept(listener: socket.socket, run: Run) -> None:
    """Runs on the watching thread, so it neither blocks nor fails."""
    with suppress(OSError, RuntimeError), ExitStack() as refuse:
        listener.setblocking(False)
        client = refuse.enter_context(listener.accept()[0])
        if is_this_user(client):
            threading.Thread(target=_serve, args=(client, run), daemon=True).start()
            refuse.pop_all()


def _serve(client: socket.socket, run: Run) -> None:
    with client, suppress(EOFError, OSError), ExitStack() as given:
        wire.send(client, _hello(run))
        order, fds = wire.receive(client)
        for fd in fds:
            given.callback(os.close, fd)
        try:
            if order["op"] == "stop":
                answer = _stop(run, order["seconds"])
            else:
                with _start(run, order, fds) as command:
                    given.close()  # Or the client would never see the end of the output.
                    _attend(client, command, run.plan.policy.process.clipboard)
                answer = _exit(run, command)
        except SandboxError as error:
            answer = {"op": "error", "cause": error.cause, "fix": error.fix}
        wire.send(client, answer)


def _hello(run: Run) -> wire.Message:
    policy = run.plan.policy
    return {
        "started": run.plan.tree.started // 10**9,
        "workdir": policy.workdir,
        "workspace": run.workspace,
        "runtime": policy.runtime,
        "policy": policy.digest,
        "ports": [{"host": host, "inside": inside} for host, inside in run.ports],
        "commands": [command.argv for command in run.init.commands()],
    }


def _stop(run: Run, seconds: float) -> wire.Message:
    run.monitor.asked_to_end = Ending("stopped", "stopped by `sandbox-gateway stop`")
    for command in run.init.commands():
        command.signal(signal.SIGTERM, "group")
    deadline = time.monotonic() + seconds
    while run.init.commands() and time.monotonic() < deadline:
        time.sleep(_LOOK_AGAIN)
    run.monitor.stop()
    return {"op": "stopped"}


def _start(run: Run, order: wire.Message, fds: list[int]) -> Request:
    argv, given = order["argv"], iter(fds)
    stdio = [next(given) if kind == "fd" else kind for kind in order["stdio"]]
    run.monitor.record(_event(argv, "started from outside"))  # What is not logged does not start.
    return run.spawn(stdio, argv=argv, terminal=order["terminal"], apart=True)


def _attend(client: socket.socket, command: Request, clipboard: bool) -> None:
    """Return when the command has ended. If its client leaves first, it is hung up on."""
    sources = dict.fromkeys((client.fileno(), command.fileno()), select.POLLIN)
    while True:
        found = ready(sources)
        if command.fileno() in found:
            if (news := command.poll()) == "done":
                return
            if news == "started" and command.fd is not None:
                with closed(command.fd) as master, suppress(OSError):
                    wire.send(client, {"op": "started", "clipboard": clipboard}, [master])
        if client.fileno() not in found:
            continue
        try:
            order = wire.receive(client)[0]
        except EOFError:
            del sources[client.fileno()]
            order = {"op": "signal", "signal": signal.SIGHUP, "whom": "group"}
        if order["op"] == "resize":
            command.init.tell({"op": "resize", "id": command.number, "size": order["size"]})
        else:
            command.signal(order["signal"], order["whom"])


def _exit(run: Run, command: Request) -> wire.Message:
    run.monitor.settle()  # A command can exit faster than news of its violation.
    answer, ending = command.answer, run.monitor.ending
    if ending:
        return {"op": "ended", "reason": ending.reason, "message": ending.message}
    if answer is None:
        raise SandboxError("the sandbox ended before this command did")
    status = exit_code(answer)
    with suppress(SandboxError):  # The run has just ended, and its log is closed.
        run.monitor.record(_event(command.argv, "ended") | {"status": status})
    failure = cannot_start(command.argv[0], answer, run.plan.tree) if "errno" in answer else ""
    interrupted = answer.get("status") == -signal.SIGINT
    return {"op": "exit", "status": status, "message": failure, "interrupted": interrupted}


def _event(argv: Sequence[str], reason: str) -> Event:
    """No arguments, which may hold a secret."""
    return {
        "domain": "process",
        "decision": "allow",
        "kind": "exec",
        "reason": reason,
        "program": argv[0],
        "uid": os.geteuid(),
    }
