"""No policy under a ceiling gets a file, variable, call, request or model that the ceiling refuses.

The measure is what the ceiling would get if it were run as a policy, by the code that enforces one.
"""

import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import pinning
from sandbox_policy import Decider, PolicyError, policy_from_dict
from sandbox_policy.ceiling import Bounded, refuses
from sandbox_policy.paths import nearest, within
from sandbox_policy.sealed import from_json, to_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.ceilings import held
from sandbox_runner.host.files import Files
from sandbox_runner.plan import filter as filters
from sandbox_runner.plan.environment import environment

FILES = ["a/x", "a/b/y", "a/b/.env", "c/z", "c/.github/ci", "../out/secret", "../out/open"]
FOLDERS = [".", "a", "a/b", "c", "c/.github", "../out"]
ENTRIES = [*FOLDERS, "a/x", "../out/open", "a/*", "*/b", "../out/*"]
LINKS = {"to-out": "../out", "to-b": "a/b"}  # As a repository could bring them.
HIDDEN = ["**/.env", "a/b", "../out/secret", "c/z"]
NAMES, CALLS, MODELS = ["A", "B", "C"], ["mbind", "vmsplice"], ["m-1", "m-2", "n-1"]
PLACES = ["a.test/", "a.test/x", "b.a.test/", "*.a.test/x"]
REQUESTS = [(m, h, p) for m in ("GET", "POST") for h in ("a.test", "b.a.test") for p in ("/", "/x")]
EMPTY = {"filesystem": {}, "network": {}, "process": {}, "inference": {}}


def some(items, most=3, least=0):
    return st.lists(st.sampled_from(items), min_size=least, max_size=most, unique=True)


def keys(**strategies):
    return st.fixed_dictionaries(strategies)


@pytest.fixture(scope="module")
def project():
    with tempfile.TemporaryDirectory() as base, pytest.MonkeyPatch.context() as patch:
        top = Path(base).resolve() / "project"
        for name in FILES:
            (path := Path(os.path.normpath(top / name))).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name)
        for name, target in LINKS.items():
            (top / name).symlink_to(target)
        patch.setenv("HOME", f"{base}/home")
        patch.delenv("XDG_STATE_HOME", raising=False)
        yield top


def pair(project, own, above):
    """The policy as it runs under the ceiling, and the ceiling as a policy."""
    file = project.parent / "ceiling.yaml"
    file.write_text(json.dumps(EMPTY | above))
    policy, ceiling = (policy_from_dict(EMPTY | it, workdir=project) for it in (own, above))
    return from_json(to_json(held(policy, [str(file)]))), ceiling


def holds(examples, strategy, check):
    """`check` counts what the policy got. Many must get something, or this would show nothing."""
    got = []

    @settings(max_examples=examples)
    @given(strategy)
    def each(case):
        try:
            got.append(check(*case))
        except (PolicyError, SandboxError):
            got.append(0)

    each()
    assert sum(map(bool, got)) > examples // 10


def rights(policy, project):
    """0, 1 or 2 for each file: absent, readable or writable, at its own path or through a mount."""
    files = Files(policy, "")
    try:
        files.guard([], [])
    finally:
        files.close()
    found = {}
    for path in (os.path.normpath(project / name) for name in FILES):
        shown = files.grants.covers(path) and not nearest(path, files.guards.hidden)
        mounts = [it for it in policy.filesystem.mounts if within(path, it.source)]
        found[path] = max(
            [shown and 1 + files.grants.writable(path), *(1 + m.write for m in mounts)]
        )
    return found


@pytest.mark.parametrize("examples", [150, pytest.param(3000, marks=pytest.mark.long)])
def test_no_file(project, examples):
    def check(own, above, mount):
        own = own | {"mounts": [{"from": it, "at": "/shown", "write": on} for it, on in mount]}
        policy, ceiling = pair(project, {"filesystem": own}, {"filesystem": above})
        got, most = rights(policy, project), rights(ceiling, project)
        assert {path: right for path, right in got.items() if right > most[path]} == {}
        return sum(got.values())

    def entries(items, most):
        """Often with the project, as real ones are: most other pairs stop before they start."""
        return some(items, most) | some(items, most - 1).map(lambda more: [".", *more])

    own = keys(read=some([*ENTRIES, *LINKS], 1), write=entries([*ENTRIES, *LINKS], 1))
    above = keys(read=some(ENTRIES, 3, 1), write=entries(ENTRIES, 3), absent=some(HIDDEN, 2))
    mount = st.lists(st.tuples(st.sampled_from([*FOLDERS, *FILES]), st.booleans()), max_size=1)
    holds(examples, st.tuples(own, above, mount), check)


def test_no_variable_or_call(project):
    def got(policy):
        facts = SimpleNamespace(env={}, host_env=dict.fromkeys(NAMES, "the host's"))
        names = {
            name for name, text in environment(policy, facts, {}).items() if text == "the host's"
        }
        return names | {it.call for it in filters.rules(policy.process) if it.action == "allow"}

    def check(own, above):
        policy, ceiling = pair(project, {"process": own}, {"process": above})
        assert got(policy) <= got(ceiling)
        return len(got(policy) & {*NAMES, *CALLS, "ptrace"})

    def process(most):
        calls = keys(allow=some(CALLS, most), deny=some(["mkdir", "chmod", "socket"]))
        return keys(env=some(NAMES, most), debug=st.booleans(), syscalls=calls)

    holds(150, st.tuples(process(1), process(3)), check)


def test_no_request_or_model(project):
    def got(policy):
        bounded, found = Bounded(Decider(policy)), set()
        for method, host, path in REQUESTS:
            decisions = bounded.judge(method, "https", host, 443, path, "", ())
            if not refuses(decisions[-1]):
                found.add((method, host, path))
                if all(each.action == "allow" for each in decisions):
                    found.add((method, host, path, "unasked"))
        decisions = bounded.judge("POST", "https", "llm.test", 443, "/v1/messages", "", ())
        for model in () if refuses(decisions[-1]) else MODELS:
            body = json.dumps({"model": model, "max_tokens": 1}).encode()
            try:
                pinning.read([it.backend for it in decisions], "messages", "/v1/messages", body, {})
                found.add(model)
            except Refusal:
                pass
        return found

    def check(own, above):
        policy, ceiling = pair(project, own, above)
        asked = policy_from_dict(EMPTY | own, workdir=project)
        assert got(policy) == got(asked) & got(ceiling)
        return len(got(policy))

    rules = [
        f"{method} {place} -> {action}"
        for action in ("allow", "ask", "deny")
        for method in ("ANY", "GET")
        for place in PLACES
    ]
    backend = keys(
        api=st.just("anthropic"),
        url=st.just("https://llm.test"),
        models=some([*MODELS, "m-*", "*"], 2, 1),
    )
    policy = keys(network=keys(rules=some(rules, 4)), inference=keys(backends=st.tuples(backend)))
    holds(100, st.tuples(policy, policy), check)
