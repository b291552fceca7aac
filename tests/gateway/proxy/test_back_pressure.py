"""A slow reader slows the sender, and neither bodies nor idle connections pile up in memory."""

import re
import resource
import ssl
import subprocess
import threading
import time
from pathlib import Path

import pytest

from support.datapath import HOST, Rig, ok
from support.gateway import PATIENCE, Gateway, policy, until

MIB = 1 << 20
BLOCK = bytes(MIB)
HUGE = 5 << 30


def stalls(wire):
    """Whether a flood stops long before it could be all in the gateway's memory."""
    wire.sock.settimeout(1)
    try:
        for _ in range(200):
            wire.send(BLOCK)
    except TimeoutError:
        return True
    return False


@pytest.mark.parametrize("client", ["--http1.1", "--http2"])
def test_a_client_that_reads_nothing_stalls_the_upstream(rig, scripted, client):
    outcome = []

    def script(wire):
        wire.head()
        wire.send(f"HTTP/1.1 200 OK\r\nContent-Length: {HUGE}\r\n\r\n")
        outcome.append(stalls(wire))

    server = scripted(script)
    gateway = rig(f"GET {server.url} -> allow")
    env = {"https_proxy": gateway.proxy, "CURL_CA_BUNDLE": gateway.ca_file}
    with subprocess.Popen(["curl", "-s", client, server.url], env=env, stdout=subprocess.PIPE):
        assert until(lambda: outcome) == [True]


@pytest.mark.parametrize("tunnel", [False, True])
def test_an_upstream_that_reads_nothing_stalls_the_client(rig, scripted, tunnel):
    done = threading.Event()
    server = scripted(lambda wire: done.wait(PATIENCE), tls=not tunnel)
    if tunnel:
        wire = rig(network={"tunnels": [server.authority]}).connect(server.port)
    else:
        wire = rig(f"PUT {server.url} -> allow").tls(server.port)
    wire.send(f"PUT / HTTP/1.1\r\nHost: {server.authority}\r\nContent-Length: {HUGE}\r\n\r\n")
    assert stalls(wire)
    done.set()


def test_a_client_that_sends_ahead_and_reads_nothing_is_stalled(rig, origin):
    gateway = rig()
    wire = gateway.tls(origin.port)
    request = f"GET /{'a' * 8000} HTTP/1.1\r\nHost: {origin.authority}\r\n\r\n"
    wire.sock.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(25_000):
            wire.send(request)


class Served(Gateway):
    plain, connect, tls, secure = Rig.plain, Rig.connect, Rig.tls, Rig.secure

    def peak_mib(self):
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in self.children()]
        peak = max(int(re.search(r"VmHWM:\s+(\d+)", text)[1]) for text in texts) / 1024
        print(f"the worker's peak: {peak:.0f} MiB")
        return peak


def read_slowly(read):
    """Slower than the sender, with a long stall now and then. Returns the size."""
    size = 0
    while size < HUGE and (piece := read(min(MIB, HUGE - size))):
        size += len(piece)
        time.sleep(3 if size % (1 << 30) == MIB else 0.002)
    return size


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("client", ["--http1.1", "--http2"])
def test_five_gibibytes_each_way_fit_in_a_small_worker(scripted, upstreams, tmp_path, client):
    def script(wire):
        if wire.head().startswith(b"PUT"):
            wire.send(ok(b"%d" % read_slowly(wire.read)))
        else:
            wire.send(f"HTTP/1.1 200 OK\r\nContent-Length: {HUGE}\r\nConnection: close\r\n\r\n")
            for _ in range(HUGE // MIB):
                wire.send(BLOCK)
        wire.rest()

    server = scripted(script)
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(HUGE)
    with Served(tmp_path, policy([f"GET,PUT {server.url} -> allow"]), env=upstreams.env) as gateway:
        env = {"https_proxy": gateway.proxy, "CURL_CA_BUNDLE": gateway.ca_file}
        curl = ["curl", "-fsS", client, server.url + "/a"]
        with subprocess.Popen(curl, env=env, stdout=subprocess.PIPE) as download:
            assert read_slowly(download.stdout.read) == HUGE
        upload = subprocess.run([*curl, "-T", file.name], env=env, capture_output=True, check=True)
        assert int(upload.stdout) == HUGE
        assert gateway.peak_mib() < 250


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("alpn", "size"), [("http/1.1", 1024), ("http/1.1", 200_000), ("h2", 0)])
def test_five_thousand_idle_connections_fit_in_a_small_worker(origin, tmp_path, alpn, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    origin.handler = lambda seen: (200, {}, bytes(size))
    limits = {"limits": {"connections": 6000, "idle": "1h"}}
    text = policy([f"GET {origin.url()} -> allow"], network=limits)
    with Served(tmp_path, text, env=origin.env) as gateway:
        context = ssl.create_default_context(cafile=gateway.ca_file)
        context.set_alpn_protocols([alpn])
        context.set_ecdh_curve("prime256v1")
        wires = []
        for _ in range(5000):
            wire = gateway.connect(origin.port)
            wire.sock = context.wrap_socket(wire.sock, server_hostname=HOST)
            wires.append(wire)
            if alpn == "h2":
                wire.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
                assert wire.read(9)[3] == 4  # The gateway's SETTINGS.
            else:
                assert wire.get("/", origin.authority).status == 200
        assert gateway.peak_mib() < 250
        if alpn != "h2":
            assert wires[0].get("/", origin.authority).status == 200
        for wire in wires:
            wire.close()
