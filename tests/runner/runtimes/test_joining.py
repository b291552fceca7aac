"""`sandbox-gateway exec` and `stop` work under every runtime."""

import pytest

from support.sandbox import SANDBOX_GATEWAY, account
from support.window import Window


@pytest.mark.long
def test_a_sandbox_is_joined_and_stopped(runtime):
    with account() as user:
        user.env |= runtime.env
        run = user.start("sh", "-c", "echo up; exec sleep 300", policy=runtime.policy())
        assert run.stdout.readline() == "up\n", run.stderr.read()
        sandbox = user.events()[-1]["sandbox"]
        joined = SANDBOX_GATEWAY, "exec", sandbox, "--"
        assert user.host(*joined, "cat", input="typed").stdout == "typed"
        with Window(user, *joined, "stty", "size") as window:
            window.expect("24 100")
            assert window.process.wait(60) == 0
        assert user.host(SANDBOX_GATEWAY, "stop", sandbox).returncode == 0
        assert run.wait(60) == 143
