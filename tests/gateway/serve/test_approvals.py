import json
import os
import pty
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor

from sandbox_gateway.link.approvals import query
from support.gateway import COMMAND, PATIENCE, Gateway, cli, policy, until
from support.sandbox import account


def serve(tmp_path, origin, wait="60s"):
    text = policy([f"POST {origin.url('/deploy')} -> ask"], network={"limits": {"ask": wait}})
    return Gateway(tmp_path, text, env=origin.env)


def waiting(origin):
    return [request for request in query("list") if request["url"] == origin.url("/deploy")]


def test_an_answer_covers_one_request_and_nothing_leaves_before_it(tmp_path, origin):
    with serve(tmp_path, origin) as gateway, ThreadPoolExecutor() as pool:
        for action, status in (("approve", 200), ("deny", 403)):
            before = len(origin.seen)
            reply = pool.submit(gateway.request, "POST", origin.url("/deploy?x=1"), b"\x1b[2Jgo")
            key = until(lambda: waiting(origin))[0]["approval"]
            shown = cli("approvals", "show", key).stdout
            assert "/deploy?x=1" in shown and "| \\x1b[2Jgo" in shown
            assert len(origin.seen) == before and not reply.done()
            assert cli("approvals", action, key).returncode == 0
            assert reply.result().status == status
        assert cli("approvals", "approve", key).returncode == 1
    assert [seen.body for seen in origin.seen] == [b"\x1b[2Jgo"]
    assert len(gateway.events(kind="approval", uid=os.geteuid())) == 1
    assert gateway.events(decision="deny", approval=key)


def test_no_answer_is_a_refusal(tmp_path, origin):
    with serve(tmp_path, origin, "0.2s") as gateway:
        reply = gateway.request("POST", origin.url("/deploy"), b"go")
        assert reply.status == 403 and b"nobody approved" in reply.body
        assert not waiting(origin) and not origin.connections


def test_a_sandbox_cannot_bury_a_person_in_requests(tmp_path, origin):
    with serve(tmp_path, origin) as gateway, ThreadPoolExecutor(16) as pool:
        for _ in range(16):
            pool.submit(gateway.request, "POST", origin.url("/deploy"), b"go")
        until(lambda: len(waiting(origin)) == 16)
        assert gateway.request("POST", origin.url("/deploy"), b"go").status == 429
        for request in waiting(origin):
            query("answer", approval=request["approval"], approve=False)


def test_a_person_on_a_terminal_approves_what_a_sandbox_cannot(tmp_path, origin):
    script = f"""
        curl -s -o /dev/null -w '%{{http_code}}' -d go {origin.url("/deploy")} &
        read name
        python3 -c 'import socket, sys; socket.socket(1).connect("\\0" + sys.argv[1][1:])' $name
        echo tried
        wait
    """
    with account() as user:
        user.env |= origin.env
        rules = {"rules": [f"POST {origin.url('/deploy')} -> ask"], "private": ["127.0.0.0/8"]}
        before = desks()
        run = user.start("sh", "-c", script, policy={"network": rules}, stdin=subprocess.PIPE)
        (request,) = until(lambda: waiting(origin))
        run.stdin.write(f"{min(desks() - before)}\n")
        run.stdin.flush()
        assert run.stdout.readline() == "tried\n"
        listed = cli("approvals", "--json", "--sandbox", request["sandbox"]).stdout
        assert json.loads(listed)["body"] == "go"

        terminal, theirs = pty.openpty()
        command = [COMMAND, "approvals", "--sandbox", request["sandbox"]]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs) as person:
            try:
                screen = b""
                while b"[y/N]" not in screen:
                    assert select.select([terminal], [], [], PATIENCE)[0], screen
                    screen += os.read(terminal, 4096)
                os.write(terminal, b"y\n")
                stdout, stderr = run.communicate(timeout=PATIENCE)
            finally:
                person.kill()
                os.close(terminal)
                os.close(theirs)
    assert stdout == "200" and "ConnectionRefusedError" in stderr
    assert "sandbox-gateway approvals" in stderr


def desks():
    with open("/proc/net/unix") as table:
        return {line.split()[-1] for line in table if "@sandbox-gateway/approvals/" in line}
