"""The recipe in docs/recipes/harness.md, as it is written there."""

import re
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from support.images import make_image
from support.sandbox import BIN, CHECKOUT, account


def processes_of(user):
    """Those whose variables or mounts name this account's folder."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if any(
                str(user.base).encode() in (entry / f).read_bytes()
                for f in ("environ", "mountinfo")
            ):
                found.append(entry.name)
        except OSError:
            continue
    return found


@pytest.mark.parametrize(
    "samples", [4, pytest.param(500, marks=[pytest.mark.long, pytest.mark.timeout(3000)])]
)
def test_every_sample_has_its_own_sandbox_and_nothing_is_left(samples):
    page = (CHECKOUT / "docs/recipes/harness.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    with account() as user:
        make_image(user.base).rename(user.work / "image")
        (user.work / "policy.yaml").write_text(blocks["yaml"])
        (user.work / "task.py").write_text(blocks["python"])
        program, *words = blocks["sh"].split()
        words += ["-T", f"samples={samples}", "--display", "none", "--log-dir", user.base / "logs"]
        done = user.host(BIN / program, *words, timeout=2900)
        assert done.returncode == 0, done.stderr
        log = read_eval_log(next((user.base / "logs").glob("*.eval")), header_only=True)
        assert log.status == "success", log.error
        # A file left by an earlier sample would put two lines in the answer.
        assert log.results.completed_samples == samples
        assert log.results.scores[0].metrics["mean"].value == 1
        assert {path.name for path in user.work.iterdir()} - {"__pycache__"} == {
            "image",
            "policy.yaml",
            "task.py",
        }
        assert not list(user.tmp.glob("sandbox-gateway-runs-*/*"))
        assert processes_of(user) == []
