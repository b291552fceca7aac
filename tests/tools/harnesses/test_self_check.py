"""Inspect's own conformance checks."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox_tools.harnesses.inspect_ai import GatewaySandbox

NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_A_SECOND_USER:
        refused = SandboxUserUnsupportedError
        request.applymarker(pytest.mark.xfail(reason="one user only", raises=refused, strict=True))
    environments = await GatewaySandbox.sample_init("check", None, {})
    yield environments["default"]
    await GatewaySandbox.sample_cleanup("check", None, environments, False)
