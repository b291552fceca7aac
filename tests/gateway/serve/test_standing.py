"""What a second link takes over from the first, and the terms on which it does."""

import contextlib
import os
import signal
import socket

import pytest

from sandbox_gateway.link.client import LinkError
from sandbox_gateway.serve.listeners import unix_listener
from support.gateway import Gateway, policy, until
from support.run import Run


def relink(run):
    with pytest.raises(LinkError):
        until(lambda: not run.link.refusals() and run.link.flush())
    assert run.link.can_relink
    with contextlib.closing(run.link) as lost:
        run.link = lost.reconnect()
        run.link.attach_as(lost)
    run.link.attached()
    run.link.hand_over()


def test_a_cut_holds_and_its_cause_is_told_again(tmp_path, origin):
    text = policy([f"GET {origin.url('/ok')} -> allow"], on_violation="quarantine")
    with (
        Gateway(tmp_path, text, env=origin.env) as gateway,
        Run(tmp_path, text, gateway.address) as bad,
        Run(tmp_path, text, gateway.address) as good,
    ):
        for run in (bad, good):
            run.link.hand_over()
        bad.look_up("elsewhere.example.com")
        os.kill(gateway.children()[0], signal.SIGKILL)
        for run, path in ((bad, "/ok/bad"), (good, "/ok/good")):
            relink(run)
            with contextlib.suppress(OSError):
                run.request("GET", origin.url(path))
        assert bad.refusals()[0]["response"] == "quarantine"
    assert [seen.path for seen in origin.seen] == ["/ok/good"]


def test_a_spent_allowance_of_log_stays_spent(tmp_path):
    def is_served(run):
        with socket.create_connection(("127.0.0.1", run.port), 1) as sock:
            sock.sendall(b"GET http://a.test/%s HTTP/1.1\r\nhost: a.test\r\n\r\n" % (b"x" * 8000))
            with contextlib.suppress(TimeoutError):
                return bool(sock.recv(1))
        return False

    text = policy(network={"limits": {"log": "4KiB"}})
    with (
        Gateway(tmp_path, text) as gateway,
        Run(tmp_path, text, gateway.address) as spent,
        Run(tmp_path, text, gateway.address) as fresh,
    ):
        spent.link.hand_over()
        until(lambda: is_served(spent))
        os.kill(gateway.children()[0], signal.SIGKILL)
        relink(spent)
        relink(fresh)
        until(lambda: is_served(fresh))
        assert not is_served(spent)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"ca_dir": None}, "does not trust"),
        ({"audit_log": "new.jsonl"}, "new.jsonl was not hidden"),
        ({"valkey": "unix:///no/such.sock"}, "budget is not known"),
    ],
)
def test_other_terms_are_refused(tmp_path_factory, flags, cause):
    folder = tmp_path_factory.mktemp("s")
    with (
        Gateway(folder, policy(), socket="s") as first,
        Run(folder, policy(), first.address) as run,
    ):
        first.stop()
        with Gateway(folder, policy(), socket="s", **flags), pytest.raises(LinkError, match=cause):
            relink(run)


def test_a_gateway_that_ends_leaves_its_successors_socket(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    with contextlib.ExitStack() as second:
        with unix_listener(path) as draining:
            draining.close()
            second.enter_context(unix_listener(path))
        assert os.path.exists(path)
    assert not os.path.exists(path)


def test_what_was_sent_and_marked_stays_so(tmp_path, origin):
    rules = [
        f"POST {origin.url('/page')} marks=web send=1KiB -> allow",
        f"POST {origin.url('/out')} ask-after=web -> allow",
    ]
    text = policy(rules, network={"limits": {"ask": "1s"}})
    with (
        Gateway(tmp_path, text, env=origin.env) as gateway,
        Run(tmp_path, text, gateway.address) as spent,
        Run(tmp_path, text, gateway.address) as fresh,
    ):
        for run in (spent, fresh):
            run.link.hand_over()
        assert spent.request("POST", origin.url("/page"), body=b"x" * 600).status == 200
        os.kill(gateway.children()[0], signal.SIGKILL)
        for run, status in ((spent, 403), (fresh, 200)):
            relink(run)
            for path in ("/out", "/page"):
                assert run.request("POST", origin.url(path), body=b"x" * 600).status == status
