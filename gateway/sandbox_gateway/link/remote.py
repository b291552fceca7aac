"""A remote sandbox's side of `serve --remote`. Standard library only.

The command sees a plain proxy port. Each connection to it is carried to the gateway under the
sandbox's client certificate, whose key the command must not be able to read.
"""

import asyncio
import contextlib
import os
import ssl
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sandbox_gateway.link import wire
from sandbox_gateway.link.client import LINK_PROTOCOL, PROXY_PROTOCOL, REMOTE_NAME, SERVED, Attached
from sandbox_gateway.link.wire import LinkError, Message

_PATIENCE = 30.0
_FIX = "check that the gateway runs, and that its CA and --client-ca match this sandbox's files"

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Relay:
    """Runs on a thread of its own, where `on_refusal` is called. Methods may raise LinkError."""

    def __init__(
        self,
        address: str,
        *,
        ca: _Path,
        cert: _Path,
        key: _Path,
        on_refusal: Callable[[Message], None] = lambda event: None,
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
        self._greeting: Message = {"handed_over": False}
        self._link: _Link | None = None
        self._server: asyncio.Server | None = None
        self._carrying: set[asyncio.Task[None]] = set()
        self._cut = False
        self._linking = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def attach(
        self, digest: str, listen: tuple[str, int] = ("127.0.0.1", 3128), etc: str = "/etc"
    ) -> Attached:
        """Link, and serve the local port in the probe phase. `etc` is where the files will be."""
        return self._run(self._attach(digest, listen, etc))

    def hand_over(self) -> None:
        self._run(self._call("hand_over"))
        self._greeting["handed_over"] = True

    def flush(self) -> None:
        """Return once `on_refusal` has had every refusal so far."""
        self._run(self._call("flush"))

    def cut(self) -> None:
        self._cut = True  # Another replica would not know.
        self._run(self._call("cut"))

    def close(self) -> None:
        if not self._loop.is_closed():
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
            raise LinkError(f"cannot reach the gateway at {where}: {cause}", _FIX) from None

    async def _attach(self, digest: str, listen: tuple[str, int], etc: str) -> Attached:
        if self._server is None:
            self._server = await asyncio.start_server(self._accepted, *listen, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self._greeting |= {"digest": digest, "proxy": f"{listen[0]}:{self.port}", "etc": etc}
        reply = (await self._linked()).attached
        return Attached(reply["env"], {p: bytes.fromhex(d) for p, d in reply["files"].items()})

    async def _call(self, kind: str) -> None:
        await (await self._linked()).call(kind, kind)

    async def _linked(self, failed: "_Link | None" = None) -> "_Link":
        """The link, made again if its replica has gone."""
        async with self._linking:
            if self._link is None or self._link is failed or self._link.reading.done():
                if self._link:
                    self._link.reading.cancel()
                self._link = None
                link = _Link(await self._dial(LINK_PROTOCOL), self._on_refusal)
                try:
                    link.attached = await link.call("attach", "attached", **self._greeting)
                except BaseException:
                    link.reading.cancel()
                    raise
                self._link = link
            return self._link

    async def _dial(self, protocol: str) -> _Streams:
        return await asyncio.open_connection(
            *self._address, ssl=self._contexts[protocol], server_hostname=REMOTE_NAME
        )

    async def _open(self) -> _Streams:
        link = None
        for _ in range(2):  # The second time, a new replica is told who we are.
            link = await self._linked(link)
            reader, writer = await self._dial(PROXY_PROTOCOL)
            with contextlib.suppress(OSError):
                if await reader.read(1) == SERVED:
                    return reader, writer
            writer.close()
        raise LinkError("the gateway does not serve this sandbox", _FIX)

    def _accepted(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Once the client has closed, asyncio no longer holds the task. The collector would close
        # its sockets, and then stop the reading of a new connection that took their number.
        task = self._loop.create_task(self._carry(reader, writer))
        self._carrying.add(task)
        task.add_done_callback(self._carrying.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            try:
                if self._cut:
                    raise LinkError("this sandbox's network was cut", "")
                far_reader, far_writer = await asyncio.wait_for(self._open(), _PATIENCE)
            except (OSError, LinkError) as error:
                writer.write(_failure(getattr(error, "cause", "the gateway cannot be reached")))
                with contextlib.suppress(OSError):  # Closing on an unread request would reset.
                    await asyncio.wait_for(reader.read(1 << 16), 1)
                return
            await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))

    async def _close(self) -> None:
        if self._server:
            self._server.close()
        if self._link and not self._link.reading.done():
            with contextlib.suppress(LinkError, OSError):
                await asyncio.wait_for(self._link.call("detach", "detach"), 5)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Link:
    def __init__(self, streams: _Streams, on_refusal: Callable[[Message], None]) -> None:
        self.attached: Message = {}
        self._reader, self._writer = streams
        self._replies: asyncio.Queue[Message] = asyncio.Queue()
        self.reading = asyncio.create_task(self._read(on_refusal))

    async def call(self, kind: str, answer: str, **fields: object) -> Message:
        self._writer.write(wire.encode(kind, **fields))
        while (reply := await self._replies.get())["type"] != answer:
            if reply["type"] == "error":
                raise LinkError(reply["cause"], reply["fix"])
        return reply

    async def _read(self, on_refusal: Callable[[Message], None]) -> None:
        inbox, end = wire.Inbox(), LinkError("the gateway closed the link", _FIX)
        try:
            while data := await self._reader.read(1 << 16):
                inbox.feed(data)
                while (message := inbox.next()) is not None:
                    if message["type"] == "refusal":
                        on_refusal(message["event"])
                    elif message["type"] != "waiting":
                        self._replies.put_nowait(message)
        except OSError:
            pass
        except LinkError as error:
            end = error
        finally:
            self._replies.put_nowait({"type": "error", "cause": end.cause, "fix": end.fix})
            self._writer.close()


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


def _failure(cause: str) -> bytes:
    body = f"sandbox-gateway: {cause}\n".encode()
    head = b"HTTP/1.1 502 Bad Gateway\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body
