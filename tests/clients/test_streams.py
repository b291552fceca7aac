import os
import pwd
import shutil
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from websockets.sync.server import serve

GRPC = """
import grpc, queue, sys
channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())
outbox = queue.Queue()
call = channel.stream_stream("/test.Echo/Chat")(iter(outbox.get, None), timeout=60)
for word in (b"one", b"two"):  # Each waits for its echo, so nothing may be buffered.
    outbox.put(word)
    print(next(call).decode())
outbox.put(None)
print(list(call), dict(call.trailing_metadata())["count"])
try:
    channel.unary_unary("/test.Echo/Admin")(b"", timeout=60)
except grpc.RpcError as error:
    print(error.code().name)
"""
WEBSOCKET = """
import sys
from websockets.sync.client import connect
with connect(sys.argv[1]) as socket:
    socket.send("ping")
    print(socket.recv(), socket.recv())
"""
NODE_WEBSOCKET = """
const socket = new WebSocket(process.argv[1]);
socket.onopen = () => socket.send("ping");
socket.onmessage = ({data}) => { console.log(data); if (data == "ping") socket.close(); };
"""


def test_a_grpc_stream_with_trailers_and_a_decision_for_each_call(lab):
    def chat(requests, context):
        count = 0
        for count, request in enumerate(requests, 1):  # noqa: B007
            yield request.upper()
        context.set_trailing_metadata([("count", str(count))])

    calls = {
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Admin": grpc.unary_unary_rpc_method_handler(lambda request, context: b"done"),
    }
    handlers = [grpc.method_handlers_generic_handler("test.Echo", calls)]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    cert, key = lab.origin.upstreams.certificate("rpc.example.com")
    credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
    target = f"rpc.example.com:{server.add_secure_port('127.0.0.1:0', credentials)}"
    server.start()
    try:
        lab.allow("POST", f"{target}/test.Echo/Chat")
        assert lab.output(lab.python(), "-c", GRPC, target) == "ONE\nTWO\n[] 2\nPERMISSION_DENIED\n"
    finally:
        server.stop(0).wait()
    assert lab.refused() == [f"https://{target}/test.Echo/Admin"]


@pytest.mark.parametrize("client", ["python", "node"])
def test_a_websocket_echo_needs_a_rule_that_names_ws(lab, client):
    def echo(socket):
        socket.send("hello")
        for message in socket:
            socket.send(message)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*lab.origin.upstreams.certificate("live.example.com"))
    with serve(echo, "127.0.0.1", 0, ssl=context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        target = f"live.example.com:{server.socket.getsockname()[1]}/live"
        command = [lab.python(), "-c", WEBSOCKET, f"wss://{target}"]
        if client == "node":
            command = [lab.program("node24"), "-e", NODE_WEBSOCKET, f"wss://{target}"]
        lab.allow("ANY", target)
        assert lab.run(*command).stdout == "" and len(lab.refused()) == 1
        lab.allow("WS", target)
        assert lab.output(*command).split() == ["hello", "ping"]


@pytest.fixture
def tcp_server():
    """Starts a server that calls `handle(socket)` for each connection, and gives its port."""
    servers = []

    def start(handle):
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda sock, *_: handle(sock))
        server.daemon_threads = True
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server.server_address[1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_plain_socket_passes_through_a_tunnel_and_is_audited(lab, tcp_server):
    port = tcp_server(lambda sock: sock.sendall(sock.makefile("rb").read()))
    script = f"""if True:
        import socket
        sock = socket.create_connection(("api.example.com", {port}))
        sock.sendall(b"echo")
        sock.shutdown(socket.SHUT_WR)
        print(sock.makefile().read())
    """
    assert "gaierror" in lab.run("python3", "-c", script).stderr
    lab.network["tunnels"] = [f"api.example.com:{port}"]
    assert lab.output("python3", "-c", script) == "echo\n"
    assert any(e["kind"] == "tunnel" and e["decision"] == "allow" for e in lab.user.events())


def test_git_over_ssh_passes_through_a_tunnel(lab, tcp_server, tmp_path):
    for key in (tmp_path / "host", lab.work / "key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    shutil.copy(lab.work / "key.pub", tmp_path / "authorized")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", tmp_path]
    subprocess.run([*git, "init", "-q", "-b", "main"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    settings = {
        "AuthorizedKeysFile": tmp_path / "authorized",
        "ForceCommand": f"git-upload-pack {tmp_path}",
        "AuthenticationMethods": "publickey",
        "DisableForwarding": "yes",
        "PermitUserRC": "no",
        "StrictModes": "no",
    }
    sshd = [shutil.which("sshd", path="/usr/sbin"), "-ief", os.devnull, "-h", tmp_path / "host"]
    sshd += [f"-o{name}={value}" for name, value in settings.items()]
    if os.geteuid() == 0:  # Then sshd wants this folder, which only its service makes.
        sshd = [
            "unshare",
            "-m",
            "sh",
            "-c",
            'mount -t tmpfs - /run; mkdir /run/sshd; "$@"',
            "-",
            *sshd,
        ]
    port = tcp_server(lambda sock: subprocess.run(sshd, stdin=sock, stdout=sock))
    (lab.work / "hosts").write_text(
        f"[git.example.com]:{port} {(tmp_path / 'host.pub').read_text()}"
    )

    lab.network["tunnels"] = [f"git.example.com:{port}"]
    ssh = "core.sshCommand=ssh -i key -o UserKnownHostsFile=hosts"
    remote = f"ssh://{pwd.getpwuid(os.geteuid()).pw_name}@git.example.com:{port}/o/r"
    assert "refs/heads/main" in lab.output("git", "-c", ssh, "ls-remote", remote)
    assert not lab.refused()


def test_ssh_without_a_tunnel_fails_at_once_and_the_event_names_https(lab):
    lab.allow("GET", "git.example.com/o/r.git")
    done = lab.run("git", "ls-remote", "git@git.example.com:o/r")
    assert "port 22: Connection refused" in done.stderr
    (event,) = lab.user.violations()
    assert "https://git.example.com/" in event["reason"] and event["reason"] in done.stderr
    assert event["hint"] == "tunnels: [git.example.com:22]"
