"""The exit names what a workspace's branch would do to a file that the command could not see."""

import pytest

from support.files import SECRET, filesystem, git, repository


@pytest.mark.long
def test_a_commit_that_would_overwrite_a_hidden_file_is_named(anyone):
    repository(anyone, {".gitignore": ".env", ".env": SECRET})
    script = "echo x > .env; git add -f .env; git commit -qm x"
    done = anyone.sh(script, flags=["--workspace", "w"], policy=filesystem(absent=[".env"]))
    assert "sandbox/w changes the hidden .env" in done.stderr
    git(anyone, "merge", "sandbox/w")
    assert (anyone.work / ".env").read_text() == "x\n"
