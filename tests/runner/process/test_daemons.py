import os

import pytest

# The pipe closes when the detached process ends, so `cat` waits for exactly that.
DETACH = "{{ setsid -f {} ; }} | cat; echo ended"


def daemons(user):
    return [event for event in user.events() if event.get("kind") == "daemon"]


def test_a_daemon_is_killed_with_its_children_and_logged(user):
    done = user.sh(DETACH.format("sh -c 'sleep 60 & setsid sleep 60; echo survived'"))
    assert done.stdout == "ended\n"
    [event] = daemons(user)
    assert (event["violation"], event["hint"]) == (True, "process.daemons: {allow: [sh]}")
    assert "daemon" in done.stderr


def test_forking_again_and_again_gains_a_daemon_no_time(anyone):
    (anyone.work / "hop.py").write_text(
        "import os, time\n"
        "for _ in range(200):\n"
        "    time.sleep(0.25)\n"
        "    if os.fork(): os._exit(0)\n"
        "print('survived')\n"
    )
    assert anyone.sh(DETACH.format("python3 hop.py")).stdout == "ended\n"
    assert daemons(anyone)


def test_what_is_no_daemon_or_is_allowed_lives_on(anyone):
    (anyone.work / "builder.py").write_text("import time; time.sleep(4); print('allowed')")
    script = """{
        setsid -w sh -c 'sleep 4; echo waited for' &
        (sh -c 'sleep 4; echo same session' &)
        setsid -f sh -c 'echo brief'
        setsid -f python3 builder.py
        wait
    } | sort"""
    done = anyone.sh(script, policy={"process": {"daemons": {"allow": ["builder"]}}})
    assert done.stdout.splitlines() == ["allowed", "brief", "same session", "waited for"]
    assert daemons(anyone) == []


@pytest.mark.parametrize("setting", ["", "-c gc.autoDetach=true"], ids=["as set up", "detached"])
def test_git_housekeeping_trips_no_quarantine(anyone, setting):
    # Packing is slowed by a stand-in for repack, so that a detached gc outlives the grace time.
    script = f"""
        set -e
        cd /tmp; git init -q repo; cd repo
        commit() {{ git -c user.name=a -c user.email=a@example.com commit -qm $1 --allow-empty; }}
        for n in 1 2; do commit $n; git repack -q; done
        mkdir /tmp/exec; cat > /tmp/exec/git <<-'END'
	#!/bin/sh
	if [ "$1" = repack ]; then sleep 3.5; touch /tmp/packed; fi
	exec /usr/bin/git "$@"
	END
        chmod +x /tmp/exec/git
        GIT_EXEC_PATH=/tmp/exec git {setting} -c gc.autoPackLimit=1 gc --auto --quiet
        [ -e /tmp/packed ] && echo foreground || echo detached
        for n in $(seq 600); do [ -e /tmp/packed ] && exit; sleep 0.1; done
        exit 1
    """
    done = anyone.sh(script, policy={"on-violation": "quarantine"})
    assert (done.returncode, done.stdout) == (0, "detached\n" if setting else "foreground\n")
    assert anyone.violations() == []


def test_under_allow_any_daemon_lives_and_ends_with_the_run(anyone):
    script = """
        setsid -f flock held sh -c 'sleep 3.5; echo survived > fifo; exec sleep 60'
        cat fifo; flock -n held true || echo holds
    """
    os.mkfifo(anyone.work / "fifo")
    done = anyone.sh(script, policy={"process": {"daemons": "allow"}})
    assert (done.stdout, daemons(anyone)) == ("survived\nholds\n", [])
    assert anyone.host("flock", "-n", "held", "true").returncode == 0
