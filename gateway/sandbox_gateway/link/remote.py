"""A remote sandbox's side of `serve --remote`. Standard library only.

The command sees a plain proxy port. Each connection to it is carried to the gateway under the
sandbox's client certificate, whose key the command must not be able to read. The link itself is
an ordinary `Link`, spliced to one more such connection.
"""

import asyncio
import contextlib
import os
import select
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sandbox_gateway.link.client import (
    LINK_PROTOCOL,
    PROXY_PROTOCOL,
    REMOTE_NAME,
    SERVED,
    Attached,
    Link,
)
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.messages import RemoteAttach
from sandbox_gateway.link.wire import LinkError, Unreachable

_PATIENCE = 30.0
_FIX = "check that the gateway runs, and that its CA and --client-ca match this sandbox's files"

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class RemoteLink:
    """`on_refusal` is called on any thread, one call at a time. Methods may raise LinkError."""

    def __init__(
        self,
        address: str,
        *,
        ca: _Path,
        cert: _Path,
        key: _Path,
        on_refusal: Callable[[Event], None] = lambda event: None,
    ) -> None:
        host, _, port = address.rpartition(":")
        self.port = 0  # The local proxy's, once attached.
        self._address = host.strip("[]"), int(port)
        self._contexts = {}
        for protocol in (LINK_PROTOCOL, PROXY_PROTOCOL):
            context = self._contexts[protocol] = ssl.create_default_context(cafile=ca)
            context.load_cert_chain(cert, key)
            context.set_alpn_protocols([protocol])
        self._on_refusal = on_refusal
        self._greeting = RemoteAttach(digest="", proxy="", etc="", handed_over=False)
        self._link: Link | None = None
        self._last: Link | None = None  # Even if it is lost. It knows what has been spent.
        self._server: asyncio.Server | None = None
        self._carrying: set[asyncio.Task[None]] = set()
        self._cut = False
        self._lock = threading.RLock()  # Over the link. The loop's thread never takes it.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def attach(
        self, digest: str, listen: tuple[str, int] = ("127.0.0.1", 3128), etc: str = "/etc"
    ) -> Attached:
        """Link, and serve the local port in the probe phase. `etc` is where the files will be."""
        if self._server is None:
            self._server = self._run(asyncio.start_server(self._accepted, *listen, backlog=1024))
        self.port = self._server.sockets[0].getsockname()[1]
        self._greeting.update({"digest": digest, "proxy": f"{listen[0]}:{self.port}", "etc": etc})
        self._linked()
        return self._attached

    def hand_over(self) -> None:
        with self._lock:
            self._call(Link.hand_over)
            self._greeting["handed_over"] = True

    def flush(self) -> None:
        """Return once `on_refusal` has had every refusal so far."""
        self._call(Link.flush)

    def cut(self) -> None:
        self._cut = True  # Another replica would not know.
        self._call(Link.cut)

    def close(self) -> None:
        if not self._loop.is_closed():
            with self._lock, contextlib.suppress(LinkError):
                if self._link:
                    self._link.patience = 5
                    self._link.detach()
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        limited = asyncio.wait_for(work, _PATIENCE)
        try:
            return asyncio.run_coroutine_threadsafe(limited, self._loop).result()
        except OSError as error:
            where = "{}:{}".format(*self._address)
            cause = str(error) or type(error).__name__
            raise Unreachable(f"cannot reach the gateway at {where}: {cause}", _FIX) from None

    def _call(self, method: Callable[[Link], None]) -> None:
        with self._lock:
            method(link := self._linked())
            self._deliver(link)

    def _linked(self, failed: Link | None = None) -> Link:
        """The link, made again if its replica has gone."""
        with self._lock:
            if self._link and self._link is not failed:
                return self._link
            if failed:
                failed.hang_up()
            self._link = None
            link = Link(self._run(self._splice_link()))
            link.spent = self._greeting["spent"] = self._last.spent if self._last else [0, 0]
            link.patience, link.lost = _PATIENCE, ("the gateway closed the link", _FIX)
            try:
                link.attach_remote(self._greeting)
                self._attached = link.attached()
            except BaseException:
                link.close()
                raise
            self._link = self._last = link
            threading.Thread(target=self._watch, args=(link,), daemon=True).start()
            return link

    def _watch(self, link: Link) -> None:
        poller = select.poll()
        poller.register(link, select.POLLIN)
        while self._deliver(link):
            poller.poll()
        link.close()

    def _deliver(self, link: Link) -> bool:
        """Pass on the refusals that have come. False once the link is lost."""
        with self._lock:
            try:
                while events := link.refusals():
                    for event in events:
                        self._cut |= "response" in event  # Another replica would not know.
                        self._on_refusal(event)
            except LinkError:
                if self._link is link:
                    self._link = None
                return False
            return True

    async def _splice_link(self) -> socket.socket:
        far = await self._dial(LINK_PROTOCOL)
        ours, its = socket.socketpair()
        self._keep(_splice(await asyncio.open_connection(sock=its), far))
        return ours

    async def _dial(self, protocol: str) -> _Streams:
        return await asyncio.open_connection(
            *self._address, ssl=self._contexts[protocol], server_hostname=REMOTE_NAME
        )

    async def _open(self) -> _Streams:
        link = None
        for _ in range(2):  # The second time, a new replica is told who we are.
            if link or not (link := self._link):
                link = await asyncio.to_thread(self._linked, link)
            reader, writer = await self._dial(PROXY_PROTOCOL)
            with contextlib.suppress(OSError):
                if await reader.read(1) == SERVED:
                    return reader, writer
            writer.close()
        raise LinkError("the gateway does not serve this sandbox", _FIX)

    def _accepted(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._keep(self._carry(reader, writer))

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        # Once the client has closed, asyncio no longer holds the task. The collector would close
        # its sockets, and then stop the reading of a new connection that took their number.
        task = self._loop.create_task(work)
        self._carrying.add(task)
        task.add_done_callback(self._carrying.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            try:
                if self._cut:
                    raise LinkError("this sandbox's network was cut", "")
                far = await asyncio.wait_for(self._open(), _PATIENCE)
            except (OSError, LinkError) as error:
                writer.write(_failure(getattr(error, "cause", "the gateway cannot be reached")))
                with contextlib.suppress(OSError):  # Closing on an unread request would reset.
                    await asyncio.wait_for(reader.read(1 << 16), 1)
                return
            await _splice((reader, writer), far)

    async def _close(self) -> None:
        if self._server:
            self._server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _splice(near: _Streams, far: _Streams) -> None:
    await asyncio.gather(_pump(near[0], far[1]), _pump(far[0], near[1]))


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


def _failure(cause: str) -> bytes:
    body = f"sandbox-gateway: {cause}\n".encode()
    head = b"HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body
