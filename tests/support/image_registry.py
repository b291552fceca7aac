"""A container registry on loopback that serves one OCI layout, behind a login."""

import base64
import contextlib
import http.server
import json
import threading

LOGIN = "reader:made-up-password"


class Registry(http.server.ThreadingHTTPServer):
    def __init__(self, layout):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.layout, self.address = layout, f"127.0.0.1:{self.server_port}"
        self.sent = []  # The digest of each blob that was downloaded.

    def digest(self, tag):
        images = json.loads((self.layout / "index.json").read_text())["manifests"]
        named = {it["annotations"]["org.opencontainers.image.ref.name"]: it for it in images}
        return named[tag]["digest"] if tag in named else tag

    def blob(self, digest):
        return self.layout / "blobs" / digest.replace(":", "/")

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            return self._reply(401, b"{}", {"WWW-Authenticate": 'Basic realm="images"'})
        if self.path == "/v2/":
            return self._reply(200, b"{}")
        kind, name = self.path.split("/")[-2:]
        if not (blob := self.server.blob(self.server.digest(name))).is_file():
            return self._reply(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}')
        if kind == "blobs":
            self.server.sent.append(name)
        media = "application/vnd.oci.image.manifest.v1+json"
        return self._reply(200, blob.read_bytes(), {"Content-Type": media})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def registry(layout, home):
    """The user whose `home` this is may reach it without TLS, and is not logged in."""
    server = Registry(layout)
    settings = home / ".config/containers/registries.conf"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(f'[[registry]]\nlocation = "{server.address}"\ninsecure = true\n')
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield server
    finally:
        server.stop()
