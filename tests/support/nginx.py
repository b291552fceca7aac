"""Run nginx on a listening socket that the test made, so that no port has to be guessed."""

import os
import socket
import subprocess
from contextlib import contextmanager


@contextmanager
def nginx(folder, server, listen="", http=""):
    """Yields the port. `server` is the body of the one server block."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setblocking(False)
        port = listener.getsockname()[1]
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path {folder}/nginx-{kind};" for kind in kinds)
        config = folder / f"nginx-{port}.conf"
        user = "user root;" if os.geteuid() == 0 else ""  # Or it could not read the folder.
        config.write_text(
            f"daemon off; {user} pid {config}.pid; events {{}}\n"
            f"http {{ access_log off; {temporary} {http}\n"
            f"server {{ listen 127.0.0.1:{port} {listen}; {server} }} }}"
        )
        process = subprocess.Popen(
            ["nginx", "-e", f"{config}.log", "-c", config],
            env={"NGINX": f"{listener.fileno()};", "PATH": os.environ["PATH"] + ":/usr/sbin"},
            pass_fds=[listener.fileno()],
        )
    try:
        yield port
    finally:
        process.terminate()
        process.wait()
