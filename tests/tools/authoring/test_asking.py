import pytest

from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.lint import findings
from support.authoring import cli, sealed
from support.gateway import policy

ANY = "GET */ for=30m -> ask"


@pytest.mark.parametrize(
    ("old", "new", "example"),
    [
        ([], [ANY], "GET https://x.example/"),
        (["GET *.example/ for=30m -> ask"], [ANY], "GET https://x.x/"),
        (["GET a.test/ -> deny", ANY], [ANY], "GET https://a.test/"),
        (["GET */ -> ask"], [ANY], "up to 30m old"),
        (["GET */ for=5m -> ask"], [ANY], "up to 30m old"),
        (["GET a.test/ -> ask", ANY], [ANY], "https://a.test/, on an approval up to 30m old"),
        ([ANY], ["GET a.test/ -> allow", ANY], "with no approval"),
        ([ANY], [ANY, "GET localhost/ -> ask"], "GET https://localhost/"),
        ([ANY, "PUT */ for=30m -> ask"], ["GET,PUT */ for=30m -> ask"], "for another rule"),
    ],
)
def test_the_diff_shows_each_in_one_direction(old, new, example):
    assert any(example in found.example for found in widenings(sealed(*old), sealed(*new)))
    assert not widenings(sealed(*new), sealed(*old))


def test_naming_a_host_opens_its_private_address():
    network = {"private": ["10.0.0.0/8"]}
    pair = sealed(ANY, network=network), sealed("GET a.test/ -> ask", ANY, network=network)
    assert any("reach 10.0.0.1 as a.test" in found.example for found in widenings(*pair))


def test_check_warns_of_both_and_of_a_deny_that_comes_too_late():
    causes = " ".join(found.cause for found in findings(sealed(ANY, "GET a.test/x -> deny")))
    assert "choose the host" in causes and "unseen for 30m" in causes and "shadow" in causes
    assert not findings(sealed("GET a.test/ -> ask"))


def test_explain_says_what_a_yes_covers(tmp_path):
    (file := tmp_path / "p.yaml").write_text(policy(["GET wiki.test/open -> allow", ANY]))
    said = cli("policy", "explain", file, "GET", "a.test/x").stdout
    assert said.startswith("ask") and "for 30m" in said and "is public" in said
    said = cli("policy", "explain", file, "GET", "wiki.test/closed").stdout
    assert said.startswith("deny") and "privately" in said
