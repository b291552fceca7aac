"""One sandbox's real session, keys and all, on a loopback proxy port and without the sandbox."""

import asyncio
import json
import socket
import threading

import uvloop

from sandbox_certs.authority import Authority
from sandbox_gateway.inspect.keys import Keys
from sandbox_gateway.inspect.stage import Inspector
from sandbox_gateway.proxy.dialer import Dialer
from sandbox_gateway.proxy.session import Session
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import parse_policy
from support.gateway import request_through, until


class Keyed:
    """`policy` and `ceiling` are texts. `env` is all of the gateway's environment."""

    def __init__(self, folder, policy, env, *, ceiling=None, **options):
        self.events = []
        authority = Authority.ephemeral()
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = listener.getsockname()[1]
        self.proxy = f"http://127.0.0.1:{self.port}"
        self.ca_file = folder / f"keyed-{self.port}.pem"
        self.ca_file.write_bytes(authority.ca_pem)
        policy = parse_policy(policy)
        ceiling = ceiling and parse_policy(ceiling)
        bounded = Bounded(Decider(policy), ceiling and Decider(ceiling))
        options.setdefault("keys", Keys(ceiling or policy, env))

        async def start():
            if options["keys"]:
                await options["keys"].load()
            self._session = Session(
                bounded,
                authority=authority,
                dialer=Dialer(env),
                record=self.events.append,
                inspector=Inspector(bounded, sandbox_id="test", **options),
            )
            self._session.listeners.add(listener, "proxy")

        self._loop = uvloop.new_event_loop()
        self._loop.run_until_complete(start())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def request(self, method, url, body=None, headers=None):
        return request_through(self.port, self.ca_file, method, url, body, headers)

    def post(self, url, document, headers=None):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        return self.request(
            "POST", url, body, {"content-type": "application/json", **(headers or {})}
        )

    def charges(self, count):
        """The tokens of the first `count` metered calls, once they are all logged."""
        until(lambda: sum("tokens" in event for event in self.events) >= count)
        return [event["tokens"] for event in self.events if "tokens" in event]

    def close(self):
        async def stop():
            self._session.close()
            await asyncio.sleep(0)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
