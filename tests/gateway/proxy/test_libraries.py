"""Each workaround is still needed, and still reaches its library."""

import asyncio
import socket
import ssl

import aiofastnet
import pytest
from ngh2 import Connection, ConnectionClosed, RequestReceived, Role, Setting

from sandbox_gateway.http.framing import well_formed
from sandbox_gateway.proxy import tls

POST = [(b":method", b"POST"), (b":scheme", b"https"), (b":authority", b"h"), (b":path", b"/")]


def joined(settings=None):
    client, server = Connection(Role.CLIENT), Connection(Role.SERVER)
    client.initiate_connection()
    server.initiate_connection(settings)
    return client, server


def test_ngh2_ends_the_connection_at_one_stream_too_many():
    client, server = joined({Setting.MAX_CONCURRENT_STREAMS: 1})
    server.data_to_send()
    server.receive_data(client.data_to_send() + b"\0\0\0\4\1\0\0\0\0")  # As if it had read that.
    client.send_request(POST), client.send_request(POST)
    server.receive_data(client.data_to_send())
    server.data_to_send()
    assert isinstance(server.events()[-1], ConnectionClosed)


def test_ngh2_passes_on_just_the_fields_that_http1_can_carry():
    for byte in map(bytes, zip(range(256))):
        for field in (b"a%bz" % byte, b"x"), (b"x", b"a%bz" % byte):
            client, server = joined()
            client.send_request([*POST, field])
            server.receive_data(client.data_to_send())
            passed = any(isinstance(event, RequestReceived) for event in server.events())
            assert passed == well_formed([field]), field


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
