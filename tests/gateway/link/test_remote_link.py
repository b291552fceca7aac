"""A remote link against a gateway that never hangs up, so each connection is its own to end."""

import asyncio
import contextlib
import gc
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_certs.authority import Authority
from sandbox_gateway.link import wire
from sandbox_gateway.link.client import LINK_PROTOCOL, PROXY_PROTOCOL, REMOTE_NAME, SERVED
from sandbox_gateway.link.remote import RemoteLink
from support.cluster import write_identity
from support.gateway import PATIENCE, until


@pytest.fixture
def ends(tmp_path):
    """A remote link, a pool to call it from, and a function that accepts its next connection."""
    authority = Authority.ephemeral()
    ca = tmp_path / "ca.pem"
    ca.write_bytes(authority.ca_pem)
    cert, key = write_identity(authority, tmp_path, "one")
    context = authority.new_context([REMOTE_NAME], (LINK_PROTOCOL, PROXY_PROTOCOL))
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(PATIENCE)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        remote = RemoteLink(f"127.0.0.1:{listener.getsockname()[1]}", ca=ca, cert=cert, key=key)
        stack.callback(remote.close)

        def accept():
            sock = listener.accept()[0]
            sock.settimeout(PATIENCE)
            return stack.enter_context(context.wrap_socket(sock, server_side=True))

        yield remote, pool, accept


def greet(ends, kind, **fields):
    remote, pool, accept = ends
    attaching = pool.submit(remote.attach, "digest", ("127.0.0.1", 0))
    link = accept()
    assert b"attach" in link.recv(1 << 16)
    link.sendall(wire.encode(kind, **fields))
    return link, attaching


def test_a_connection_is_kept_until_both_ends_have_closed(ends):
    """Left to the collector, its descriptor is closed early, and the number's next user hangs."""
    remote, _, accept = ends
    greet(ends, "attached", env={}, files={})[1].result()

    def tasks():
        return len(asyncio.all_tasks(remote._loop))

    idle = tasks()
    with socket.create_connection(("127.0.0.1", remote.port), PATIENCE) as client:
        far = accept()
        far.sendall(SERVED + b"hello")
        assert client.recv(5) == b"hello"
    assert far.recv(1) == b""
    gc.collect()
    assert tasks() > idle
    far.close()
    until(lambda: tasks() == idle)


def test_a_refused_link_is_closed(ends, caplog):
    link, attaching = greet(ends, "error", cause="cannot reach another policy", fix="use ours")
    with pytest.raises(wire.LinkError, match="another policy") as raised:
        attaching.result()
    assert not isinstance(raised.value, wire.Unreachable)
    assert link.recv(1) == b""
    assert "destroyed" not in caplog.text
