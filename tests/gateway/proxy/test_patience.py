"""With the default limits, slow upstreams and long streams finish. These take real minutes."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest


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
