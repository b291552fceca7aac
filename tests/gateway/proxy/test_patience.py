"""With the default limits, slow upstreams and long streams finish. The first takes real minutes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import parse_policy
from support.datapath import ok
from support.gateway import PATIENCE, policy, until


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_late_reply_a_long_pause_and_a_six_minute_stream_all_finish(rig, origin):
    def stream(pauses):
        for pause in pauses:
            time.sleep(pause)
            yield b"data: x\n\n"

    origin.routes["/late"] = lambda seen: (time.sleep(120), (200, {}, b"data: x\n\n"))[1]
    origin.routes["/pause"] = lambda seen: (200, {}, stream([0, 150]))
    origin.routes["/long"] = lambda seen: (200, {}, stream([10] * 36))
    gateway = rig(f"GET {origin.url()} -> allow")

    def events(path):
        wire = gateway.tls(origin.port)
        wire.sock.settimeout(None)
        return wire.get(path, origin.authority).body.count(b"data:")

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(events, ["/late", "/pause", "/long"])) == [1, 2, 36]


@pytest.mark.parametrize(
    ("model", "limits", "minutes", "status"),
    [
        (True, {}, 59, 200),
        (True, {}, 61, 504),
        (False, {}, 16, 504),
        (True, {"reply": "10m"}, 11, 504),
        (True, {"reply": "20m"}, 21, 504),
        (True, {"reply": "2h"}, 119, 200),
    ],
)
def test_a_model_may_be_silent_for_an_hour(rig, scripted, model, limits, minutes, status):
    go = threading.Event()
    server = scripted(lambda wire: (wire.head(), go.wait(PATIENCE), wire.send(ok())))
    backends = [{"api": "openai", "url": f"{server.url}/v1", "models": ["*"]}] if model else []
    rules = [] if model else [f"GET {server.url} -> allow"]
    gateway = rig(*rules, network={"limits": limits}, inference={"backends": backends})
    wire = gateway.tls(server.port)
    wire.send(f"GET /v1/models HTTP/1.1\r\nHost: {server.authority}\r\n\r\n")
    (exchange,) = until(lambda: [e for e in list(gateway.session.table.exchanges) if e.upstream])
    gateway.call(lambda: [exchange.tick(30) for _ in range(2 * minutes)])
    go.set()
    assert wire.reply().status == status


def test_a_ceiling_shortens_a_models_silence():
    def decider(limits):
        return Decider(parse_policy(policy([], network={"limits": limits})))

    assert Bounded(decider({}), decider({"reply": "20m"})).model_reply == 1200
    assert Bounded(decider({"reply": "2h"}), decider({})).model_reply == 3600
