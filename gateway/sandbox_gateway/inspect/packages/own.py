"""A request of the gateway's own. It is decided, charged and logged as the sandbox's would be."""

import asyncio

from sandbox_gateway.http.framing import Reply, as_lines, sort_fields
from sandbox_gateway.http.messages import Headers, Target
from sandbox_gateway.proxy.pipeline import Pipeline


class OwnRequest:
    """Stands where a client would, and drops the body."""

    blocked = False

    def __init__(self, pipeline: Pipeline) -> None:
        self._exchange = pipeline.pool.exchange(pipeline, self, False)
        self._ended = asyncio.Event()
        self._outcome = "no reply"

    async def get(self, url: str, headers: Headers) -> str:
        """Returns a few words on how it went."""
        fields = sort_fields(as_lines([(b"user-agent", b"sandbox-gateway"), *headers]))
        try:
            self._exchange.begin(Target(), "GET", url.encode(), fields, 0, b"", True)
            await self._ended.wait()
        finally:
            self._exchange.abandon()
        return self._outcome

    def send_reply(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        ours = dict(reply.headers).get(b"sandbox-gateway-reason") if reply.note else None
        if ours:
            self._outcome = ours.decode()
        elif reply.status == 200:
            self._outcome = "it gives none"
        else:
            self._outcome = f"it answers {reply.status}"
        self.send_data(data, end, trailers)

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if end:
            self._ended.set()

    def abort(self) -> None:
        self._ended.set()

    def send_interim(self, reply: Reply) -> None:
        pass

    def pause(self, paused: bool) -> None:
        pass
