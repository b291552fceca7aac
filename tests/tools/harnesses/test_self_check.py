"""Inspect's own conformance checks."""

import json

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandbox_tools.harnesses.inspect_ai import GatewaySandbox
from support import debian
from support.sandbox import policy_of

NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
NEED_NOT_ROOT = {  # Root reads and writes a file whatever its mode, here as anywhere.
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
}


@pytest.fixture(params=["one user", pytest.param("root", marks=pytest.mark.long)])
async def sandbox_env(request, tmp_path):
    policy = None
    if request.param == "root":
        policy = tmp_path / "policy.yaml"
        files = {"read": [], "write": [], "image": debian.IMAGE}
        policy.write_text(json.dumps(policy_of({"filesystem": files, "process": {"user": "root"}})))
        if request.node.originalname in NEED_NOT_ROOT:
            request.applymarker(
                pytest.mark.xfail(reason="root", raises=AssertionError, strict=True)
            )
    elif request.node.originalname in NEED_A_SECOND_USER:
        refused = SandboxUserUnsupportedError
        request.applymarker(pytest.mark.xfail(reason="one user only", raises=refused, strict=True))
    environments = await GatewaySandbox.sample_init("check", policy and str(policy), {})
    yield environments["default"]
    await GatewaySandbox.sample_cleanup("check", None, environments, False)
