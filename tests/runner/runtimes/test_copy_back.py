import io
import os
import shutil
import stat

import pytest

from sandbox_runner.runtimes.microvm.copyback import Changes, apply


class Copies:
    """A host's directory, and the guest's copy of it at the same path under another root."""

    def __init__(self, base):
        self.host = base / "work"
        for name in ("kept", "edited", "gone", "dir/inner", "becomes-file/inner", "becomes-dir"):
            (self.host / name).parent.mkdir(parents=True, exist_ok=True)
            (self.host / name).write_text(name)
        self.guest = base / "guest" / self.host.relative_to("/")
        shutil.copytree(self.host, self.guest)
        self.changes = Changes(str(base / "guest"), [str(self.host)])

    def sent(self):
        stream = io.BytesIO()
        self.changes.send(stream)
        return stream.getvalue()

    def copy_back(self):
        return apply(io.BytesIO(self.sent()))


@pytest.fixture
def copies(tmp_path):
    return Copies(tmp_path)


def listing(top):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    return {path.relative_to(top): (path.lstat().st_mode, content(path)) for path in top.rglob("*")}


def test_every_kind_of_change_arrives(copies):
    guest = copies.guest
    (guest / "edited").write_text("longer than it was")
    (guest / "edited").chmod(0o700)
    (guest / "gone").unlink()
    (guest / "dir").rename(guest / "renamed")
    shutil.rmtree(guest / "becomes-file")
    (guest / "becomes-file").write_bytes(bytes(200_000))
    (guest / "becomes-dir").unlink()
    (guest / "becomes-dir").mkdir(0o750)
    (guest / os.fsdecode(b"odd\n\xff")).symlink_to("/nowhere")
    assert copies.copy_back() == []
    assert listing(copies.host) == listing(guest)
    assert copies.sent() == b""


def test_what_only_the_host_changed_is_left_alone(copies):
    (copies.host / "kept").write_text("the user's")
    (copies.host / "dir/new").write_text("the user's")
    shutil.rmtree(copies.guest / "dir")
    assert copies.copy_back() == [f"{copies.host}/dir: Directory not empty"]
    assert (copies.host / "kept").read_text() == (copies.host / "dir/new").read_text()


def test_a_set_id_bit_is_dropped(copies):
    (copies.guest / "edited").chmod(0o6755)
    copies.copy_back()
    assert stat.S_IMODE((copies.host / "edited").stat().st_mode) == 0o755


def test_a_copy_that_is_cut_short_leaves_the_old_file(copies):
    before = listing(copies.host)
    (copies.guest / "edited").write_bytes(bytes(100_000))
    with pytest.raises(EOFError):
        apply(io.BytesIO(copies.sent()[:50_000]))
    assert listing(copies.host) == before


def test_one_failure_does_not_lose_the_changes_after_it(copies):
    shutil.rmtree(copies.host / "dir")
    (copies.guest / "dir/inner").write_text("has nowhere to go")
    (copies.guest / "edited").write_text("arrives")
    assert copies.copy_back() == [f"{copies.host}/dir/inner: No such file or directory"]
    assert (copies.host / "edited").read_text() == "arrives"
