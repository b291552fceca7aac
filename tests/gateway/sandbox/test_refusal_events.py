"""What a refusal's event and body say, under a ceiling and without one."""

import json
from contextlib import closing

import pytest

from support.gateway import policy, until
from support.keyed import Keyed
from support.origin import Origin


@pytest.mark.parametrize(
    "own, above, response",
    [
        ("log", "log", None),
        ("log", "quarantine", "quarantine"),
        ("quarantine", "log", "quarantine"),
        ("log", "rebuild", "rebuild"),
        ("rebuild", "quarantine", "quarantine"),
    ],
)
def test_the_stricter_response_to_a_violation_is_named_and_acted_on(tmp_path, own, above, response):
    with Origin(tmp_path) as origin:
        rules = [f"GET {origin.url('/a')} -> allow"]
        inner, outer = (policy(rules, on_violation=each) for each in (own, above))
        with closing(Keyed(tmp_path, inner, origin.env, ceiling=outer)) as gateway:
            assert gateway.request("GET", origin.url("/a")).status == 200
            assert gateway.request("GET", origin.url("/b")).status == 403
            assert gateway.request("GET", origin.url("/a")).status == (403 if response else 200)
            (event,) = [event for event in gateway.events if event.get("violation")]
            assert event.get("response") == response


def test_model_calls_are_refused_in_one_shape_and_a_spent_budget_is_no_violation(tmp_path):
    with Origin(tmp_path) as origin:
        backend = {"api": "openai", "url": origin.url("/v1"), "models": ["m"]}
        text = policy(inference={"backends": [backend], "budget": {"requests": 1}})
        with closing(Keyed(tmp_path, text, origin.env)) as gateway:
            assert gateway.request("GET", origin.url("/v1/models")).status == 200
            replies = [
                gateway.post(origin.url("/v1/files"), {}),
                gateway.post(origin.url("/v1/chat/completions"), {"model": "other"}),
                gateway.request("GET", origin.url("/v1/models")),
            ]
            spent = until(lambda: [e for e in gateway.events if "budget" in e["reason"]])[0]
    bodies = [json.loads(reply.body) for reply in replies]
    assert len({(*sorted(body.keys() - {"hint"}), *body["error"]) for body in bodies}) == 1
    assert (spent["decision"], spent["status"]) == ("deny", 403)
    assert spent["rule"] == "inference.budget.requests"
    assert not {"violation", "response", "error"} & spent.keys()
