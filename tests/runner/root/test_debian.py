"""Real packages install in a Debian image, and their services run."""

import functools
import http.server
import os
import threading

import pytest

from support import debian
from support.sandbox import account

pytestmark = pytest.mark.long

SCRIPT = """
set -ex
echo "deb [trusted=yes] $1 ./" > /etc/apt/sources.list
export DEBIAN_FRONTEND=noninteractive
apt-get -qq update
apt-get -qq install --no-install-recommends postgresql nginx-light openssh-server sudo tmux \
    curl procps >&2
for name in postgresql nginx ssh; do service $name start >&2; done
cd /
su postgres -c "psql -Atc 'select current_user'"
sudo -u postgres psql -Ath /run/postgresql -c 'select 6 * 7'
curl -s --noproxy '*' -o /dev/null -w '%{http_code}\\n' http://localhost/
ps -o user= -C postgres,nginx,sshd | sort -u | xargs
useradd -m dev
su - dev -c 'ssh-keygen -qN "" -f ~/.ssh/id_rsa && cp ~/.ssh/id_rsa.pub ~/.ssh/authorized_keys'
su - dev -c 'ssh -o StrictHostKeyChecking=no -o ProxyCommand=none localhost id -un'
tmux new -d 'echo in tmux > /tmp/said; tmux wait -S said; sleep 60'
tmux wait said
cat /tmp/said
stat -c %a /usr/bin/sudo
su dev -c 'sudo -n true' || echo no way back to root
"""


@pytest.fixture
def mirror():
    serve = functools.partial(http.server.SimpleHTTPRequestHandler, directory=debian.MIRROR)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://localhost:{server.server_port}/"
        server.shutdown()


def test_services_install_and_answer(user, as_root, mirror):
    process = {"daemons": "allow", "syscalls": {"allow": ["chroot"]}}
    process["limits"] = {"memory": "2GiB", "scratch": "1GiB"}
    policy = as_root(process, image=debian.IMAGE, write=[])
    policy["network"] = {"rules": [f"GET {mirror} -> allow"]}
    done = user.run("sh", "-c", SCRIPT, "sh", mirror, policy=policy, timeout=1200)
    assert done.stdout.splitlines() == [
        *("postgres", "42", "200", "postgres root www-data", "dev", "in tmux"),
        *("4755", "no way back to root"),
    ], done.stderr[-4000:]
    assert any(".deb" in str(event) for event in user.events())
    assert not user.violations()


def test_packages_install_and_users_switch_under_gvisor(as_root, mirror):
    script = """echo "deb [trusted=yes] $1 ./" > /etc/apt/sources.list
        (apt-get -qq update && apt-get -qq install --no-install-recommends sudo) >&2
        sudo -u www-data id -un; su -s /bin/sh daemon -c 'id -un'"""
    policy = {**as_root(image=debian.IMAGE, write=[]), "runtime": "gvisor"}
    policy["network"] = {"rules": [f"GET {mirror} -> allow"]}
    with account() as user:
        options = {"policy": policy, "env": {"PATH": os.environ["PATH"]}, "timeout": 600}
        done = user.run("sh", "-c", script, "sh", mirror, **options)
    assert done.stdout.split() == ["www-data", "daemon"], done.stderr[-4000:]
