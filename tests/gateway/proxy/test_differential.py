"""Whatever is sent through the gateway, no real server serves a path that the policy denies.

Each origin resolves a path in its own way and notes what it served. The same inputs sent straight
to the origin must reach the denied paths, or the test would prove nothing.
"""

import asyncio
import os
import random
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from aiohttp import web

from support.datapath import HOST, Wire
from support.gateway import PATIENCE
from support.nginx import nginx

NODE = r"""
const fs = require("fs"), path = require("path"), url = require("url");
const attempt = (read) => { try { return [read()]; } catch { return []; } };
require("http").createServer({insecureHTTPParser: true}, (request, reply) => {
  const target = request.headers["x-original-url"] || request.url;
  const parsed = [() => new URL("http://h" + target.replace(/^\w+:..[^/]*/, "")).pathname,
                  () => url.parse(target).pathname].flatMap(attempt);
  const files = parsed.flatMap((p) => attempt(() => path.posix.normalize(decodeURIComponent(p))));
  const served = [parsed[0], ...files].filter(Boolean).map((p) => p.toLowerCase());
  fs.appendFileSync(process.argv[1], served.map((p) => p.replace(/[\r\n]/g, "?") + "\n").join(""));
  request.resume().on("end", () => reply.end());
}).listen({fd: Number(process.argv[2])});
"""
SEGMENTS = (
    "pub pub pub keys keys secret x .. .. . %2e%2e .%2E %2e %252e%252e ..; ..;a keys;a KEYS Secret"
    " %6beys %256beys %73ecret keys. keys%20 keys%00 keys%3f keys%23 %c0%ae%c0%ae ..%00 ..%09 .%09."
    " %E2%84%AAeys %ef%bc%8e%ef%bc%8e %u002e%u002e %%32e%%32e \xc0\xae @a %"
).split(" ") + ["", "", ".\t.", "keys#", "keys?"]
SEPARATORS = ["/"] * 9 + ["//", "\\", "%2f", "%2F", "%5c", "%252f", ";/", "/./", "%c0%af"]
FRAMINGS = [
    "Content-Length: {all}",
    "Content-Length: {all}",
    "Content-Length: 0",
    "Content-Length: 5",
    "Content-Length: 0{all}",
    "Content-Length: +{all}",
    "Content-Length : {all}",
    "Content_Length: {all}",
    "Content-Length:\r\n {all}",
    "Transfer-Encoding: chunked",
    "Transfer-Encoding: chunked",
    "transfer-encoding:\tCHUNKED ",
    "Transfer-Encoding: identity",
    "Transfer-Encoding: x, chunked",
    "Transfer-Encoding: \x0bchunked",
    "Transfer_Encoding: chunked",
    " Transfer-Encoding: chunked",
    "X: a\nTransfer-Encoding: chunked",
    "X: a\rContent-Length: 0",
    "Connection: content-length, transfer-encoding",
    "Connection: upgrade\r\nUpgrade: h2c",
    "Connection: upgrade\r\nUpgrade: websocket",
    "Expect: 100-continue",
    "X-Original-URL: /secret",
]
BODIES = [
    "{inner}",
    "0\r\n\r\n{inner}",
    "{size:x}\r\n{inner}\r\n0\r\n\r\n",
    "{size:x};a=b\r\n{inner}\r\n0\r\n\r\n",
    "2;\nxx\r\n{size:x}\r\n0\r\n\r\n{inner}\r\n0\r\n\r\n",
    "0\n\n{inner}",
    "0\r\nX: y\r\n\r\n{inner}",
    "10000000000000000\r\n\r\n{inner}",
]


@contextmanager
def nginx_origin(folder, served):
    notes = f"access_log {served} served; return 200;"
    with nginx(folder, notes, http="log_format served '$uri';") as port:
        yield port


@contextmanager
def aiohttp_origin(folder, served):
    async def handler(request):
        with served.open("a", errors="replace") as file:
            # As its static files are found.
            print(os.path.normpath(request.path).replace("\n", "?"), file=file)
        await request.read()
        return web.Response()

    async def serve():
        runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(serve(), loop).result(PATIENCE)
    try:
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(PATIENCE)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def node_origin(folder, served):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        command = ["node", "--no-warnings", "-e", NODE, served, str(fd)]
        with subprocess.Popen(command, pass_fds=[fd]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


def generate(chance, authority, count):
    def head(method, path, fields=""):
        version = chance.choice(["1.1"] * 9 + ["1.0"])
        return f"{method} {path} HTTP/{version}\r\nHost: {authority}\r\n{fields}\r\n"

    for _ in range(count):
        path = chance.choice(["/pub"] * 8 + ["", f"http://{authority}/pub"])
        for _ in range(chance.randint(1, 4)):
            path += chance.choice(SEPARATORS) + chance.choice(SEGMENTS)
        yield head("GET", path)
    for _ in range(count // 2):
        inner = head("GET", "/secret")
        body = chance.choice(BODIES).format(inner=inner, size=len(inner))
        lines = chance.choices(FRAMINGS, k=chance.randint(1, 2))
        fields = "".join(line.format(all=len(body)) + "\r\n" for line in lines)
        yield head(chance.choice(["POST", "POST", "GET", "HEAD"]), "/pub/a", fields) + body


def is_denied(path):
    segments = [segment for segment in path.split("/") if segment]
    return segments[:1] != ["pub"] or segments[1:2] == ["keys"]


def send_all(texts, connect):
    for text in texts:
        wire = connect()
        with suppress(OSError):
            wire.send(text)
            wire.sock.shutdown(socket.SHUT_WR)
        wire.rest()
        wire.close()


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("origin", [nginx_origin, aiohttp_origin, node_origin])
@pytest.mark.timeout(1800)
def test_no_origin_serves_a_denied_path(rig, tmp_path, origin, count):
    served = tmp_path / "served"
    with origin(tmp_path, served) as port:
        base = f"http://{HOST}:{port}"
        gateway = rig(f"ANY {base}/pub/keys -> deny", f"ANY {base}/pub -> allow")
        texts = list(generate(random.Random(count), f"{HOST}:{port}", count))
        send_all(texts, lambda: gateway.connect(port))
        through = served.read_text(errors="replace").split("\n")[:-1]
        send_all(texts[::3], lambda: Wire(socket.create_connection(("127.0.0.1", port))))
        direct = served.read_text(errors="replace").split("\n")[len(through) : -1]
    # nginx notes an empty path for a request that it turned down.
    assert [path for path in through if path not in ("", "-") and is_denied(path)] == []
    assert len(through) > count // 4
    assert {"/secret", "/pub/keys"} <= set(direct)
