import pytest

from sandbox_policy import Decider, policy_from_dict
from sandbox_policy.canonical import parse_url


@pytest.fixture
def make_policy():
    def make(rules=(), *, backends=(), **network):
        return policy_from_dict(
            {
                "filesystem": {},
                "network": {"rules": list(rules), **network},
                "process": {},
                "inference": {"backends": list(backends)},
            },
            workdir="/project",
        )

    return make


@pytest.fixture
def decide(make_policy):
    def decide(rules, request, **more):
        method, url = request.split()
        url = url if "://" in url else f"https://{url}"
        return Decider(make_policy(rules, **more)).decide(method, *parse_url(url))

    return decide
