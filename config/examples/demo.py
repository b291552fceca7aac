"""Start an HTTPS server on loopback, and let a sandboxed curl try two requests on it."""

import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from sandbox_certs.authority import Authority

POLICY = """\
filesystem: {{read: [/usr]}}
network:
  rules:
    - GET localhost:{port}/v1 -> allow
process: {{}}
inference: {{}}
"""
seen: list[str] = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        seen.append(f"{self.command} {self.path}")
        self.send_response(200)
        self.send_header("Content-Length", "15")
        self.end_headers()
        self.wfile.write(b'{"models": []}\n')

    do_POST = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


def main() -> int:
    authority = Authority.ephemeral()
    with HTTPServer(("127.0.0.1", 0), Handler) as server, tempfile.TemporaryDirectory() as folder:
        context = authority.context_for("localhost", ("http/1.1",))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        policy, url = (
            POLICY.format(port=server.server_port),
            f"https://localhost:{server.server_port}",
        )
        Path(folder, "policy.yaml").write_text(policy)
        Path(folder, "ca.pem").write_bytes(authority.ca_pem)
        print(f"\n$ cat policy.yaml\n{policy}", end="")
        for request in (f"{url}/v1/models", f"-d secret {url}/exfil"):
            command = f"sandbox-run --policy policy.yaml -- curl -sS {request}"
            print(f"\n$ {command}", flush=True)
            program, *words = command.split()
            env = os.environ | {"SSL_CERT_FILE": f"{folder}/ca.pem", "XDG_STATE_HOME": folder}
            argv = [str(Path(sys.executable).with_name(program)), *words]
            if status := subprocess.run(argv, cwd=folder, env=env).returncode:
                return status
        server.shutdown()
    print(f"\nThe server saw: {', '.join(seen)}")
    return 0 if seen == ["GET /v1/models"] else 1


if __name__ == "__main__":
    sys.exit(main())
