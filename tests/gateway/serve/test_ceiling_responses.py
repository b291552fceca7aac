"""A ceiling's `on-violation` also holds for the violations that the run itself sees."""

import pytest

from support.gateway import Gateway, policy
from support.sandbox import account

SETNS = "import ctypes, time; ctypes.CDLL(None).setns(-1, 0); time.sleep(0.2)"


@pytest.mark.parametrize(("ceiling", "status"), [("log", 0), ("quarantine", 123)])
def test_a_refused_system_call_gets_the_ceilings_response(ceiling, status):
    with account() as user:
        text = policy(on_violation={"process": ceiling})
        with Gateway(user.base / "gateway", text) as gateway:
            done = user.run("python3", "-c", SETNS, flags=["--gateway", gateway.address])
        (event,) = user.violations()
    assert done.returncode == status, done.stderr
    assert (event["domain"], event.get("response", "log")) == ("process", ceiling)
