from typing import get_args

import pytest

from sandbox_gateway.inspect.environment import placeholder, sandbox_env
from sandbox_policy import PolicyError
from sandbox_policy.sealed import Api
from sandbox_tools.harnesses.policies import like_a_container, task_policy, without_keys

FILE = """\
filesystem: {read: [data]}
network:
  credentials: [{env: INSIDE, key: {env: TOKEN}, for: api.example.com/}]
process:
  limits: {memory: 1GiB}
inference:
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "policy.yaml").write_text("\ufeff" + FILE, newline="\r\n")
    return tmp_path / "policy.yaml"


def test_a_task_fills_in_only_what_the_file_leaves_open(file):
    container = like_a_container("/images/a:v1", memory="8GiB", pids=77, cpu=None)
    policy = task_policy(file, container)
    assert (policy.filesystem.image, policy.process.root) == ("/images/a:v1", True)
    assert (policy.process.limits.memory, policy.process.limits.pids) == (1 << 30, 77)
    assert policy.filesystem.read == (str(file.parent / "data"),)
    bare = task_policy(None, container)
    assert bare.process.limits.memory == 8 << 30
    assert not (bare.filesystem.read or bare.filesystem.write or bare.network.rules)


@pytest.mark.parametrize("wrong", ["{memory: much}", "[1]"])
def test_a_mistake_is_still_shown_on_its_line(file, wrong):
    file.write_text(FILE.replace("{memory: 1GiB}", wrong))
    with pytest.raises(PolicyError, match="policy.yaml:5"):
        task_policy(file, like_a_container("/images/a"))


def test_a_key_is_withheld_under_any_name(file, monkeypatch):
    monkeypatch.setenv("TOKEN", "real")
    env = {"TOKEN": "another", "INSIDE": "other", "ALIAS": "real", "PLAIN": "kept"}
    assert without_keys(env, task_policy(file)) == {"PLAIN": "kept"}
    assert without_keys(env, task_policy(None)) == env


@pytest.mark.parametrize("api", get_args(Api))
def test_a_backend_keeps_its_placeholder_wherever_its_key_comes_from(file, api):
    url = "https://api.example.com/v1/projects/p/locations/l"
    backend = f"{{api: {api}, url: '{url}', models: [m], key: {{file: key}}}}"
    file.write_text(f"{FILE}  backends: [{backend}]\n")
    inside = sandbox_env(policy := task_policy(file))
    kept = without_keys(dict.fromkeys(inside, "real"), policy)
    assert kept.keys() == {name for name, value in inside.items() if value != placeholder(name)}
