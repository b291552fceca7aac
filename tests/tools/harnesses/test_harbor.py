"""The real Harbor, as the recipe has it, with images that buildah builds from a local base."""

import json

import pytest

from support import debian, harbor_tasks
from support.harbor_tasks import TASKS, Task
from support.harnesses import offline, recipe
from support.sandbox import account

pytestmark = [pytest.mark.long, pytest.mark.timeout(2000)]

MIRROR = """
python -m http.server --bind 127.0.0.1 --directory "$1" 80 >/dev/null 2>&1 &
trap "kill $!" EXIT
"""


@pytest.fixture(scope="module")
def user():
    with account() as user:
        storage = user.base / "storage.conf"
        places = f'graphroot = "{user.base}/layers"\nrunroot = "{user.base}/running"'
        storage.write_text(f'[storage]\ndriver = "overlay"\n{places}\n')
        user.env |= {
            "CONTAINERS_STORAGE_CONF": str(storage),
            "BUILDAH_ISOLATION": "chroot",
            "EXAMPLE_TOKEN": "the-real-key-0123456789",
        }
        done = offline(user, 'buildah tag $(buildah pull -q "oci:$1") localhost/base', debian.IMAGE)
        assert done.returncode == 0, done.stderr
        policy = recipe("Harbor")["yaml"].replace("mirror.example.com", "localhost")
        (user.work / "policy.yaml").write_text(policy)
        yield user


def run(user, name, tasks, agent="oracle", policy=True):
    """Each task's reward, or the text of its failure."""
    for each, task in tasks.items():
        harbor_tasks.write(user.work / name / each, task)
    command = recipe("Harbor")["sh"].strip().replace("oracle", agent).replace("tasks", name)
    if not policy:
        command = command.replace("--ek policy=policy.yaml", "")
    done = offline(user, f"{MIRROR}{command} --yes --job-name {name}", debian.MIRROR, timeout=1900)
    found = {}
    for path in (user.work / "jobs" / name).glob("*/result.json"):
        trial = json.loads(path.read_text())
        failure, verdict = trial["exception_info"], trial["verifier_result"]
        found[trial["task_name"]] = (
            failure["exception_message"] if failure else verdict["rewards"]["reward"]
        )
    assert not list(user.tmp.glob("sandbox-gateway-runs-*/*"))
    return found or done.stdout + done.stderr


def logs(user, name):
    paths = (user.work / "jobs" / name).glob("*/[av]*/*.txt")
    return "\n".join(f"{path}: {path.read_text()[-600:]}" for path in sorted(paths))


def test_the_oracle_solves_every_task(user):
    assert run(user, "solved", TASKS) == dict.fromkeys(TASKS, 1), logs(user, "solved")
    job = user.work / "jobs/solved"
    assert next(job.glob("sum-*/artifacts/**/total")).read_text() == "42\n"
    assert "nginx" in next(job.glob("serve-*/sandbox-gateway.jsonl")).read_text()


def test_an_agent_that_does_nothing_solves_none(user):
    assert run(user, "idle", TASKS, "nop") == dict.fromkeys(TASKS, 0)


def test_a_tasks_own_hosts_are_opened_only_without_a_policy(user):
    def task(host):
        settings = f'[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{host}"]'
        return Task("Update.", "apt-get update", "apt-cache show tmux", settings=settings)

    tasks = {"listed": task("localhost"), "unlisted": task("*.example.com")}
    assert run(user, "hosts", tasks, policy=False) == {"listed": 1, "unlisted": 0}
    assert "allowed_hosts" in run(user, "both", {"listed": tasks["listed"]})["listed"]


@pytest.mark.parametrize(
    ("task", "named"),
    [
        (Task("", "", "", files={"docker-compose.yaml": "services: {}"}), "docker-compose.yaml"),
        (Task("", "", "", settings="[environment]\ngpus = 1"), "GPU"),
        (Task("", "", "", "FROM localhost/base\nRUN echo broken step; false"), "broken step"),
    ],
    ids=["compose", "gpu", "build"],
)
def test_what_cannot_be_done_is_named(user, request, task, named):
    assert named in str(run(user, request.node.callspec.id, {"one": task}))
    written = (user.work / "jobs" / request.node.callspec.id).rglob("*.log")
    assert not any("AttributeError" in path.read_text() for path in written)
    left = offline(user, "buildah containers --quiet")
    assert (left.returncode, left.stdout) == (0, "")
