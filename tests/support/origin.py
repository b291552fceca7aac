"""A local HTTP or HTTPS server that records what reaches it.

    with Origin(tmp_path, hosts=["api.example.com"]) as origin:
        origin.routes["/v1/models"] = lambda seen: (200, {}, b"[]")
        ... run a gateway with `origin.env`, and `private: [127.0.0.0/8]` in its policy ...
        assert [seen.path for seen in origin.seen] == ["/v1/models"]

Origins given the same folder share one CA and one hosts file, so one `env` reaches them all.
"""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from sandbox_certs.authority import Authority

HOSTS = ("api.example.com", "other.example.com", "git.example.com")


class Seen(NamedTuple):
    method: str
    path: str  # With its query.
    headers: object  # An email.message.Message: look-ups ignore case.
    body: bytes


class Upstreams:
    """The CA and the hosts file by which a gateway trusts and finds the servers of a test."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.authority = Authority.create(self.folder / "origin-ca")
        self.ca_file = self.folder / "origin-ca.pem"
        self.ca_file.write_bytes(self.authority.ca_pem)
        self.hosts_file = self.folder / "origin-hosts"
        self.hosts_file.touch()
        self.env = {
            "SSL_CERT_FILE": str(self.ca_file),
            "SANDBOX_GATEWAY_HOSTS": str(self.hosts_file),
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def add(self, *hosts, address="127.0.0.1"):
        with self.hosts_file.open("a") as file:
            file.writelines(f"{address} {host}\n" for host in hosts)

    def certificate(self, *hosts):
        """Paths of a certificate and key for a server that is not an `Origin`."""
        self.add(*hosts)
        paths = self.folder / f"{hosts[0]}.crt", self.folder / f"{hosts[0]}.key"
        for path, pem in zip(paths, self.authority.issue(list(hosts)), strict=True):
            path.write_bytes(pem)
        return paths


def echo(seen):
    body = {"method": seen.method, "path": seen.path, "host": seen.headers["host"]}
    return 200, {"content-type": "application/json"}, json.dumps(body).encode()


class Origin:
    """A handler takes a `Seen` and returns (status, headers, bytes or an iterable of chunks)."""

    def __init__(self, folder, hosts=HOSTS, *, tls=True, handler=echo):
        self.upstreams = Upstreams(folder)
        self.upstreams.add(*hosts)
        self.env, self.ca_file = self.upstreams.env, self.upstreams.ca_file
        self.hosts, self.scheme = list(hosts), "https" if tls else "http"
        self.handler, self.routes = handler, {}
        self.seen, self.connections = [], 0
        names = [*hosts, "localhost", "127.0.0.1"]
        self.context = self.upstreams.authority.new_context(names, ("http/1.1",)) if tls else None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.origin = self
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, path="", host=None):
        """Also the way to name this server in a rule."""
        return f"{self.scheme}://{host or self.hosts[0]}:{self.port}{path}"

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def finish_request(self, request, client_address):
        self.origin.connections += 1
        try:
            if self.origin.context:
                request = self.origin.context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)
        except (ConnectionError, ssl.SSLError):
            pass  # Clients that hang up are part of many tests.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 16384  # A small reply goes in one piece, and so makes one event whatever the load.

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.answer
        raise AttributeError(name)

    def answer(self):
        origin = self.server.origin
        seen = Seen(self.command, self.path, self.headers, self.read_body())
        origin.seen.append(seen)
        handler = origin.routes.get(self.path.partition("?")[0], origin.handler)
        status, headers, body = handler(seen)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        whole = isinstance(body, bytes)
        self.send_header(
            *("content-length", len(body)) if whole else ("transfer-encoding", "chunked")
        )
        self.end_headers()
        if self.command == "HEAD":
            return
        if whole:
            self.wfile.write(body)
            return
        self.wfile.flush()
        for chunk in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            self.wfile.flush()
        self.wfile.write(b"0\r\n\r\n")

    def read_body(self):
        self.wfile.flush()  # A client may be waiting for its 100.
        if "chunked" not in self.headers.get("transfer-encoding", ""):
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0].strip() or b"0", 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def log_message(self, *_):
        pass
