"""docs/recipes/organisation.md, as it is written there."""

import json
import os
import re
import select
import signal
import sys
from pathlib import Path

import pytest

from support.backends import KEY, TEXT, StandIn
from support.machine import Machine, needs_root
from support.sandbox import CHECKOUT, SANDBOX_GATEWAY, SANDBOX_RUN, wait_for

pytestmark = needs_root

HOST = "my-resource.openai.azure.com"
LOG = "/var/log/sandbox-gateway/audit.jsonl"
UNIT = CHECKOUT / "config/examples/sandbox-gateway.service"


def play(step, user, backend, cwd):
    """Write a step's files and run its commands. Returns what those printed."""
    page = (CHECKOUT / "docs/recipes/organisation.md").read_text()
    section = page.split(f"\n## {step}. ")[1].split("\n## ")[0]
    # The stand-in has a port of its own, on loopback.
    section = section.replace(HOST, f"{HOST}:{backend.port}").replace("YOUR-KEY", KEY)
    section = re.sub(r"(?m)^network:( \{\})?$", "network:\n  private: [127.0.0.0/8]", section)
    printed = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        script = text if language == "sh" else f"cat > {text.split()[1]}"
        done = user.host("sh", "-ec", script, input=text, cwd=cwd, umask=0o022)
        assert done.returncode == 0, (text, done.stderr)
        printed += done.stdout
    return printed


def stop(pid):
    with open(os.pidfd_open(pid)) as gateway:
        os.kill(pid, signal.SIGTERM)
        assert select.select([gateway], [], [], 60)[0]


def answer(backend, seen):
    if key := seen.headers.get("api-key"):  # Azure's name for it.
        seen.headers["x-api-key"] = key
    return backend.answer(seen)


def test_the_page_leads_from_nothing_to_a_users_call_in_the_log():
    with Machine() as machine:
        root, host = machine.root, machine.user(54500)
        backend = machine.enter_context(StandIn(host.home, (HOST,)))
        backend.handler = lambda seen: answer(backend, seen)
        (root.tmp / "env").write_text(json.dumps(backend.env))
        tools = machine.path("/usr/local/bin")
        for program in map(Path, (SANDBOX_RUN, SANDBOX_GATEWAY)):
            (tools / program.name).symlink_to(program)
        stand_in = Path(__file__).with_name("systemctl.py")
        (tools / "systemctl").write_text(f'#!/bin/sh\n{sys.executable} {stand_in} {root.tmp} "$@"')
        (tools / "systemctl").chmod(0o755)
        assert root.host("useradd", "--non-unique", "--uid", 54501, "ana").returncode == 0

        for step in (2, 3, 4, 5):
            play(step, root, backend, CHECKOUT)
        machine.callback(stop, int((root.tmp / "pid").read_text()))

        ana = machine.user(54501, map(int, root.host("id", "-G", "ana").stdout.split()))
        assert TEXT in play(6, ana, backend, ana.work)
        assert "Permission denied" in ana.host("cat", "/etc/sandbox-gateway/keys.env").stderr
        beyond = ana.run("true", policy={"process": {"env": ["AWS_PROFILE"]}})
        assert "beyond the ceiling" in beyond.stderr
        assert "join the group" in host.run("true").stderr

        wait_for(lambda: "key_added" in machine.path(LOG).read_text())
        events = map(json.loads, play(7, root, backend, CHECKOUT).splitlines())
        [call] = [event for event in events if event["class_uid"] == 4002]  # HTTP Activity.
        assert call["actor"]["user"]["name"] == "ana"
        wait_for(lambda: machine.path(LOG).exists() and "rotate" in machine.path(LOG).read_text())


@pytest.mark.long
def test_systemd_finds_no_fault_in_the_unit():
    with Machine() as machine:
        verify = "systemd-analyze", "verify", UNIT
        assert "is not executable" in machine.root.host(*verify).stderr
        machine.path("/usr/local/bin/sandbox-gateway").symlink_to(SANDBOX_GATEWAY)
        done = machine.root.host(*verify)
        assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr
