"""deepagents and mini-swe-agent, as the recipe has them, against scripted models."""

import json
import re
from pathlib import Path

import pytest

from support import debian, harnesses
from support.harnesses import offline, recipe
from support.sandbox import BIN, CHECKOUT, account, policy_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(1000)]

# These ask the opposite of what deepagents' `BaseSandbox`, whose methods they are, now documents.
# Its `write` replaces a file. Its `glob` gives absolute paths of files, as its deny rules need.
OUTDATED = {
    "test_write_existing_file_fails",
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
}
SCRIPTED_CHAT = """
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_, **__):
        return self

def call(name, **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}])

steps = [
    call("write_file", file_path="/tmp/job.py", content="print(6 * 7)"),
    call("execute", command="python3 /tmp/job.py >answer; curl https://unlisted.example.com >no"),
]
model = Scripted(messages=iter([*steps, AIMessage("done")]))
"""


@pytest.fixture
def user():
    with account() as user:
        (user.work / "policy.yaml").write_text(json.dumps(policy_of()))
        yield user


def test_deepagents_own_suite_passes(user):
    suite = Path(__file__).parent / "apart/deepagents_suite.py"
    flags = "-q -c /dev/null --noconftest -p no:cacheprovider -o asyncio_mode=auto"
    done = offline(user, f'pytest {flags} "$1"', suite)
    failed = set(re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE))
    assert failed == OUTDATED, done.stdout
    assert re.match(r"7 failed, 81 passed(, \d+ warnings)? in", done.stdout.splitlines()[-1])


def test_a_deep_agent_finishes_a_task(user):
    done = offline(user, 'python -c "$1"', SCRIPTED_CHAT + recipe("deepagents")["python"])
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert (user.work / "answer").read_text() == "42\n"
    assert "unlisted.example.com" in (user.work / "no").read_text()


@pytest.mark.parametrize("image", [None, debian.IMAGE])
def test_mini_swe_agent_finishes_a_task(user, image):
    commands = [
        "echo $((6 * 7)) $PAGER >/tmp/answer; echo odd >&2; exit 3",
        "echo slow; sleep 60",
        "useradd dev 2>/dev/null && id -un dev >>/tmp/answer",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat /tmp/answer",
    ]
    outputs = [
        {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
        for command in commands
    ]
    settings = {
        "model": {"model_class": "deterministic", "model_name": "m", "outputs": outputs},
        "agent": {"agent_class": "default", "cost_limit": 0},
        "environment": {"timeout": 10, "image": image},
    }
    (user.work / "scripted.yaml").write_text(json.dumps(settings))
    if image:
        (user.work / "policy.yaml").write_text(json.dumps({**policy_of(), "filesystem": {}}))
    done = offline(user, recipe("mini-swe-agent")["sh"].strip() + " -c scripted.yaml -o run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    run = json.loads((user.work / "run.json").read_text())
    assert run["info"]["submission"] == "42 cat\n" + "dev\n" * bool(image)
    failed, slow = (run["messages"][number]["content"] for number in (3, 5))
    assert "odd" in failed and '"returncode": 3' in failed
    assert "slow" in slow and "timed out" in slow
    assert not list(user.tmp.glob("sandbox-gateway-runs-*/*"))


def test_the_adapters_have_the_types_of_the_real_packages(user):
    """The usual run of mypy has none of those packages."""
    folder = CHECKOUT / "tools/sandbox_tools/harnesses"
    adapters = [folder / f"{name}.py" for name in ("deepagents", "mini_swe_agent")]
    flags = ["--python-executable", harnesses.BIN / "python", "--python-version=3.13"]
    flags += ["--follow-imports=silent", "--cache-dir=/dev/null"]
    done = user.host(BIN / "mypy", *flags, *adapters, cwd=CHECKOUT, timeout=900)
    assert done.returncode == 0, done.stdout
