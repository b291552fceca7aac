"""What a Python that was built for an old C library lacks is had from the running one."""

import os
import signal

import pytest

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link.spawn import spawn_in_session


@pytest.fixture(autouse=True, params=["whole", "lacking"])
def python(request, monkeypatch):
    def unavailable(*_, **__):
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")

    if request.param == "lacking":
        monkeypatch.setattr(os, "posix_spawn", unavailable)
        monkeypatch.delattr(os, "memfd_create", raising=False)


def test_a_program_gets_its_session_signals_descriptors_and_environment():
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    with open(memfd_create("output"), "r+") as output:
        assert not os.get_inheritable(output.fileno())
        actions = [
            (os.POSIX_SPAWN_DUP2, output.fileno(), 1),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        ]
        argv = ["cat", "-", "/proc/self/status", "/proc/self/environ"]
        try:
            pid = spawn_in_session("/bin/cat", argv, {"A": "é b"}, actions, [signal.SIGPIPE])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        assert os.waitpid(pid, 0)[1] == 0
        output.seek(0)
        *lines, environment = output.read().split("\n")
    status = dict(line.split(":\t", 1) for line in lines)
    assert environment == "A=é b\0"
    assert status["NSsid"].split()[-1] == str(pid)
    assert int(status["SigBlk"], 16) == 0
    assert not int(status["SigIgn"], 16) & 1 << signal.SIGPIPE - 1  # Python ignores it.


def test_what_cannot_start_raises():
    with pytest.raises(FileNotFoundError):
        spawn_in_session("/no/such/place", ["x"], {}, [])
    with pytest.raises(ValueError, match="null byte"):
        spawn_in_session("/bin/true", ["true", "a\0b"], {}, [])
