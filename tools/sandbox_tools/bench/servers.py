"""The origin and the proxies. Each proxy verifies the origin, applies the same rules and logs."""

import contextlib
import ssl
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sandbox_certs.authority import Authority
from sandbox_policy.sealed import KIB, MIB
from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import BenchError
from sandbox_tools.bench.load import Target
from sandbox_tools.bench.rules import policy_text

SMALL, BULK, FORBIDDEN = "/v1/models", "/v1/bulk", "/exfil"
BULK_MIB = 16
_BODIES = {SMALL: KIB, BULK: BULK_MIB * MIB, FORBIDDEN: 1}
_CERTGEN = ("/usr/lib/squid/security_file_certgen", "/usr/lib64/squid/security_file_certgen")

_NGINX = """\
daemon off; master_process off; pid pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
  scgi_temp_path .; keepalive_requests 100000000;
  upstream origin {{ server 127.0.0.1:{origin}; keepalive 64; keepalive_requests 100000000; }}
  server {{
    listen 127.0.0.1:{port} ssl http2; ssl_protocols TLSv1.3; ssl_ecdh_curve prime256v1;
    ssl_certificate ../leaf.pem; ssl_certificate_key ../leaf.pem;
    {body}
  }}
}}
"""
_NGINX_PROXY = """\
access_log access.log combined buffer=64k;
location / { return 403; }
location /v1/ {
  proxy_pass https://origin; proxy_http_version 1.1; proxy_set_header Connection "";
  proxy_ssl_verify on; proxy_ssl_name localhost; proxy_ssl_trusted_certificate ../ca.pem;
  proxy_ssl_protocols TLSv1.3; proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 4 64k;
  client_max_body_size 0; client_body_buffer_size 64k; proxy_request_buffering off;
}
"""
_SQUID = """\
http_port 127.0.0.1:{port} ssl-bump tls-cert={dir}/ca.pem tls-key={dir}/ca.key
sslcrtd_program {certgen} -s {dir}/certs -M 4MB
sslcrtd_children 1
tls_outgoing_options cafile={dir}/ca.pem
acl hello at_step SslBump1
ssl_bump peek hello
ssl_bump bump all
acl origin dstdomain -n localhost
acl reading method GET HEAD
acl api urlpath_regex ^/v1(/|$)
http_access allow CONNECT origin
http_access allow reading origin api
http_access deny all
cache deny all
access_log stdio:{dir}/access.log buffer-size=64KB
cache_log {dir}/cache.log
hosts_file {dir}/hosts
dns_nameservers 127.0.0.1
visible_hostname localhost
pid_filename none
pinger_enable off
max_filedescriptors 4096
"""
_MITM_RULES = """\
from mitmproxy import http

def requestheaders(flow):
    request = flow.request
    if not (request.host == "localhost" and request.method in ("GET", "HEAD")
            and request.path_components[:1] == ("v1",)):
        flow.response = http.Response.make(403)
"""


class Proxy(NamedTuple):
    pid: int
    target: Target


class Servers:
    """Each method starts one, to be stopped with `stack`, or raises FileNotFoundError."""

    def __init__(self, stack: contextlib.ExitStack, folder: Path) -> None:
        self._stack, self._folder = stack, folder
        self._proxy_cores, self.other_cores = lab.split_cores()
        self._authority = Authority.create(folder)
        (folder / "leaf.pem").write_bytes(b"".join(self._authority.issue(["localhost"])))
        self._trust = ssl.create_default_context(cafile=folder / "ca.pem")
        # One key exchange for all, whatever the host prefers: P-384 would drown every other cost.
        self._trust.set_ecdh_curve("prime256v1")
        self._origin = lab.free_port()

    def origin(self) -> Target:
        folder = self._subfolder("origin")
        for path, size in _BODIES.items():
            (folder / path[1:]).parent.mkdir(exist_ok=True)
            (folder / path[1:]).write_bytes(bytes(size))
        body = f"access_log off; root {folder}; open_file_cache max=16;"
        argv = self._nginx(folder, self._origin, body)
        self._stack.enter_context(lab.server(argv, folder, self._origin, self.other_cores))
        return self._target(self._origin, tunnel=False)

    def gateway(self, name: str, rules: Sequence[str], key: str = "") -> Proxy:
        """`key` is one more line of the policy's `network`."""
        own = f"GET,HEAD localhost:{self._origin}/v1 -> allow"
        return self.gateway_under(name, f"{policy_text([*rules, own])}  {key}\n", {})

    def gateway_under(self, name: str, policy: str, keys: dict[str, str]) -> Proxy:
        folder, port = self._subfolder(name), lab.free_port()
        (folder / "policy.yaml").write_text(policy)
        argv = [
            *(sys.executable, "-I", "-m", "sandbox_gateway", "serve", "--policy=policy.yaml"),
            *(f"--listen=127.0.0.1:{port}", f"--ca-dir={self._folder}", "--audit-log=access.log"),
            f"--socket={self._folder}/{port}.sock",
        ]
        env = {"SSL_CERT_FILE": str(self._folder / "ca.pem"), "XDG_RUNTIME_DIR": str(folder)}
        env["XDG_STATE_HOME"] = str(folder)
        return self._proxy(lab.server(argv, folder, port, self._proxy_cores, env | keys), port)

    def nginx(self) -> Proxy:
        folder, port = self._subfolder("nginx"), lab.free_port()
        server = lab.server(
            self._nginx(folder, port, _NGINX_PROXY), folder, port, self._proxy_cores
        )
        return self._proxy(server, port, tunnel=False)

    def squid(self) -> Proxy:
        program = _need("squid", "squid-openssl")
        certgen = next(filter(lab.find_program, _CERTGEN), None)
        if certgen is None:
            raise FileNotFoundError("this Squid cannot bump TLS: install squid-openssl")
        folder, port = self._subfolder("squid"), lab.free_port()
        (folder / "ca.pem").write_bytes(self._authority.ca_pem)
        (folder / "ca.key").write_bytes(self._authority.key_file())
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "squid.conf").write_text(_SQUID.format(port=port, dir=folder, certgen=certgen))
        made = subprocess.run(
            [certgen, "-c", "-s", folder / "certs", "-M", "4MB"], capture_output=True
        )
        if made.returncode:
            raise BenchError(f"Squid's certificate store was not made: {made.stderr!r}")
        self._folder.chmod(0o711)  # Squid will not run as root.
        argv = [program, "-N", "-n", f"bench{port}", "-f", f"{folder}/squid.conf"]
        return self._proxy(lab.server(argv, folder, port, self._proxy_cores, drop_root=True), port)

    def mitmproxy(self) -> Proxy:
        program = _need("mitmdump", "mitmproxy")
        folder, port = self._subfolder("mitmproxy"), lab.free_port()
        (folder / "rules.py").write_text(_MITM_RULES)
        (folder / "mitmproxy-ca.pem").write_bytes(
            self._authority.key_file() + self._authority.ca_pem
        )
        settings = (
            f"confdir={folder}",
            f"ssl_verify_upstream_trusted_ca={self._folder}/ca.pem",
            "stream_large_bodies=64k",
        )
        argv = [program, "--listen-host=127.0.0.1", f"--listen-port={port}", "-s", "rules.py"]
        argv += [word for setting in settings for word in ("--set", setting)]
        return self._proxy(lab.server(argv, folder, port, self._proxy_cores), port)

    def _nginx(self, folder: Path, port: int, body: str) -> list[str]:
        program = _need("nginx", "nginx")
        (folder / "nginx.conf").write_text(_NGINX.format(origin=self._origin, port=port, body=body))
        return [program, "-e", "stderr", "-p", str(folder), "-c", "nginx.conf"]

    def _proxy(
        self, server: contextlib.AbstractContextManager[int], port: int, tunnel: bool = True
    ) -> Proxy:
        return Proxy(self._stack.enter_context(server), self._target(port, tunnel))

    def _target(self, port: int, tunnel: bool) -> Target:
        return Target(port, f"localhost:{self._origin}", self._trust, tunnel)

    def _subfolder(self, name: str) -> Path:
        (folder := self._folder / name).mkdir()
        return folder


def _need(program: str, package: str) -> str:
    if found := lab.find_program(program):
        return found
    raise FileNotFoundError(f"{program} is not on PATH: install {package}")
