"""Which headers reach a backend. tests/agents holds those of the real agents."""

import pytest

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.sealed import from_json, to_json
from support.gateway import policy, until

NEVER = "Authorization X-Api-Key x_goog_api_key Cookie OpenAI-Organization anthropic-workspace-id"
NEVER += " x-codex-exclude X-Goog-FieldMask Accept-Encoding X-HTTP-Method-Override X-Forwarded-Host"


def with_headers(*names):
    return policy(inference={"backends": [{"api": "openai", "models": ["m"], "headers": names}]})


def test_a_header_passes_if_listed_and_its_removal_is_logged_by_name(backend, pinned):
    sent = {"X-Session-Id": "private", "thread-id": "t", "x-codex-exclude": "usage"}
    for listed, removed in ([], ["x-session-id"]), (["X-Session-Id"], []):
        gateway = pinned("openai", headers=listed)
        assert gateway.post(*backend.call("openai"), sent).status == 200
        seen = backend.seen.pop().headers
        assert [seen[name] for name in sent] == ["private" if listed else None, "t", None]
        (event,) = until(lambda events=gateway.events: events)
        assert event["altered"] == [
            f"removed the header {n}" for n in (*removed, "x-codex-exclude")
        ]
        assert "private" not in str(event)


def test_a_header_must_pass_the_ceiling_too(backend, keyed):
    inner, outer = (
        policy(inference={"backends": [backend.entry("openai", headers=names)]})
        for names in (["x-a", "x-b"], ["x-b", "x-c"])
    )
    sent = dict.fromkeys(["x-a", "x-b", "x-c"], "1")
    keyed(inner, backend.env, ceiling=outer).post(*backend.call("openai"), sent)
    assert [backend.seen[0].headers[name] for name in sent] == [None, "1", None]


@pytest.mark.parametrize("name", [*NEVER.split(), "Host", "x-*", "X-Team: a"])
def test_no_policy_admits_a_header_that_hides_usage_or_carries_a_key(name):
    with pytest.raises(PolicyError) as error:
        parse_policy(with_headers("x-fine", name))
    assert "headers" in str(error.value)


def test_the_key_is_sealed_and_absent_until_it_is_used():
    plain, wider = parse_policy(with_headers()), parse_policy(with_headers("X-Session-Id"))
    assert '"headers"' not in to_json(plain)
    assert from_json(to_json(wider)).digest == wider.digest != plain.digest
    assert from_json(to_json(wider)).inference == wider.inference
