"""Each workaround is still needed, and still reaches its library."""

import asyncio
import socket
import ssl

import aiofastnet
import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import InvalidBodyLengthError, ProtocolError
from hyperframe.frame import GoAwayFrame

from sandbox_gateway.proxy import tls
from sandbox_gateway.proxy.h2_workarounds import Machine, leave_length_unchecked

POST = [(":method", "POST"), (":scheme", "https"), (":authority", "h"), (":path", "/")]


def posting(kind):
    client = kind(H2Configuration(client_side=True))
    client.initiate_connection()
    client.send_headers(1, [*POST, ("content-length", "9")])
    return client


def test_h2_ends_open_streams_at_a_goaway_unless_told_otherwise():
    plain, ours = posting(H2Connection), posting(Machine)
    for client in (plain, ours):
        assert client.receive_data(GoAwayFrame(last_stream_id=1).serialize())[0].last_stream_id == 1
    ours.send_data(1, b"a")
    with pytest.raises(ProtocolError):
        plain.send_data(1, b"a")


def test_h2_drops_the_connection_at_a_short_body_unless_told_otherwise():
    client = posting(H2Connection)
    head = client.data_to_send()
    client.send_data(1, b"a", end_stream=True)
    body = client.data_to_send()
    plain, ours = (H2Connection(H2Configuration(client_side=False)) for _ in "ab")
    for server in (plain, ours):
        server.receive_data(head)
    leave_length_unchecked(ours, 1)
    assert ours.receive_data(body)[0].data == b"a"
    with pytest.raises(InvalidBodyLengthError):
        plain.receive_data(body)


def test_fields_are_sent_without_huffman_coding():
    plain, ours = (kind(H2Configuration()) for kind in (H2Connection, Machine))
    for client in (plain, ours):
        client.send_headers(1, [*POST, ("x", "a long value")])
    assert [b"a long value" in client.data_to_send() for client in (plain, ours)] == [False, True]


async def test_aiofastnet_reads_the_switch_that_rations_its_buffers():
    read = set()

    class Watched(ssl.SSLContext):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    context = Watched(ssl.PROTOCOL_TLS_SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            sock, _ = listener.accept()
            client.sendall(b"this is no hello")
            tls.ration_buffers(context, sock)
            (switch,) = vars(context)
            with sock, pytest.raises(OSError):
                await aiofastnet.connect_accepted_socket(
                    asyncio.get_running_loop(), asyncio.Protocol, sock, ssl=context
                )
    assert switch in read
