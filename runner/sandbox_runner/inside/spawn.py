"""How init starts a command, and how it ends one with all that the command started."""

import errno
import fcntl
import os
import signal
import termios
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sandbox_gateway.link.spawn import spawn_in_session
from sandbox_runner.inside.processes import kill, live_tasks, with_descendants

_CATCHABLE = tuple(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
_KILL_ROUNDS = 20


def start(argv: Sequence[str], env: Mapping[str, str], stdio: Sequence[int]) -> int:
    """Start a command in a session of its own. posix_spawn copies no page tables, as fork would."""
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
    return _search(
        lambda path, words: spawn_in_session(path, words, env, actions, _CATCHABLE), argv, env
    )


def start_on_terminal(
    argv: Sequence[str], env: Mapping[str, str], stdio: Sequence[int], terminal: int, apart: bool
) -> int:
    """Start a command as the foreground job of init's terminal, as a shell would.

    Init can have only one terminal, so a command that is `apart` leads a session of its own. Its
    group is then orphaned, and the kernel ignores Ctrl-Z.
    """
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            if apart:
                take_terminal(terminal)
            else:
                os.setpgid(0, 0)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            os.tcsetpgrp(terminal, os.getpid())
            for fd, number in zip(stdio, range(3), strict=True):
                os.dup2(fd, number)
            for caught in _CATCHABLE:
                signal.signal(caught, signal.SIG_DFL)
            _search(lambda path, words: os.execve(path, words, env), argv, env)
        except OSError as error:
            os.write(writer, str(error.errno).encode())
        finally:
            os._exit(127)
    os.close(writer)
    failure = os.read(reader, 16)
    os.close(reader)
    if failure:
        raise OSError(int(failure), os.strerror(int(failure)))
    return pid


def open_terminal(modes: list[Any] | None, size: str) -> tuple[int, int]:
    """Make a pty. Return its master and slave."""
    master, slave = os.openpty()
    termios.tcsetattr(slave, termios.TCSANOW, modes or termios.tcgetattr(slave))
    resize(master, size)
    return master, slave


def take_terminal(slave: int) -> None:
    if os.getsid(0) != os.getpid():
        os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)


def resize(master: int, size: str) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, bytes.fromhex(size))


def fork(job: Callable[[], None], stdio: Sequence[int]) -> int:
    """Run `job` in a copy of init that holds only `stdio`. Its exit status is an errno."""
    if pid := os.fork():
        return pid
    status = errno.EIO
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        for number, fd in enumerate(stdio):
            os.dup2(fd, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        job()
        status = 0
    except OSError as error:
        status = error.errno or errno.EIO
    finally:
        os._exit(status)


def kill_tree(leader: int) -> None:
    """Kill the session that `leader` began, and every descendant of its members."""
    for turn in range(_KILL_ROUNDS):  # A victim may fork between the listing and its signal.
        tasks = live_tasks()
        if not (members := [task for task in tasks if leader in (task.pid, task.session)]):
            return
        kill(with_descendants(members, tasks))
        time.sleep(turn / 1000)  # On a busy host, all the rounds could pass before one has died.


def _search(
    run: Callable[[str, list[str]], int], argv: Sequence[str], env: Mapping[str, str]
) -> int:
    """As execvp does, but along the command's PATH and not init's."""
    name = argv[0]
    directories = env.get("PATH", os.defpath).split(":")
    paths = [name] if "/" in name else (f"{each or os.curdir}/{name}" for each in directories)
    failure = errno.ENOENT
    for path in paths:
        if "/" not in name and not os.path.isfile(path):
            continue
        try:
            return run(path, list(argv))
        except OSError as error:
            if error.errno == errno.ENOEXEC:
                return run("/bin/sh", ["sh", path, *argv[1:]])
            failure = error.errno or failure
    raise OSError(failure, os.strerror(failure))
