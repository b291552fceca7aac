import pytest

from sandbox_policy import PolicyError, load_policy

FILE = "filesystem: {}\nnetwork: {}\nprocess:\n  limits: {pids: 50}\ninference: {}\n"


def test_an_amendment_is_sealed_and_checked_like_the_file(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(FILE)

    def load(**limits):
        return load_policy(path, amend=lambda data: data["process"]["limits"].update(limits))

    assert load(pids=60).process.limits.pids == 60
    assert load(pids=60).digest != load().digest == load_policy(path).digest
    with pytest.raises(PolicyError, match="policy.yaml:4"):
        load(memory="much")
