"""A disk, renames and saved snapshots, where files have owners."""

import json
import sys

import pytest

from support import debian
from support.sandbox import account, policy_of

SAVE = """
import json, sys
from sandbox_runner import Sandbox
with Sandbox(json.loads(sys.argv[1]), copy_on_write=True) as box:
    done = box.run(["sh", "-ec", sys.argv[3]])
    assert done.returncode == 0, done
    with box.snapshot() as snapshot:
        snapshot.save(sys.argv[2])
"""
LOAD = """
import json, sys
from sandbox_runner import Sandbox, Snapshot
with Snapshot.load(sys.argv[2]) as snapshot:
    with Sandbox(json.loads(sys.argv[1]), base=snapshot) as box:
        done = box.run(["sh", "-c", sys.argv[3]])
    changes = sorted(f"{it.action} {it.path}" for it in snapshot.changes())
    said = (done.stdout + done.stderr).decode().split()
    print(json.dumps([said, changes, snapshot.diff("/srv").decode()]))
"""


def python(user, code, policy, *arguments):
    done = user.host(sys.executable, "-I", "-c", code, json.dumps(policy_of(policy)), *arguments)
    assert done.returncode == 0, done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("limits", [{}, {"disk": "64MiB"}])
def test_owners_last_through_a_file_that_the_other_kind_of_user_loads(user, as_root, limits):
    policy = as_root(process={"limits": limits}, write=[])
    setup = """su app -c 'mkdir -m 700 ~/d; echo 42 > ~/d/f; chmod 4700 ~/d/f; touch /dev/shm/s'
        chown 7:8 /etc/edition"""
    python(user, SAVE, policy, user.home / "saved", setup)
    # The same inode after `mv` shows that it was renamed, and not copied.
    look = """cd /srv/app; stat -c %u:%g:%a . d d/f /etc/edition /dev/shm/s
        su app -c 'touch d/f; a=$(stat -c %i d/f); mv d e; [ $a = $(stat -c %i e/f) ] && cat e/f'
        cd /; mv /srv /moved; stat -c %u:%g:%a /moved/app /moved/app/e /moved/app/e/f"""
    with account("root" if user.uid else "unprivileged") as other:
        (saved := other.give_range().home / "saved").write_bytes((user.home / "saved").read_bytes())
        said, changes, diff = json.loads(python(other, LOAD, policy, saved, look))
    folder, file = "100:101:700", "100:101:4700"
    assert said == [folder, folder, file, "7:8:644", "100:101:644", "42", folder, folder, file]
    assert changes == ["add /srv/app/d", "add /srv/app/d/f", "modify /etc/edition"]
    assert "+++ b/app/d/f\n@@ -0,0 +1 @@\n+42\n" in diff


@pytest.mark.long
def test_a_workspace_that_root_wrote_can_be_changed_again(user, as_root):
    setup = f"cd {user.work}; mkdir d; echo one > d/f"
    python(user, SAVE, as_root(), user.home / "saved", setup)
    look = f"cd {user.work}; echo two >> d/f; mv d e; cat e/f; stat -c %u e/f"
    said = json.loads(python(user, LOAD, as_root(), user.home / "saved", look))[0]
    assert said == ["one", "two", "0"] and not any(user.work.iterdir())


@pytest.mark.long
def test_another_users_closed_files_count_against_the_disk(user, as_root):
    script = "su app -c 'dd if=/dev/zero of=$HOME/big bs=1048576 count=40' && sleep 30"
    done = user.sh(script, policy=as_root(process={"limits": {"disk": "32MiB"}}))
    assert done.returncode == (125 if user.uid else 1) and "disk cap was reached" in done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))


# dpkg moves a directory aside when a package has a file in its place.
REPLACING = """set -e
mkdir -p /p/DEBIAN /p/usr/share; echo replaced > /p/usr/share/base-files
printf '%s\\n' 'Package: p' 'Version: 1' 'Architecture: all' > /p/DEBIAN/control
dpkg-deb -b /p /p.deb >&2; dpkg -i --force-overwrite-dir /p.deb >&2; cat /usr/share/base-files
"""


@pytest.mark.long
def test_dpkg_moves_a_directory_of_the_image_aside(user, as_root):
    policy = as_root({"limits": {"disk": "1GiB"}}, image=debian.IMAGE, write=[])
    done = user.sh(REPLACING, policy=policy, timeout=600)
    assert done.stdout == "replaced\n", done.stderr


@pytest.mark.long
@pytest.mark.parametrize("absent", ["/srv/app/d/answer", "/srv/**/answer"])
def test_absent_hides_a_snapshots_file_in_another_users_closed_folder(user, as_root, absent):
    saved, look = user.home / "saved", "cat /srv/app/d/answer 2>&-"
    setup = "su app -c 'mkdir -m 700 ~/d; echo 42 > ~/d/answer'"
    python(user, SAVE, as_root(write=[]), saved, setup)
    assert json.loads(python(user, LOAD, as_root(write=[]), saved, look))[0] == ["42"]
    assert json.loads(python(user, LOAD, as_root(write=[], absent=[absent]), saved, look))[0] == []
