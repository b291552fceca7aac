import errno
import os
import random
import stat

import pytest

from sandbox_runner import AsyncSandbox, SandboxError
from sandbox_runner.api import folders
from sandbox_runner.inside.transfer import DATA, FILE, FOLDER, LEFT_OUT, LINK, UP, encode


def listing(top):
    def described(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path)
        return found.st_mode, found.st_mtime_ns, path.is_file() and path.read_bytes()

    return {str(path.relative_to(top)): described(path) for path in (top, *top.rglob("*"))}


def made(box, script):
    done = box.run(["sh", "-ec", f"cd $(mktemp -d); {script}; pwd"])
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


async def test_a_folder_comes_back_as_it_went(box, tmp_path):
    source, awaited = tmp_path / "source", AsyncSandbox(box)
    (source / "deep/empty").mkdir(parents=True)
    (source / "big").write_bytes(os.urandom(1 << 20))
    (source / os.fsdecode(b"odd \xff\n")).touch(0o400)
    (source / "deep/run").write_text("#!/bin/sh\necho ran\n")
    (source / "deep/run").chmod(0o751)
    (source / "deep/link").symlink_to("../big")
    (source / "deep").chmod(0o550)
    assert await awaited.copy_in(source, "/tmp/new/place") == []
    assert box.run(["/tmp/new/place/deep/run"]).stdout == b"ran\n"
    assert await awaited.copy_out("/tmp/new/place", tmp_path / "back") == []
    assert listing(tmp_path / "back") == listing(source)

    box.copy_in(source / "deep/run", "one")
    box.copy_out("one", tmp_path / "two")
    assert listing(tmp_path / "two") == listing(source / "deep/run")


def test_a_copy_merges_and_leaves_old_folders_their_modes(box, tmp_path):
    (tmp_path / "kept").write_text("kept")
    (tmp_path / "both").write_text("old")
    os.link(tmp_path / "both", tmp_path / "other name")
    tmp_path.chmod(0o750)
    box.copy_out(made(box, "printf new >both; chmod 755 both"), tmp_path)
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"kept": "kept", "both": "new", "other name": "old"}
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / "both")] == [
        0o750,
        0o755,
    ]


def test_links_that_could_lead_out_and_special_files_stay_behind(box, tmp_path, caplog):
    script = """mkdir d; mkfifo d/fifo; ln -s /tmp absolute; ln -s ../x up; ln -s ../.. d/up
        ln -s .. d/top; ln -s d/top/.. through; ln -s d/top/d inside"""
    left_out = box.copy_out(made(box, script), tmp_path / "out")
    assert left_out == ["absolute", "d/fifo", "d/up", "through", "up"]
    assert set(listing(tmp_path / "out")) == {".", "d", "d/top", "inside"}
    assert "left 5 out" in caplog.text


def test_links_on_the_host_are_not_written_through(box, tmp_path):
    beyond, target = tmp_path / "beyond", tmp_path / "target"
    beyond.mkdir()
    target.mkdir()
    (target / "a").symlink_to(beyond / "a")
    (target / "d").symlink_to(beyond)
    with pytest.raises(NotADirectoryError):
        box.copy_out(made(box, "printf x >a; mkdir d; touch d/b"), target)
    assert (target / "a").read_text() == "x" and not list(beyond.iterdir())

    planted = os.path.join(box.workdir, "planted")
    box.run(["ln", "-s", beyond, planted])
    for copy in (lambda: box.copy_out("/tmp", planted), lambda: box.copy_in(planted, "/tmp/x")):
        with pytest.raises(SandboxError, match="a sandbox could have made"):
            copy()


@pytest.mark.parametrize(
    ("script", "size"),
    [("truncate -s 100000 a", 104096), ("touch $(seq 50)", 50 * 4096)],
    ids=["bytes", "names"],
)
def test_too_much_is_refused_before_anything_is_written(box, tmp_path, script, size):
    source = made(box, script)
    for limit in (size - 1, 10):
        with pytest.raises(OSError) as error:
            box.copy_out(source, tmp_path / "out", max_bytes=limit)
        assert error.value.errno == errno.EFBIG and not list(tmp_path.iterdir())
    box.copy_out(source, tmp_path / "out", max_bytes=size)


def test_the_paths_that_are_left_out_count_towards_the_limit(box, tmp_path):
    """The host keeps each in memory, and they can be far longer than a name."""
    deep = [(FOLDER, 0o755, 0, b"d" * 255)] * 100
    records = [*deep, *[(LEFT_OUT, 0, 0, b"fifo")] * 100, *[(UP, 0o755, 0, b"")] * 100]
    data = b"".join(map(encode, records))
    with pytest.raises(OSError, match="larger than"):
        folders.copy_out("", tmp_path / "out", box.policy, 1 << 20, lambda sink: sink.add(data))
    left_out = folders.copy_out("", tmp_path / "out", box.policy, 4 << 20, lambda s: s.add(data))
    assert 1 << 20 < sum(map(len, left_out)) < 4 << 20


def test_failures_are_the_usual_errors(box, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.copy_out("nowhere", tmp_path / "out")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.copy_in(tmp_path / "nowhere", "in")
    with pytest.raises(OSError, match="Read-only"):
        box.copy_in(tmp_path, "/usr/new")
    with pytest.raises(IsADirectoryError):
        box.copy_out("/usr/bin/true", tmp_path)
    with pytest.raises(OSError, match="too long"):
        box.copy_out(made(box, f"mkdir -p {'d/' * 130}"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_whatever_a_guest_sends_stays_within_the_target(box, tmp_path):
    chance, laid = random.Random(1), 0
    names = [b"a", b"b"] * 8 + [b"..", b".", b"", b"../x", b"a/b", b"a\0", bytes(tmp_path / "x")]
    destinations = [b"..", b"../..", b"a", b"b/..", b".", b"./..", b"", bytes(tmp_path)]

    def record():
        kind, name = chance.choice([FOLDER, UP, FILE, DATA, LINK, LINK]), chance.choice(names)
        return kind, 0o6777, 0, name + (b"\0" + chance.choice(destinations)) * (kind == LINK)

    for number in range(600):
        target = tmp_path / str(number) / "target"
        records = [(FOLDER, 0o755, 0, b".top"), *(record() for _ in range(chance.randrange(7)))]
        depth = sum((kind == FOLDER) - (kind == UP) for kind, *_ in records)
        data = b"".join(map(encode, records + [(UP, 0o755, 0, b"")] * depth))
        try:
            folders.copy_out("", target, box.policy, 1 << 20, lambda sink, d=data: sink.add(d))
            laid += 1
        except OSError:
            pass
        assert set(target.parent.glob("*")) <= {target}
        for path in target.rglob("*"):
            assert os.path.realpath(path).startswith(str(target))
            assert not path.lstat().st_mode & 0o6000
    assert laid > 100 and all(path.name.isdigit() for path in tmp_path.iterdir())
