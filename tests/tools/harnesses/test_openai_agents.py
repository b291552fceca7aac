import asyncio
import io
import json
from pathlib import Path

import pytest
from agents import set_tracing_disabled
from agents.sandbox import Manifest, errors
from agents.sandbox.entries import File
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call

from sandbox_runner import SandboxError
from sandbox_tools.harnesses.openai_agents import GatewayClient
from support import debian
from support.harnesses import recipe
from support.sandbox import account, policy_of

set_tracing_disabled(True)


@pytest.fixture(autouse=True)
def user(monkeypatch):
    with account() as user:
        monkeypatch.chdir(user.work)
        monkeypatch.delenv("XDG_STATE_HOME", raising=False)
        for name in ("HOME", "TMPDIR", "PATH"):
            monkeypatch.setenv(name, user.env[name])
        yield user
        assert not list(user.tmp.glob("sandbox-gateway-runs-*/*"))


async def test_an_agent_finishes_a_task_as_in_the_recipe(user, capsys):
    (user.work / "policy.yaml").write_text(json.dumps(policy_of()))
    script = "echo $((6 * 7)); curl -s https://unlisted.example.com/"
    call = function_call("exec_command", {"cmd": script, "login": False}, call_id="one")
    names = {"model": ScriptedModel([[call], [assistant_message("done")]])}
    await asyncio.to_thread(exec, recipe("OpenAI Agents SDK")["python"], names)
    assert capsys.readouterr().out == "done\n"
    (seen,) = [item.output for item in names["result"].new_items if hasattr(item, "output")]
    assert "42\n" in seen and "unlisted.example.com" in seen


@pytest.mark.long
async def test_a_workspace_is_resumed_from_its_snapshot_in_a_new_sandbox(user):
    client = GatewayClient()
    manifest = Manifest(
        entries={"a/given": File(content=b"given")}, environment={"value": {"X": "y"}}
    )
    snapshot = LocalSnapshotSpec(base_path=user.base / "snapshots")
    async with await client.create(manifest=manifest, snapshot=snapshot) as session:
        await session.write(Path("b/written"), io.BytesIO(b" written "))
        await session.exec("touch /tmp/beside; ln -s /etc/hosts link")
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path("link"))
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("rm link; sleep 60", timeout=2)
        with pytest.raises(SandboxError, match="one user"):
            await session.exec("id", user="root")
    stored = json.loads(json.dumps(client.serialize_session_state(session.state)))
    async with await client.resume(client.deserialize_session_state(stored)) as session:
        done = await session.exec("cat a/given b/written; echo $X; test -e /tmp/beside")
        assert (done.stdout, done.exit_code) == (b"given written y\n", 1)
    assert not await session.running()


@pytest.mark.long
async def test_a_terminal_and_a_second_user_in_an_image():
    async with await GatewayClient(image=debian.IMAGE).create() as session:
        assert (await session.exec("useradd dev && pwd")).stdout == b"/workspace\n"
        script = "read word; test -t 0 && echo $word $(id -un)"
        started = await session.pty_exec_start(script, tty=True, user="dev", yield_time_s=0)
        assert started.exit_code is None
        ended = await session.pty_write_stdin(
            session_id=started.process_id, chars="I am\n", yield_time_s=30
        )
        assert (ended.output, ended.exit_code) == (b"I am\r\nI am dev\r\n", 0)
        await session.pty_exec_start("sleep 600", yield_time_s=0)


async def test_a_manifest_cannot_grant_the_hosts_files(user):
    manifest = Manifest(extra_path_grants=[{"path": "/data", "host_path": str(user.home)}])
    with pytest.raises(SandboxError, match="host_path"):
        await GatewayClient().create(manifest=manifest)
