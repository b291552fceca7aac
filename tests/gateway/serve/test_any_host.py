"""The test runs this file in a network namespace of its own, which has no way out."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandbox_gateway.link.approvals import query
from support.gateway import Gateway, policy, until
from support.origin import Origin
from support.sandbox import CHECKOUT


def test_one_yes_covers_one_public_host(tmp_path):
    script = 'ip link set lo up && exec "$@"'
    argv = ["unshare", "-rn", "sh", "-c", script, "-", sys.executable, __file__, tmp_path]
    env = os.environ | {"PYTHONPATH": str(CHECKOUT / "tests")}
    subprocess.run(argv, env=env, check=True, timeout=120)


def answer(approve):
    (request,) = until(lambda: query("list"))
    query("answer", approval=request["approval"], approve=approve)


def play(folder):
    # The origin plays a parent proxy, since no address in here is a public one.
    with Origin(folder, ["near.test"], tls=False) as parent, ThreadPoolExecutor(24) as pool:
        parent.upstreams.add("a.test", "b.a.test", address="1.2.3.4")
        env = parent.env | {"http_proxy": parent.url(host="127.0.0.1")}
        env |= {"no_proxy": "", "NO_PROXY": ""}
        with Gateway(folder, policy(["GET http://*/ for=30m -> ask"]), env=env) as gateway:

            def get(host):
                return pool.submit(gateway.request, "GET", f"http://{host}/x")

            replies = [get("a.test") for _ in range(20)]  # More than may wait singly.
            until(lambda: query("list"))
            assert get("localhost").result().status == get("10.0.0.1").result().status == 403
            assert not parent.connections
            answer(True)
            assert {reply.result().status for reply in [*replies, get("a.test")]} == {200}

            other = get("b.a.test")
            answer(False)
            near = get("near.test")
            answer(True)
            assert other.result().status == near.result().status == 403
            assert b"`*` does not cover" in near.result().body
    assert [seen.path for seen in parent.seen] == ["http://a.test/x"] * 21
    (event,) = gateway.events(kind="approval", host="a.test")
    assert event["rule"] == "GET http://*/ for=30m -> ask"


if __name__ == "__main__":
    play(Path(sys.argv[1]))
