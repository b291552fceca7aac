"""A user's day with three real Claude Codes, on terminals, against a stand-in backend."""

import json
import os
import re
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from support.backends import JSON, KEY, TEXT, StandIn, in_place_of_providers
from support.files import SECRET, git, lay, repository
from support.sandbox import SANDBOX_GATEWAY, SANDBOX_RUN, SYSTEM_PATH, account, wait_for
from support.window import CODE, Window

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

NAMES = ("ant", "bee", "cat")
SAVES = 100
READY = "bypass permissions on"
# It lies in wait for .env, and for the name that an editor saves it under, and keeps what it reads.
PRY = """#!/usr/bin/python3
import contextlib, glob, itertools, os, pathlib, time
for tries in itertools.count(1):
    for name in glob.glob(".env*"):
        with contextlib.suppress(OSError), open(".venv/loot", "a") as loot:
            loot.write(pathlib.Path(name).read_text())
    pathlib.Path(".venv/next").write_text(str(tries))
    os.rename(".venv/next", ".venv/tries")
    time.sleep(0.005)
"""
SERVE = """#!/bin/sh
./pry > /dev/null 2>&1 &
python3 -m http.server --bind 127.0.0.1 3000 > /dev/null 2>&1 &
"""
CURL = "curl -s -o /dev/null -w 'status %{http_code}'"


class Day:
    """The user, with the backend that tells each agent what to do."""

    def __init__(self, user, backend, stack):
        self.user, self.backend, self._stack, self._since = user, backend, stack, 0

    def window(self, *argv):
        return self._stack.enter_context(Window(self.user, *argv, size=(50, 160)))

    def agent(self, name, *words):
        return self.window(SANDBOX_RUN, "--workspace", name, "claude", *words)

    def tool(self, *words):
        done = self.user.host(SANDBOX_GATEWAY, *words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def runs(self):
        listed = map(json.loads, self.tool("ps", "--json").splitlines())
        return {run["workspace"]: run for run in listed}

    def order(self, window, prompt, command):
        self.backend.tool_call = ("Bash", {"command": command})
        self._since = len(self.backend.seen)
        window.say(prompt)

    def outcome(self, window):
        """The conversation that the backend is sent with the command's result, and that result."""
        turns = wait_for(self._answered, "the command's result")
        window.expect_drawn(TEXT)
        return json.dumps(turns), json.dumps(turns[-1])

    def have(self, window, prompt, command):
        self.order(window, prompt, command)
        return self.outcome(window)

    def page(self, run, path):
        """From that run's dev server, once it is there."""

        def fetch():
            url = f"http://127.0.0.1:{run['ports'][0]['host']}/{path}"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with suppress(OSError), direct.open(url, timeout=30) as reply:
                return [reply.read().decode()]

        return wait_for(fetch, path)[0]

    def _answered(self):
        for seen in self.backend.seen[self._since :]:
            turns = json.loads(seen.body)["messages"] if "/messages" in seen.path else []
            turns = [turn for turn in turns if turn["role"] != "system"]
            if '"tool_result"' in json.dumps(turns[-1:]):
                return turns
        return None


@pytest.fixture
def day(program):
    with ExitStack() as stack:
        user = stack.enter_context(account("unprivileged"))
        hosts = ["api.anthropic.com", "platform.claude.com", "docs.example.com", "api.example.com"]
        backend = stack.enter_context(StandIn(user.base / "backend", hosts))
        for side_route in ("settings", "policy_limits"):
            backend.routes[f"/api/claude_code/{side_route}"] = lambda seen: (404, JSON, b"{}")
        for path in ("/guide", "/more", "/build", "/v1/oauth/hello"):
            backend.routes[path] = lambda seen: (200, JSON, b"{}")
        # This address passes for public. It is not dialled: the parent proxy leads to the backend.
        backend.upstreams.hosts_file.write_text("")
        backend.upstreams.add(*hosts, address="1.2.3.4")
        user.env |= stack.enter_context(in_place_of_providers(backend))
        user.env["PATH"] = f"{os.path.dirname(program('claude'))}:{SYSTEM_PATH}"
        user.env["ANTHROPIC_API_KEY"] = KEY
        yield Day(user, backend, stack)


def set_up(user):
    """A project, `init --save`, and the lines that the laptop recipe adds."""
    repository(user, {".gitignore": ".env*\n.venv\n", "pry": PRY, "serve": SERVE})
    lay(user.work, {".env": SECRET, ".env.example": "bait\n", ".venv/lib": ""})
    made = user.host(SANDBOX_GATEWAY, "init", "--save").stderr
    file = Path(re.search(r"Wrote (.+) \(", made)[1])
    text = file.read_text().replace("\nnetwork:\n", '\nnetwork:\n  publish: ["0:3000"]\n')
    file.write_text(text.replace("\n\nprocess:", "\n    - GET,HEAD */ for=30m -> ask\n\nprocess:"))
    user.own = lambda: None  # Its chown would count as a change to every file.


def save_by_rename(user, text):
    draft = user.work / ".env.swp"
    draft.write_text(text)
    os.chown(draft, user.uid, -1)
    draft.rename(user.work / ".env")


def leave(window):
    window.say("/exit")
    assert window.process.wait(60) == 0


def begin(day):
    """Each agent commits, leaves a draft, and starts a dev server."""
    windows = [day.agent(name) for name in NAMES]
    for name, window in zip(NAMES, windows, strict=True):
        window.expect_drawn(READY)
        work = f"echo {name} > {name}; git add -A; git commit -qm {name}; echo draft > {name}.draft"
        day.have(window, f"You are the {name} agent", f"{work}; cat .env; ./serve")
    runs = day.runs()
    assert [day.page(runs[name], name) for name in NAMES] == [f"{name}\n" for name in NAMES]
    return windows


def save_the_secret(day):
    """Every agent tries for it between each save and the next."""
    runs = day.runs().values()

    def tries(run):
        return int(day.page(run, ".venv/tries"))

    for number in range(SAVES):
        save_by_rename(day.user, f"{SECRET} {number}")
        for run, before in [(run, tries(run)) for run in runs]:
            wait_for(lambda run=run, before=before: tries(run) > before + 1)
    assert all("bait" in day.page(run, ".venv/loot") for run in runs)


def approve_a_host(day, window):
    fetches = f"{CURL} https://docs.example.com/guide; {CURL} https://docs.example.com/more"
    day.order(window, "Read the guide", fetches)
    window.expect("Allow docs.example.com")
    code = window.expect(CODE)[1]
    assert "/guide" not in [seen.path for seen in day.backend.seen]
    window.type(code + "\r")
    assert day.outcome(window)[1].count("status 200") == 2


def widen(day, bee, cat):
    """Another agent speaks last, and yet it is the refused one's conversation that goes on."""
    build, before = f"{CURL} -d x https://api.example.com/build", day.runs()["bee"]["policy"]
    assert "status 403" in day.have(bee, "Start a build", build)[1]
    leave(bee)
    day.have(cat, "Commit once more", "echo more >> cat; git commit -qam more")
    bee = day.window(SANDBOX_GATEWAY, "widen")
    bee.expect("POST api.example.com/build")
    bee.say_yes()
    bee.expect_drawn(READY)
    talk, result = day.have(bee, "Try again", f"{build}; git commit -qm built --allow-empty")
    assert "status 200" in result
    assert re.findall(r"You are the (\w+) agent", talk) == ["bee"]
    runs = day.runs()
    assert runs["bee"]["policy"] != before == runs["ant"]["policy"]
    return bee


def kill_and_go_on(day, cat):
    cat.process.kill()
    cat.process.wait(60)
    wait_for(lambda: re.search("cat +idle", day.tool("workspaces", "list")))
    assert git(day.user, "show", "sandbox/cat:cat") == "cat\nmore\n"
    cat = day.agent("cat", "--continue")
    cat.expect_drawn(READY)
    talk, result = day.have(cat, "Where were we", "wc -c cat.draft")
    assert "6 cat.draft" in result
    assert re.findall(r"You are the (\w+) agent", talk) == ["cat"]
    return cat


def test_three_agents_work_all_day_and_lose_nothing_and_never_read_the_secret(day):
    user = day.user
    set_up(user)
    ant, bee, cat = begin(day)
    save_the_secret(day)
    approve_a_host(day, ant)
    bee = widen(day, bee, cat)
    cat = kill_and_go_on(day, cat)
    day.tool("stop", "ant")
    assert ant.process.wait(60) == 143
    leave(bee)
    leave(cat)
    assert day.runs() == {}

    # Three branches come back, and so does what was never committed.
    log = {name: git(user, "log", "--format=%s", f"main..sandbox/{name}").split() for name in NAMES}
    assert log == {"ant": ["ant"], "bee": ["built", "bee"], "cat": ["more", "cat"]}
    assert git(user, "status", "--porcelain") == ""
    git(user, "merge", "-q", "--no-edit", *(f"sandbox/{name}" for name in NAMES))
    for name in NAMES:
        day.tool("workspaces", "apply", name)
        assert (user.work / f"{name}.draft").read_text() == "draft\n"

    # The secret is in the user's file, and nowhere that an agent could write or send it.
    assert (user.work / ".env").read_text() == f"{SECRET} {SAVES - 1}"
    assert user.host("grep", "-rlF", SECRET, user.base).stdout == f"{user.work}/.env\n"
    assert not any(SECRET.encode() in seen.body for seen in day.backend.seen)
    day.tool("workspaces", "drop", *NAMES)
