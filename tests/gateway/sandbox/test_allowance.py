from types import SimpleNamespace

import pytest

from sandbox_gateway.sandbox.allowance import Allowance


@pytest.mark.parametrize("idle", [0, 7200])
def test_the_burst_is_granted_once_however_long_the_sandbox_was_idle(idle, monkeypatch):
    now = 0.0
    loop = SimpleNamespace(time=lambda: now, call_soon=lambda _: None)
    monkeypatch.setattr("asyncio.get_running_loop", lambda: loop)
    allowance = Allowance(52_000, lambda *_: None)
    now += idle
    for _ in range(100):
        allowance.spend({"decision": "allow"})  # 520 bytes.
    assert not allowance.wait()
    allowance.spend({"decision": "allow"})
    assert allowance.wait() == pytest.approx(36)
    now += 37
    assert not allowance.wait()
