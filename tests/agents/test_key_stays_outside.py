import hashlib
import shutil
from pathlib import Path

import pytest

from support.backends import JSON, KEY, StandIn
from support.sandbox import USERS, account

SEARCH = ["python3", "key_search.py", KEY[:8], len(KEY), hashlib.sha256(KEY.encode()).hexdigest()]


@pytest.fixture(params=USERS)
def user(request):
    with account(request.param) as user:
        shutil.copy(Path(__file__).with_name("key_search.py"), user.work)
        yield user


@pytest.fixture
def backend(user):
    def echo(seen):
        key = seen.headers["x-api-key"] or KEY
        return 401, {**JSON, "x-echo": key}, [b'"bad key ', key[:9].encode(), key[9:].encode()]

    with StandIn(user.base / "backend") as server:
        server.handler = echo
        yield server


def policy_for(backend, key, **more):
    inference = {"backends": [backend.entry("anthropic", key=key)]}
    return {"network": {"private": ["127.0.0.0/8"]}, "inference": inference, **more}


@pytest.mark.parametrize("source", ["env", "file"])
def test_the_backend_gets_the_key_and_nothing_else_has_it(source, user, backend):
    key_file = user.work / "key.txt"  # In the workspace, where it is most at risk.
    if source == "file":
        key_file.write_text(KEY)
    key = {"env": "STAND_IN_KEY"} if source == "env" else {"file": str(key_file)}
    policy = policy_for(backend, key, **{"on-violation": "quarantine"})
    done = user.run(*SEARCH, policy=policy, env=backend.env)
    assert (done.returncode, done.stdout) == (123, "searched\n"), done.stderr
    assert backend.seen[0].headers["x-api-key"] == KEY
    assert b"bad key ****" in (user.work / "reply").read_bytes()

    assert KEY not in done.stderr
    written = [path for path in user.base.rglob("*") if path.is_file() and path != key_file]
    assert user.log in written and any("evidence" in str(path) for path in written)
    assert [path for path in written if KEY.encode() in path.read_bytes()] == []


def test_the_search_finds_a_key_that_the_gateway_does_not_hold(user, backend):
    (user.work / "key.txt").write_text(KEY)
    policy = policy_for(backend, None, process={"env": ["STAND_IN_KEY"]})
    read_late = '{ "$@"; touch ended; } | { until [ -e ended ]; do sleep 0.1; done; cat; }'
    found = user.run("sh", "-c", read_late, "sh", *SEARCH, policy=policy, env=backend.env).stdout
    for place in ("a reply", "the environment", "key.txt", "/environ", "memory"):
        assert f"{place}\n" in found
