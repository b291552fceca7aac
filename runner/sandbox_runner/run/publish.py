"""`network.publish`: a port in the sandbox, shown on the host's loopback and nowhere else."""

import os
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress

from sandbox_runner.errors import SandboxError
from sandbox_runner.run.commands import Init

_MAX_CONNECTIONS = 256  # For each port. More wait in the listen queue.
_DIAL_SECONDS = 30


class Publisher:
    def __init__(self, ports: Iterable[tuple[int, int]]) -> None:
        """`ports` are the host's, or 0 for a free one, each with the one inside."""
        self._listeners: dict[socket.socket, int] = {}
        self._closed = False
        # The free ones come last, or one could take a port that is asked for by number.
        for port, inside in sorted(ports, key=lambda pair: not pair[0]):
            try:
                self._listeners[socket.create_server(("127.0.0.1", port))] = inside
            except OSError as error:
                self.close()
                raise SandboxError(
                    f"cannot publish port {port} on 127.0.0.1: {os.strerror(error.errno or 0)}",
                    f'free that port, or write "0:{inside}" in network.publish for any free one',
                ) from None
        self.ports = [(each.getsockname()[1], inside) for each, inside in self._listeners.items()]

    def notices(self) -> list[str]:
        moved = (pair for pair in self.ports if pair[0] != pair[1])
        return [f"port {inside} is published on 127.0.0.1:{port}" for port, inside in moved]

    def start(self, init: Init) -> None:
        for listener, port in self._listeners.items():
            threading.Thread(target=self._accept, args=(listener, port, init), daemon=True).start()

    def close(self) -> None:
        self._closed = True
        while self._listeners:
            listener = self._listeners.popitem()[0]
            _shut(listener, socket.SHUT_RDWR)  # Closing alone would not wake `accept`.
            listener.close()

    def _accept(self, listener: socket.socket, port: int, init: Init) -> None:
        slots = threading.Semaphore(_MAX_CONNECTIONS)
        while slots.acquire() and not self._closed:
            try:
                client = listener.accept()[0]
            except OSError:
                slots.release()
                threading.Event().wait(0.05)  # Closed, or out of descriptors for now.
                continue
            threading.Thread(target=_carry, args=(client, port, init, slots), daemon=True).start()


def _carry(client: socket.socket, port: int, init: Init, slots: threading.Semaphore) -> None:
    try:
        with client:
            with init.ask({"op": "dial", "port": port}) as request:
                request.wait(_DIAL_SECONDS)
            if request.fd is None:
                return
            with socket.socket(fileno=request.fd) as server:
                server.setblocking(True)
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                inward = threading.Thread(target=_pump, args=(client, server), daemon=True)
                inward.start()
                _pump(server, client)
                inward.join()
    except OSError:
        pass  # The client sees its connection close.
    finally:
        slots.release()


def _pump(source: socket.socket, target: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            target.sendall(data, socket.MSG_NOSIGNAL)
        _shut(target, socket.SHUT_WR)
    except OSError:
        _shut(source, socket.SHUT_RDWR)
        _shut(target, socket.SHUT_RDWR)


def _shut(sock: socket.socket, how: int) -> None:
    with suppress(OSError):
        sock.shutdown(how)
