import pytest

from sandbox_policy import PolicyError, load_policy, parse_policy

BASE = """\
filesystem: {read: [/usr], absent: [.env]}
network:
  rules:
    - GET a.test/ -> allow
process:
  env: {CI: 1}
  limits: {memory: 1GiB, pids: 100}
inference:
on-violation: quarantine
"""
OWN = """\
extends: [shared/team.yaml]
filesystem: {write: [.]}
network:
  rules:
    - GET a.test/admin -> deny
process: {env: [TERM], limits: {pids: 200}}
on-violation: {network: log}
"""
FLAT = """\
filesystem: {read: [/usr], write: [.], absent: [.env]}
network: {rules: [GET a.test/admin -> deny, GET a.test/ -> allow]}
process: {env: [TERM, CI=1], limits: {memory: 1GiB, pids: 200}}
inference: {}
on-violation: {filesystem: quarantine, process: quarantine, inference: quarantine}
"""


@pytest.fixture
def load(tmp_path):
    def load(own=OWN, **bases):
        (tmp_path / "shared").mkdir(exist_ok=True)
        for name, text in ({"team": BASE} | bases).items():
            (tmp_path / f"shared/{name}.yaml").write_bytes(text.encode())
        (tmp_path / "own.yaml").write_text(own)
        return load_policy(tmp_path / "own.yaml", workdir="/project")

    return load


@pytest.mark.parametrize("base", [BASE, "\ufeff" + BASE.replace("\n", "\r\n\r\n")])
def test_a_policy_and_its_base_are_sealed_as_one(load, tmp_path, base):
    policy = load(team=base)
    assert policy.digest == parse_policy(FLAT, workdir="/project").digest
    assert policy.bases == (str(tmp_path / "shared/team.yaml"),)


def test_the_later_base_wins_and_a_shared_one_counts_once(load):
    more = "extends: team.yaml\nruntime: {}\nnetwork: {{rules: [GET {}.test/ -> allow]}}".format
    own = "extends: [shared/b.yaml, shared/c.yaml]"
    policy = load(own, b=more("microvm", "b"), c=more("gvisor", "c"))
    assert policy.runtime == "gvisor"
    assert [rule.host for rule in policy.network.rules] == ["c.test", "b.test", "a.test"]


@pytest.mark.parametrize(
    ("own", "team", "file", "line", "said"),
    [
        (OWN, BASE.replace("-> allow", "-> alow"), "team", 4, "not an action"),
        (OWN.replace("-> deny", "-> dney"), BASE, "own", 5, "not an action"),
        (OWN, BASE.replace("1GiB", "lots"), "team", 7, "memory"),
        (OWN, BASE + "netwrok: {}", "team", 10, "did you mean `network`"),
        (OWN, BASE + "extends: ../own.yaml", "team", 10, "extend itself"),
        (OWN, BASE + "project: /", "team", 10, "no project"),
        (OWN, BASE + "version: 2", "team", 10, "version 1"),
        (OWN, "[a]", "team", 1, "not a policy"),
        (OWN.replace("team", "gone"), BASE, "own", 1, "is not a file"),
        ("extends: {a: b}", BASE, "own", 1, "not a file's name"),
    ],
)
def test_a_fault_is_shown_in_the_file_that_has_it(load, own, team, file, line, said):
    with pytest.raises(PolicyError, match=said) as refused:
        load(own, team=team)
    assert (refused.value.file.endswith(f"{file}.yaml"), refused.value.line) == (True, line)
