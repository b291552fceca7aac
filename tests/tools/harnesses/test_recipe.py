"""The recipe in docs/recipes/harness.md, as it is written there."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
from inspect_ai.log import read_eval_log

from support.harnesses import recipe
from support.images import make_image
from support.sandbox import BIN, account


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


def cgroups_run(cgroup):
    return cgroup.rpartition("/sandbox-run-")[2][:12]


def mounts_and_loop_devices():
    for path in (Path("/proc/self/mountinfo"), *Path("/sys/block").glob("*/loop/backing_file")):
        with suppress(OSError):  # Another test's, which has just gone.
            yield path.read_text()


@pytest.mark.parametrize(
    "samples", [4, pytest.param(500, marks=[pytest.mark.long, pytest.mark.timeout(3000)])]
)
def test_every_sample_has_its_own_sandbox_and_nothing_is_left(samples):
    blocks = recipe("Inspect AI")
    with account() as user:
        make_image(user.base).rename(user.work / "image")
        (user.work / "policy.yaml").write_text(blocks["yaml"])
        (user.work / "task.py").write_text(blocks["python"])
        program, *words = blocks["sh"].split()
        words += ["-T", f"samples={samples}", "--display", "none", "--log-dir", user.base / "logs"]
        said, runs, at_once = user.base / "said", set(), 0
        with said.open("w") as output:
            inspect = user.popen([BIN / program, *words], stdout=output, stderr=output)
        while inspect.poll() is None:
            live = {path.name for path in user.tmp.glob("sandbox-gateway-runs-*/*")}
            runs, at_once = runs | live, max(at_once, len(live))
            time.sleep(0.05)
        assert inspect.returncode == 0, said.read_text()
        assert runs
        if samples > 50:  # Whether a few short samples overlap is up to the scheduler.
            assert len(runs) > samples / 2 and at_once > 25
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
        assert not [top for top, _, _ in os.walk("/sys/fs/cgroup") if cgroups_run(top) in runs]
        assert not [text for text in mounts_and_loop_devices() if str(user.base) in text]
        state = user.home / ".local/state/sandbox-gateway"
        assert {path.parent.name for path in state.glob("*/*")} == {"images-v1"}
