"""Review, patch and apply take no more memory for big files, or for many."""

import os
import random
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from sandbox_runner.workspace import kept, patch
from support.files import git, lay, listing

_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""


@pytest.fixture
def copy(anyone, monkeypatch):
    """A workspace whose one layer the test fills itself."""
    monkeypatch.setenv("XDG_STATE_HOME", str(anyone.base / "state"))
    top, upper = str(anyone.work), anyone.base / "state/sandbox-gateway/workspaces-v1/a/upper"
    grants = SimpleNamespace(workdir=top, rights={top: True}, named=(), missing=())
    guards = SimpleNamespace(hidden=(), reserved=(), trusted=())
    with closing(kept.create("a")) as workspace:
        upper.mkdir()
        uppers = {top: str(upper)}
        workspace.begin(SimpleNamespace(grants=grants, guards=guards, uppers=uppers, started=2**63))
        yield workspace, upper


@pytest.mark.parametrize("flags", [["--review"], ["--patch-out", "../patch"]])
def test_a_50_mb_text_file_is_never_held_in_memory(anyone, flags):
    argv = anyone.command("sh", "-c", "yes a line of text | head -c 50M > big", flags=flags)
    done = anyone.host(sys.executable, "-I", "-c", _PEAK, *argv, start_new_session=True)
    assert int(done.stdout) < 75  # MiB, of which the interpreter takes about half.
    if flags == ["--review"]:
        assert "add     big  (50.0 MiB, too large to show)" in done.stderr
        assert "a line of text" not in done.stderr
    else:
        git(anyone, "apply", "../patch")
        assert (anyone.work / "big").stat().st_size == 50 << 20


def test_git_applies_and_reverses_a_patch_that_was_written_in_pieces(anyone, copy, monkeypatch):
    monkeypatch.setattr(patch, "_BATCH_BYTES", 100)
    (workspace, upper), chance = copy, random.Random(1)
    odd = os.fsdecode(b'odd "n\xe4me\\\n')
    old = {name: chance.randbytes(200).hex() for name in ("edit", "mode", "kind", "dir/a", "cut")}
    new = {name: chance.randbytes(70_000).hex() for name in ("edit", odd, "kind/in", "dir")}
    lay(anyone.work, old)
    lay(upper, new | {"mode": "#!" + old["mode"], "small": "text\n", "cut": ""})
    before = listing(anyone.work)
    with open(anyone.base / "patch", "wb") as out:
        assert patch.write_patch(workspace, out) == []
    assert (anyone.base / "patch").read_text().count("GIT binary patch") == 8
    git(anyone, "apply", "../patch")
    assert listing(anyone.work) == listing(upper)
    assert os.access(anyone.work / "mode", os.X_OK)
    git(anyone, "apply", "--reverse", "../patch")
    assert listing(anyone.work) == before


@pytest.mark.long
@pytest.mark.timeout(900)
def test_ten_times_the_files_take_no_more_memory(anyone):
    def peak(folders):
        script = f"for d in $(seq {folders}); do mkdir -p {folders}/$d; "
        script += f"for f in $(seq 200); do echo text > {folders}/$d/$f; done; done"
        argv = anyone.command("sh", "-c", script, flags=["--review", "--patch-out", "../patch"])
        options = {"input": "a\n", "start_new_session": True, "timeout": 800}
        done = anyone.host(sys.executable, "-I", "-c", _PEAK, *argv, **options)
        assert "applied the changes" in done.stderr[-200:]
        return int(done.stdout)

    few, many = peak(10), peak(100)
    assert many < few + 5  # MiB.
