import os

import pytest

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir


def test_a_tree_of_any_depth_is_removed_and_no_link_is_followed(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    (top := tmp_path / "top").mkdir()
    fd = os.open(top, os.O_RDONLY)
    for _ in range(3000):
        os.symlink(outside, "link", dir_fd=fd)
        os.mkdir("down", dir_fd=fd)
        below = os.open("down", os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        fd = below
    os.fchmod(fd, 0)
    os.close(fd)
    rundir.remove_tree(str(top))
    assert [path.name for path in tmp_path.rglob("*")] == ["outside", "kept"]


@pytest.mark.parametrize("trap", ["open", "link"])
def test_a_runs_directory_that_someone_else_prepared_is_refused(tmp_path, monkeypatch, trap):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    rundir.RunDir().remove()
    path = rundir.runs_directory()
    if trap == "open":
        os.chmod(path, 0o777)
    else:
        os.rename(path, tmp_path / "elsewhere")
        os.symlink(tmp_path / "elsewhere", path)
    with pytest.raises(SandboxError, match="TMPDIR"):
        rundir.RunDir()
