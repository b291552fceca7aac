"""A policy that names a model host unknown to the first release loads, and opens nothing."""

import pytest

from sandbox_policy import Decider, PolicyError
from sandbox_policy.notices import notices
from support.authoring import sealed

LATER = [
    "bedrock.us-east-1.amazonaws.com",
    "bedrock-runtime.cn-north-1.amazonaws.com.cn",
    "claude.googleapis.com",
    "aiplatform.us.rep.googleapis.com",
    "staging-generativelanguage.googleapis.com",
]
FIRST = [
    "api.openai.com",
    "x.openai.azure.com",
    "aiplatform.googleapis.com",
    "us-central1-aiplatform.googleapis.com",
    "cloudcode-pa.googleapis.com",
    "generativelanguage.mtls.googleapis.com",
    "bedrock-runtime.us-east-1.amazonaws.com",
]


@pytest.mark.parametrize("host", [*LATER, "storage.googleapis.com"])
def test_a_later_host_loads_with_a_notice_and_stays_closed(host):
    policy = sealed(network={"rules": [f"GET {host}/ -> allow"], "tunnels": [f"{host}:8443"]})
    decider, closed = Decider(policy), host in LATER
    assert decider.decide("GET", "https", host, 443, "/").action == ("deny" if closed else "allow")
    assert decider.tunnel(host, 8443) != closed
    assert [host in line and "model host" in line for line in notices(policy)] == [
        True
    ] * 2 * closed


@pytest.mark.parametrize("host", FIRST)
def test_what_was_an_error_still_is(host):
    for network in ({"rules": [f"GET {host}/ -> allow"]}, {"tunnels": [f"{host}:443"]}):
        with pytest.raises(PolicyError, match=r"(model|inference) host"):
            sealed(network=network)
