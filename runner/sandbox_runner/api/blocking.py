"""The calls of `Sandbox`, each of which blocks its thread."""

import errno
import os
import resource
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self

from sandbox_gateway.link.client import LinkError
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.wire import Message
from sandbox_policy.builtin import builtin_policy
from sandbox_policy.errors import printable
from sandbox_policy.sealed import MIB, Policy
from sandbox_runner.api.capture import Cancel, Capture, Input, Keep, Sink, capture
from sandbox_runner.api.process import Process, window
from sandbox_runner.api.result import NotPermitted, Result
from sandbox_runner.errors import SandboxEnded, SandboxError
from sandbox_runner.plan.exits import TIMED_OUT, exit_code
from sandbox_runner.run.choice import supervise
from sandbox_runner.run.monitor import Listeners, Monitor
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.run.supervisor import Options, Supervisor
from sandbox_runner.run.unstarted import cannot_start
from sandbox_runner.workspace.snapshot import Snapshot

StrPath = str | os.PathLike[str]
PolicySource = Policy | Mapping[str, Any] | StrPath | None
User = str | int | None  # A name or a uid, under `process.user: root`.
MAX_OUTPUT = 10 * MIB
MAX_FILE = 100 * MIB
MAX_FOLDER = 1024 * MIB
Terminal = bool | tuple[int, int]  # Columns and rows.
_TRANSFER_SECONDS = 600  # A command can stop the process that copies a file.
_SPARE_DESCRIPTORS = 256


class _Ran(NamedTuple):
    capture: Capture
    events: list[Event]
    ended: Monitor | None  # That of the sandbox, if it ended meanwhile.


class BlockingSandbox:
    """Any thread may call it, also several at once."""

    def __init__(
        self,
        policy: PolicySource = None,
        *,
        workdir: StrPath | None = None,
        gateway: str | None = None,
        audit_log: StrPath | None = None,
        audit_key: StrPath | None = None,
        copy_on_write: bool = False,
        base: Snapshot | None = None,
        workspace: str | None = None,
        ceiling: StrPath | None = None,
    ) -> None:
        if not isinstance(base, Snapshot | None):
            raise TypeError("base must be a Snapshot; for a saved one, pass Snapshot.load(path)")
        self.policy = _sealed(policy, workdir)
        options = Options(
            gateway=gateway,
            audit_log=None if audit_log is None else os.path.abspath(audit_log),
            audit_key=None if audit_key is None else os.path.abspath(audit_key),
            builtin=policy is None,
            template=True,
            base=base,
            workspace=workspace,
            throwaway=copy_on_write or bool(base and base.workspace),
        )
        above = None if ceiling is None else os.fspath(ceiling)
        self._supervisor = supervise(self.policy, options, Listeners(_warn), Outcome(), above)
        self.policy = self._supervisor.policy
        self._state = threading.Condition()
        self._calls = 0  # Under way. They use the supervisor, so it is closed only after them.
        self._reported: Monitor | None = None  # The last one whose end the caller was told of.
        self._entered = self._is_open = False
        self.audit_hash = ""  # The log's closing hash, once the sandbox is closed.

    @property
    def id(self) -> str:
        """The `sandbox` field of this sandbox's events."""
        return self._open().run.id

    @property
    def workdir(self) -> str:
        """Where commands start, and relative paths too."""
        return self._open().tree.cwd

    @property
    def ports(self) -> list[tuple[int, int]]:
        """Each published port of the host's, and the one inside that it leads to."""
        return list(self._open().ports)

    def __enter__(self) -> Self:
        with self._state:
            if self._entered:
                raise SandboxError("a Sandbox can be entered only once", "make a new one")
            self._entered = True
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._state:
            if self._is_open:
                self._end()
                monitor = self._supervisor.monitor
                if monitor.violation and monitor is not self._reported:
                    raise self._ended(monitor)

    def run(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: bytes | str | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        keep: Keep = "start",
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> Result:
        """Run a command to its end. Past `timeout` seconds, it and all it started are killed."""
        sinks = Sink(max_output, on_stdout, keep), Sink(max_output, on_stderr, keep)
        return self._run(_command(argv, cwd, env) | _as(user), stdin, timeout, sinks, None)

    def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        terminal: Terminal = False,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Process:
        """Start a command, on pipes or on a terminal of its own, and return its handle."""
        fields = _command(argv, cwd, env) | _as(user)
        if terminal:
            size = window(*((80, 24) if terminal is True else terminal))
            fields |= {"terminal": {"modes": None, "size": size}, "apart": True}
            fields["env"].setdefault("TERM", "xterm-256color")

        def work(sinks: tuple[Sink, Sink], live: Input, cancel: Cancel) -> Callable[[], Result]:
            ran = self._call(live, sinks, timeout, cancel, fields)
            self._explain(fields, ran, sinks[0] if terminal else sinks[1])
            return lambda: self._result(fields, ran, sinks)

        return Process(work, bool(terminal), max_output)

    def read_file(self, path: StrPath, *, max_bytes: int = MAX_FILE, user: User = None) -> bytes:
        """Read a regular file as a command would see it. Failures are the usual OSErrors."""

        def bounded(_: bytes) -> None:
            if sink.truncated:
                raise OSError(errno.EFBIG, f"larger than {max_bytes} bytes", os.fspath(path))

        sink = Sink(max_bytes, bounded)
        self._transfer("read", path, None, sink, user)
        return bytes(sink.kept)

    def write_file(self, path: StrPath, data: bytes | str, *, user: User = None) -> None:
        """Write a file with a command's rights, making its directories if need be."""
        self._transfer("write", path, _as_bytes(data), Sink(0), user)

    def copy_in(self, source: StrPath, target: StrPath, *, user: User = None) -> list[str]:
        """Copy a host's file or folder to `target`. Return the paths that were left out."""
        from sandbox_runner.api import folders  # noqa: PLC0415

        def send(data: memoryview) -> None:
            self._transfer("unpack", target, data, Sink(0), user)

        return _said(folders.copy_in(os.fspath(source), self.policy, send), source)

    def copy_out(
        self, source: StrPath, target: StrPath, *, max_bytes: int = MAX_FOLDER, user: User = None
    ) -> list[str]:
        """Copy a file or folder to the host's `target`. Return the paths that were left out."""
        from sandbox_runner.api import folders  # noqa: PLC0415

        def receive(sink: Sink) -> None:
            self._transfer("pack", source, None, sink, user)

        paths = os.fspath(source), os.fspath(target)
        return _said(folders.copy_out(*paths, self.policy, max_bytes, receive), source)

    def snapshot(self) -> Snapshot:
        """Save what has been written so far, for `Sandbox(other_policy, base=snapshot)`."""
        with self._state:
            supervisor = self._live()
            with supervisor.monitor.frozen():
                return supervisor.tree.snapshot()

    def _run(
        self,
        fields: dict[str, Any],
        stdin: bytes | str | None,
        timeout: float | None,
        sinks: tuple[Sink, Sink],
        cancel: Cancel | None,
    ) -> Result:
        ran = self._call(
            None if stdin is None else _as_bytes(stdin), sinks, timeout, cancel, fields
        )
        self._explain(fields, ran, sinks[1])
        return self._result(fields, ran, sinks)

    def _explain(self, fields: dict[str, Any], ran: _Ran, sink: Sink) -> None:
        """Say why a program could not start, where a shell would."""
        if (answer := ran.capture.answer) and "errno" in answer and answer["stage"] != "cwd":
            why = cannot_start(fields["argv"][0], answer, self._supervisor.tree)
            sink.add(f"{why}\n".encode())

    def _result(self, fields: dict[str, Any], ran: _Ran, sinks: tuple[Sink, Sink]) -> Result:
        answer, (out, err), timed_out = self._answer(ran), sinks, ran.capture.timed_out
        if answer.get("stage") == "cwd":
            raise _os_error(answer["errno"], fields["cwd"] or self._supervisor.tree.cwd)
        code = TIMED_OUT if timed_out else exit_code(answer)
        truncated = out.truncated or err.truncated
        kind = NotPermitted if answer.get("errno") == errno.EACCES else Result
        result = kind(code, bytes(out.kept), bytes(err.kept), timed_out, truncated, ran.events)
        result.seconds = ran.capture.seconds
        result.cpu_seconds = float(answer.get("cpu", 0))
        result.peak_memory = int(answer.get("peak_kib", 0)) * 1024
        return result

    def _transfer(
        self, job: str, path: StrPath, data: Input, sink: Sink, user: User = None
    ) -> None:
        fields = {"job": job, "path": _text(path)} | _as(user)
        ran = self._call(data, (sink, Sink(0)), _TRANSFER_SECONDS, None, fields)
        answer = self._answer(ran)
        if ran.capture.timed_out:
            raise _os_error(errno.ETIMEDOUT, path)
        if answer.get("stage") == "user":
            raise SandboxError(f"there is no user {user!r} in the sandbox's /etc/passwd")
        if code := answer.get("errno") or answer["status"]:
            raise _os_error(code if code > 0 else errno.EINTR, path)

    def _call(
        self,
        data: Input,
        sinks: tuple[Sink, Sink],
        timeout: float | None,
        cancel: Cancel | None,
        fields: dict[str, Any],
    ) -> _Ran:
        with self._state:
            supervisor = self._live()
            self._calls += 1
        try:
            monitor = supervisor.monitor
            mark = monitor.mark()
            done = capture(supervisor, data, sinks, timeout, cancel, fields)
            monitor.settle()
            if monitor.ending or done.answer is None:
                monitor.stop()
                return _Ran(done, [], monitor)
            events = [event for event in monitor.events_since(mark) if not event.get("probe")]
            return _Ran(done, events, None)
        finally:
            with self._state:
                self._calls -= 1
                self._state.notify_all()

    def _answer(self, ran: _Ran) -> Message:
        """Apart from `_call`, since the end of a sandbox is told only to one who is waiting."""
        if ran.ended:
            raise self._ended(ran.ended)
        assert ran.capture.answer
        return ran.capture.answer

    def _open(self) -> Supervisor:
        if not self._is_open:
            raise SandboxError("the sandbox is not open", "use it inside its `with` block")
        return self._supervisor

    def _live(self) -> Supervisor:
        while (monitor := self._open().monitor).ending:
            # No caller may go on in a new sandbox without knowing that the old one is gone.
            if not (monitor is self._reported and self._supervisor.may_rebuild()):
                raise self._ended(monitor)
            if self._calls:
                self._state.wait()
                continue
            self._end()
            self._start()
        return self._supervisor

    def _start(self) -> None:
        _make_room_for_descriptors()
        try:
            self._supervisor.build()
            self.policy = self._supervisor.policy  # With a pulled image's digest.
            self._supervisor.hand_over()
        except BaseException as error:
            self._supervisor.close()
            if isinstance(error, LinkError):
                raise SandboxError(error.cause, error.fix) from None
            raise
        self._is_open = True

    def _end(self) -> None:
        self._is_open = False
        with closing(self._supervisor) as supervisor:
            supervisor.monitor.stop()
            self._state.wait_for(lambda: not self._calls)
            self.audit_hash = supervisor.monitor.audit_hash
            supervisor.end()

    def _ended(self, monitor: Monitor) -> SandboxEnded:
        if monitor is self._supervisor.monitor:
            self._reported = monitor
        monitor.stop()
        if not (ending := monitor.ending):
            return SandboxEnded("closed", "the sandbox was closed while the command ran")
        message = "\n".join((ending.message, *monitor.caps_hit))
        return SandboxEnded(ending.reason, message, ending.evidence)


def _sealed(policy: PolicySource, workdir: StrPath | None) -> Policy:
    if isinstance(policy, Policy):
        if workdir is not None and os.path.realpath(workdir) != policy.workdir:
            raise ValueError("a sealed policy has its own workdir; pass this one when loading it")
        return policy
    if policy is None:
        return builtin_policy(None if workdir is None else os.fspath(workdir))
    from sandbox_policy.load import loader  # noqa: PLC0415

    if isinstance(policy, Mapping):
        return loader.policy_from_dict(policy, workdir=workdir)
    return loader.load_policy(policy, workdir=workdir)


def _command(
    argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str] | None
) -> dict[str, Any]:
    if isinstance(argv, str | bytes) or not argv:
        raise ValueError('argv must be a list such as ["sh", "-c", "echo hello"]')
    words = [_text(word) for word in argv]
    variables = {_text(name): _text(value) for name, value in (env or {}).items()}
    if any(not name or "=" in name for name in variables):
        raise ValueError("a variable's name cannot be empty or contain `=`")
    return {"argv": words, "env": variables, "cwd": None if cwd is None else _text(cwd)}


def _said(left_out: list[str], source: StrPath) -> list[str]:
    if left_out:
        _warn(
            f"left {len(left_out)} out of the copy of {os.fspath(source)}, as special files or "
            f"links that lead beyond it; the first is {left_out[0]}"
        )
    return left_out


def _make_room_for_descriptors() -> None:
    """A sandbox needs about a dozen, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard and len(os.listdir("/proc/self/fd")) + _SPARE_DESCRIPTORS > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _warn(text: str) -> None:
    import logging  # noqa: PLC0415

    logging.getLogger("sandbox_runner").warning("%s", printable(text))


def _as(user: User) -> dict[str, Any]:
    return {} if user is None else {"user": _text(str(user))}


def _text(value: StrPath) -> str:
    """As init, which reads UTF-8 whatever the host's locale, must be told."""
    if b"\0" in (encoded := os.fsencode(value)):
        raise ValueError("embedded null byte")
    return encoded.decode(errors="surrogateescape")


def _as_bytes(data: bytes | str) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _os_error(code: int, path: StrPath) -> OSError:
    return OSError(code, os.strerror(code), os.fspath(path))
