import pytest

from sandbox_runner.plan import heal
from support.authoring import allowed, refused, sealed

URL = "GET https://a.example.com/"


@pytest.mark.parametrize(
    ("own", "demanded", "expected"),
    [
        ("log", None, "log"),
        ("log", "quarantine", "quarantine"),
        ("log", "rebuild", "quarantine"),
        ("log", "a later version's word", "quarantine"),
        ("rebuild", None, "rebuild"),
        ("rebuild", "rebuild", "rebuild"),
        ("rebuild", "quarantine", "quarantine"),
        ("quarantine", None, "quarantine"),
        ("quarantine", "log", "quarantine"),
        ("quarantine", "rebuild", "quarantine"),
    ],
)
def test_the_stricter_of_a_runs_response_and_its_ceilings_applies(own, demanded, expected):
    event = refused(URL) | ({"response": demanded} if demanded else {})
    assert heal.response(sealed(on_violation=own), event) == expected


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (refused(URL), True),
        (refused(URL, violation=False, status=403, rule="inference.budget.tokens"), True),
        (refused(URL, violation=False, status=403, approval="3fa9c1d2"), True),
        (refused(URL, violation=False, status=413), True),
        (refused(URL, violation=False, status=403, quiet=True), False),
        (refused(URL, violation=False, status=403, probe=True), False),
        (refused(URL, violation=False, status=408), False),
        (refused(URL, violation=False, status=502), False),
        (refused("", violation=False, kind="syscall"), False),
        (allowed(URL, status=403), False),
    ],
)
def test_what_is_a_refusal(event, expected):
    assert heal.is_refusal(event) is expected
