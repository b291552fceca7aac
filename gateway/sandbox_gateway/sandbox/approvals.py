"""Requests that wait for a person, and the socket on which that person answers.

The socket has an abstract name. Such names belong to a network namespace, so no sandbox can
reach it, whatever paths its policy grants, and nothing is left on disk when a gateway is killed.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.link import wire
from sandbox_gateway.link.channel import UnixChannel
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.shared import peer_of
from sandbox_gateway.link.wire import LinkError, Message
from sandbox_gateway.sandbox.acceptor import Acceptor
from sandbox_policy.matching import Decision

_MOST_WAITING = 16  # For one sandbox: each takes up a body, and a person's attention.
_PREVIEW = 2048


class Asker(NamedTuple):
    sandbox: str
    patience: float
    tell: Callable[[str, Event], None] | None
    record: Callable[[Event], None]


class _Waiting(NamedTuple):
    asker: Asker
    summary: Message
    body: bytes
    answer: asyncio.Future[tuple[bool, int]]


class Approvals:
    """One for each gateway process, and one for each run of the group's member `uid`."""

    def __init__(self, listener: socket.socket, uid: int | None = None) -> None:
        self._uid = os.geteuid() if uid is None else uid
        self._waiting: dict[str, _Waiting] = {}
        self._acceptor = Acceptor(listener, self._serve)

    def close(self) -> None:
        self._acceptor.close()
        for task in self._acceptor.tasks:
            task.cancel()

    async def ask(self, asker: Asker, request: Request, decision: Decision, body: bytes) -> None:
        """Return if a person approves this request. Anything else raises Refusal."""
        if sum(other.asker == asker for other in self._waiting.values()) >= _MOST_WAITING:
            reason = f"{_MOST_WAITING} requests already wait for approval"
            raise Refusal(reason, 429, violation=False)
        key, patience = os.urandom(4).hex(), asker.patience
        fields: Event = {"approval": key, "method": request.method, "url": request.url}
        summary = {
            **fields,
            "sandbox": asker.sandbox,
            "query": request.query,
            "rule": str(decision.rule),
            "host": request.host,
            "for": decision.rule.lasts if decision.rule else 0,
            "headers": [[text.decode("latin-1") for text in pair] for pair in request.headers],
            "size": len(body),
            "expires": time.time() + patience,
        }
        answer = asyncio.get_running_loop().create_future()
        self._waiting[key] = _Waiting(asker, summary, body, answer)
        if asker.tell:
            asker.tell("waiting", fields)
        try:
            approved, uid = await asyncio.wait_for(answer, patience)
        except TimeoutError:
            reason = f"nobody approved this request within {patience:g} s"
            raise Refusal(reason, violation=False, event={"approval": key}) from None
        finally:
            del self._waiting[key]
        if not approved:
            event: Event = {"approval": key, "uid": uid}
            raise Refusal("a person refused this request", violation=False, event=event)
        approval: Event = {"kind": "approval", "domain": decision.domain, "decision": "allow"}
        approval |= {"host": request.host, "rule": str(decision.rule)}
        asker.record({**approval, "reason": "a person approved it", **fields, "uid": uid})

    async def _serve(self, sock: socket.socket) -> None:
        channel, uid = UnixChannel(sock), peer_of(sock)[1]
        with channel:
            if uid not in (0, self._uid):
                raise LinkError("this gateway belongs to another user", "run as that user")
            message = await channel.expect("list", "answer")
            wanted = message.get("approval")
            found = [
                waiting
                for key, waiting in self._waiting.items()
                if not waiting.answer.done()
                and (key == wanted or (wanted is None and message["type"] == "list"))
            ]
            if message["type"] == "answer" and found:
                found[0].answer.set_result((message["approve"] is True, uid))
            shown = wire.MAX_MESSAGE // 8 if wanted else _PREVIEW
            for waiting in found:
                text = waiting.body[:shown].decode(errors="backslashreplace")
                cut = len(waiting.body) > shown
                channel.send("request", request={**waiting.summary, "body": text, "cut": cut})
            channel.send("end")
            await channel.expect()
