import pytest

from support.backends import StandIn
from support.gateway import policy
from support.keyed import Keyed


@pytest.fixture
def backend(tmp_path):
    with StandIn(tmp_path) as server:
        yield server


@pytest.fixture
def keyed(tmp_path):
    """Starts sessions, and stops them after the test."""
    started = []

    def start(text, env, **options):
        started.append(Keyed(tmp_path, text, env, **options))
        return started[-1]

    yield start
    for session in started:
        session.close()


@pytest.fixture
def pinned(backend, keyed):
    """Starts a session whose one backend is the stand-in."""

    def start(api, *, budget=None, rules=(), network=None, **changes):
        inference = {"backends": [backend.entry(api, **changes)], "budget": budget or {}}
        return keyed(policy(rules, network=network, inference=inference), backend.env)

    return start
