"""Real clients in a live sandbox and outside it, against one HTTPS server on loopback."""

import base64
import contextlib
import gzip
import http.server
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from sandbox_certs.authority import Authority
from sandbox_runner import Sandbox
from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import BenchError, Figures
from sandbox_tools.bench.sandboxes import median_of, run_to_end, shared_gateway

_PACKAGES, _FILES = 20, 50  # Of about 20 KiB each. The repository has the same files.
_POLICY = """\
filesystem: {{read: [/usr, "{folder}/bin"], write: [.]}}
network: {{rules: ["GET,HEAD,POST localhost:{port} -> allow"]}}
process: {{}}
inference: {{}}
"""


def measure_clients(figures: Figures, rounds: int) -> None:
    uv = shutil.which("uv", path=os.path.dirname(sys.executable)) or lab.find_program("uv")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        for name in ("work", "bin", "home"):
            (folder / name).mkdir()
        work, ca = folder / "work", str(folder / "ca.pem")
        env = {"PATH": os.defpath, "HOME": str(folder / "home")}
        env |= {"SSL_CERT_FILE": ca, "GIT_SSL_CAINFO": ca}
        port = stack.enter_context(_server(folder))
        _make_packages(folder)
        commands = {}
        if uv and (python := shutil.which("python3", path=os.defpath)):
            commands["uv pip install"] = [
                *(shutil.copy(uv, f"{folder}/bin/uv"), "pip", "install", "--quiet", "--no-config"),
                *(f"--python={python}", "--target=out/site", "--cache-dir=out/cache"),
                f"--index-url=https://localhost:{port}/simple",
                *(f"package{number}" for number in range(_PACKAGES)),
            ]
        else:
            figures.skipped["uv pip install"] = "it needs uv, and a python3 of the system's"
        if shutil.which("git", path=os.defpath):
            _make_repository(folder / "source", env)
            commands["git clone"] = ["git", "clone", "-q", f"https://localhost:{port}/r.git", "out"]
        else:
            figures.skipped["git clone"] = "git is not installed"

        (policy := folder / "policy.yaml").write_text(_POLICY.format(folder=folder, port=port))
        address = stack.enter_context(shared_gateway(folder, {"SSL_CERT_FILE": ca}))
        sandbox = stack.enter_context(Sandbox(policy, workdir=work, gateway=address))
        for _ in range(rounds):
            for name, argv in commands.items():
                for where, run in (
                    ("inside", partial(_run_inside, sandbox, name, argv)),
                    ("outside", partial(run_to_end, name, argv, work, env)),
                ):
                    taken = median_of(partial(_afresh, run, work / "out"), times=1)
                    figures.add("clients", f"{name}, {where}", {"wall time, ms": taken})


def _run_inside(sandbox: Sandbox, name: str, argv: list[str]) -> None:
    if (done := sandbox.run(argv)).returncode:
        raise BenchError(f"`{name}` failed inside: {done.stderr.decode(errors='replace')[-400:]}")


def _afresh(run: Callable[[], None], out: Path) -> float:
    start = time.perf_counter()
    run()
    taken = time.perf_counter() - start
    shutil.rmtree(out)
    return taken


def _make_packages(folder: Path) -> None:
    chance = random.Random(0)
    for name in (f"package{number}" for number in range(_PACKAGES)):
        (source := folder / "source" / name).mkdir(parents=True)
        (index := folder / "served/simple" / name).mkdir(parents=True)
        with zipfile.ZipFile(index / f"{name}-1-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as it:
            for number in range(_FILES):
                (file := source / f"m{number}.py").write_bytes(
                    base64.encodebytes(chance.randbytes(3 << 10)) * 5
                )
                it.write(file, f"{name}/{file.name}")
            info = f"{name}-1.dist-info"
            it.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            it.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            it.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in it.namelist()))


def _make_repository(source: Path, env: dict[str, str]) -> None:
    commit = ["-c", "user.name=bench", "-c", "user.email=bench@localhost", "commit", "-qm", "first"]
    for words in (["init"], ["add", "-A"], commit, ["repack", "-adq"]):
        run_to_end("git", ["git", *words], source, env)


@contextlib.contextmanager
def _server(folder: Path) -> Iterator[int]:
    """The files of `served`, whose listings are a package index, and git's smart protocol."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            if self.path.startswith("/r.git/"):
                head = b"001e# service=git-upload-pack\n0000"
                self.upload_pack("advertisement", head, b"", "--advertise-refs")
            else:
                super().do_GET()

        def do_POST(self) -> None:
            wanted = self.rfile.read(int(self.headers["Content-Length"]))
            packed = self.headers["Content-Encoding"] == "gzip"
            self.upload_pack("result", b"", gzip.decompress(wanted) if packed else wanted)

        def upload_pack(self, kind: str, head: bytes, wanted: bytes, *flags: str) -> None:
            argv = ["git", "upload-pack", "--stateless-rpc", *flags, f"{folder}/source"]
            body = head + subprocess.check_output(argv, input=wanted, env={"PATH": os.defpath})
            self.send_response(200)
            self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_: object) -> None:
            """A client hung up. One that lacks something fails, and says so."""

    authority = Authority.ephemeral()
    (folder / "ca.pem").write_bytes(authority.ca_pem)
    tls = authority.new_context(["localhost"], ("http/1.1",))
    with Server(("127.0.0.1", 0), partial(Handler, directory=f"{folder}/served")) as server:
        server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
