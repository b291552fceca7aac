"""A snapshot as a file: another process starts from it, and nothing in it is trusted."""

import hashlib
import json
import os
import random
import struct
import subprocess
import sys

import pytest

from sandbox_runner import SandboxError, Snapshot
from support.files import filesystem, lay, listing
from support.images import make_image
from support.sandbox import policy_of

SAVE = """
import json, sys
from sandbox_runner import Sandbox
snapshot = None
for script in sys.argv[3:]:
    with Sandbox(json.loads(sys.argv[1]), copy_on_write=True, base=snapshot) as box:
        done = box.run(["sh", "-ec", script])
        assert done.returncode == 0, done
        snapshot = box.snapshot()
snapshot.save(sys.argv[2])
"""
LOAD = """
import json, sys
from sandbox_runner import Sandbox, Snapshot
with Snapshot.load(sys.argv[2]) as snapshot:
    with Sandbox(json.loads(sys.argv[1]), base=snapshot) as box:
        done = box.run(["sh", "-c", sys.argv[3]])
    seen = {"said": (done.stdout + done.stderr).decode().split()}
    if snapshot.image:
        seen["changes"] = sorted(f"{it.action} {it.path}" for it in snapshot.changes())
        seen["diff"] = snapshot.diff("/app").decode()
print(json.dumps(seen))
"""


def python(user, code, policy, *arguments):
    saved = user.home / "saved"
    argv = [sys.executable, "-I", "-c", code, json.dumps(policy_of(policy)), saved, *arguments]
    return user.host(*argv)


def carry(user, policy, scripts, look):
    done = python(user, SAVE, policy, *scripts)
    assert done.returncode == 0, done.stderr
    done = python(user, LOAD, policy, look)
    assert done.returncode == 0, done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))
    return json.loads(done.stdout)


def in_image(user):
    return filesystem(read=[], write=[], image=f"{make_image(user.base)}:v1")


def test_an_images_changes_outlive_the_process_and_can_be_listed_and_diffed(user):
    first = """rm -r data; mkdir data; echo new > data/a; ln data/a data/b; chmod 750 data/a
        rm /etc/edition; touch /passing /bin/busybox; ln -s /nowhere /link; truncate -s 1G /holes"""
    second = "rm /passing; echo more >> /dev/shm/f; mkfifo /pipe; touch -d 2001-01-01 /pipe"
    look = """ls data; stat -c '%a %h' data/b; readlink /link; stat -c '%s %b' /holes
        cat /dev/shm/f; stat -c %.4y /pipe; test -e /etc/edition -o -e /passing || echo gone"""
    seen = carry(user, in_image(user), [first, second], look)
    assert seen["said"] == "a b 750 2 /nowhere 1073741824 0 more 2001 gone".split()
    assert seen["changes"] == [
        *("add /app/data/a", "add /app/data/b", "add /holes", "add /link", "add /pipe"),
        *("delete /app/data/kept", "delete /etc/edition"),
    ]
    assert (user.home / "saved").stat().st_size < 4 << 20

    lay(checkout := user.base / "checkout", {"data/kept": "kept\n"})
    subprocess.run(["git", "apply"], input=seen["diff"], text=True, cwd=checkout, check=True)
    assert listing(checkout) == {"data": None, "data/a": b"new\n", "data/b": b"new\n"}

    refused = python(user, LOAD, {}, "true")
    assert f"taken on the image {user.base}/layout:v1" in refused.stderr


@pytest.mark.long
def test_an_image_is_known_by_its_content_and_not_by_its_name(user):
    policy = in_image(user)
    carry(user, policy, ["touch /f"], "true")
    subprocess.run(["cp", "-r", user.base / "layout", user.base / "moved"], check=True)
    moved = filesystem(read=[], write=[], image=f"{user.base}/moved:v1")
    assert json.loads(python(user, LOAD, moved, "ls /f").stdout)["said"] == ["/f"]
    subprocess.run(["umoci", "config", "--image", f"{user.base}/layout:v1", "--config.env=A=b"])
    assert "taken on the image" in python(user, LOAD, policy, "true").stderr


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"process": {"limits": {"disk": "64MiB"}}}])
def test_a_long_chain_keeps_the_workspace_tmp_and_attributes_and_renames_folders(user, more):
    lay(user.work, {"old": "", "dir/old": ""})
    first = """rm -r old dir; mkdir dir /tmp/d; echo h > ~/f; touch /tmp/d/f /tmp/gone
        python3 -c 'import os; os.setxattr("dir", "user.note", b"kept")'"""
    scripts = [first, "rm /tmp/gone", *["echo >> dir/count; echo >> /tmp/count"] * 18]
    look = """python3 -c 'import os; os.rename("dir", "new"); os.rename("/tmp/d", "/tmp/e")
print(os.getxattr("new", "user.note").decode())'
        ls . /tmp/e; cat ~/f; cat new/count /tmp/count | wc -l; test -e /tmp/gone || echo gone"""
    assert carry(user, more, scripts, look)["said"] == "kept .: new /tmp/e: f h 36 gone".split()
    assert listing(user.work) == {"old": b"", "dir": None, "dir/old": b""}


@pytest.mark.long
def test_gvisor_takes_a_snapshot_and_starts_from_one(user):
    scripts = ["mkdir d /tmp/d; echo w > d/f", "echo t > /tmp/d/f"]
    look = """python3 -c 'import os; os.rename("d", "e"); os.rename("/tmp/d", "/tmp/e")'
        cat e/f /tmp/e/f"""
    assert carry(user, {"runtime": "gvisor"}, scripts, look)["said"] == ["w", "t"]


HEADER = {"image": "", "image_id": "", "owners": False, "home": "/h"}
HEADER |= {"workspace": [], "scratch": ["/tmp"]}


def entry(depth, name, kind, target="", mode=0o755, uid=0, attributes=None, data=b"x"):
    line = json.dumps([depth, name, kind, mode, uid, 0, 0, target, attributes or {}]).encode()
    pieces = struct.pack("!QI", 0, len(data)) + data + struct.pack("!QI", len(data), 0)
    return line + b"\n" + (pieces if kind == "file" else b"")


def written(*entries, version=1, **header):
    top = [json.dumps(HEADER | header).encode(), b"\n", entry(0, "", "dir")]
    body = b"".join([*top, *entries, b"null\n"])
    checksum = json.dumps(hashlib.sha256(body).hexdigest()).encode()
    return b"sandbox-gateway snapshot %d\n%s%s\n" % (version, body, checksum)


SOUND = written(entry(1, "d", "dir"), entry(2, "f", "file", "0"), entry(1, "g", "same", "0"))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Whatever is loaded, nothing is left, and `outside` stays as it is."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    lay(tmp_path / "outside", {"f": "mine"})

    def load(data, **options):
        (tmp_path / "file").write_bytes(data)
        return Snapshot.load(tmp_path / "file", **options)

    yield load
    assert listing(tmp_path / "outside") == {"f": b"mine"}
    assert (tmp_path / "outside/f").stat().st_nlink == 1
    assert not any(tmp_path.glob("state/sandbox-gateway/layers-v1/*"))


def test_version_1_loads_and_gives_the_host_no_setuid_file(load):
    with load(SOUND) as snapshot:
        assert os.path.samefile(*(f"{snapshot.scratch['/tmp'][0]}/{n}" for n in ("d/f", "g")))
    with load(written(entry(1, "f", "file", mode=0o6755))) as snapshot:
        assert os.stat(f"{snapshot.scratch['/tmp'][0]}/f").st_mode == 0o100755


def test_a_hostile_file_is_refused_with_its_fault(load, tmp_path):
    outside = str(tmp_path / "outside")
    link = entry(1, "l", "link", outside)
    cases = [
        ("name is a path", written(entry(1, "../x", "file"))),
        ("name is a path", written(entry(1, "..", "dir"))),
        ("in no directory", written(link, entry(2, "x", "file"))),
        ("in no directory", written(entry(0, "", "dir"))),
        ("used twice", written(link, entry(1, "l", "dir"))),
        ("used twice", written(entry(1, "l", "link", f"{outside}/f"), entry(1, "l", "file"))),
        ("no number", written(entry(1, "h", "same", f"../../../../..{outside}/f"))),
        ("kind", written(entry(1, "d", "device"))),
        ("out of range", written(entry(1, "f", "file", uid=65536))),
        ("time is out", written(entry(1, "d", "dir").replace(b'0, ""', b'%d, ""' % (10**9 << 63)))),
        ("attribute", written(entry(1, "d", "dir", attributes={"user.overlay.redirect": "2f"}))),
        ("attribute", written(entry(1, "f", "file", attributes={"security.capability": "00"}))),
        ("too long", written(*(entry(n, "d" * 200, "dir") for n in range(1, 30)))),
        ("too long", written(b" " * (1 << 20))),
        ("not JSON", written(b"[" * 100_000 + b"\n")),
        ("not plain", written(workspace=[f"/../../../..{outside}"])),
        ("lies in another", written(workspace=["/a", "/a/l"])),
        ("lies in another", written(scratch=["/tmp", "~"], home="/tmp/l")),
        ("version 2", written(version=2)),
        ("cut short", SOUND[:-30]),
        ("checksum", SOUND.replace(b'"g"', b'"h"')),
        ("does not start", b""),
    ]
    for fault, data in cases:
        with pytest.raises(SandboxError, match=fault):
            load(data)
    with pytest.raises(SandboxError, match="more disk than max_bytes"):
        load(SOUND, max_bytes=8192)


def test_any_damage_is_a_clear_error(load):
    chance = random.Random(1)
    for _ in range(300):
        data, at = bytearray(SOUND), chance.randrange(len(SOUND))
        data[at] = (data[at] + chance.randrange(1, 256)) % 256
        with pytest.raises(SandboxError):
            load(bytes(data))
