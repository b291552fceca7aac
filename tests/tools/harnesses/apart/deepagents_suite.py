"""deepagents' own suite. `test_other_harnesses` runs it in the harnesses' venv."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from sandbox_runner import Sandbox
from sandbox_tools.harnesses.deepagents import GatewayBackend


class TestGatewayBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        process = {"env": ["PATH=/tmp:/usr/bin"]}
        policy = {"filesystem": {"read": ["/usr"], "write": ["."]}, "process": process}
        with Sandbox({**policy, "network": {}, "inference": {}}) as sandbox:
            sandbox.run(["ln", "-s", "/usr/bin/python3", "/tmp/python"])  # The suite's name for it.
            yield GatewayBackend(sandbox)

    def test_globs_are_absolute_and_writes_replace(self, sandbox_backend):
        for text in ("first", "second"):
            assert sandbox_backend.write("/tmp/globbed/a1.txt", text).error is None
        assert sandbox_backend.execute("cat /tmp/globbed/*").output == "second"
        for pattern in ("*.txt", "a?.txt", "[ab]1.txt"):
            (found,) = sandbox_backend.glob(pattern, path="/tmp/globbed").matches
            assert found["path"] == "/tmp/globbed/a1.txt"

    def test_a_timeout_keeps_both_streams_in_order(self, sandbox_backend):
        done = sandbox_backend.execute("echo a; echo b >&2; echo c; sleep 60", timeout=2)
        assert done.output == "a\nb\nc\n\nThe command timed out after 2 seconds."
        assert done.exit_code == 124
